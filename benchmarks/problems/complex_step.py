"""Derivatives without cancellation: f(x + ih) = f(x) + ih f'(x) to the last bit, if h is tiny."""

from collections.abc import Callable

import numpy as np

from benchmarks.case import Array

_STEP = 1e-100


def jacobian(function: Callable[[Array], Array], x: Array) -> Array:
    """Differentiate an analytic map of the last axis. The result is indexed [..., out, in]."""
    points = x[..., None, :] + 1j * _STEP * np.eye(x.shape[-1])
    return np.swapaxes(function(points).imag, -1, -2) / _STEP
