"""The convolutions' gradients in JAX: by XLA's convolution, and by a product for each tap."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.problems.convolutions import CONVOLUTIONS, OPERANDS, Convolution


def _by_xla(convolution: Convolution, x: Array, w: Array, seed: Array) -> Array:
    if x.ndim == 2:
        return lax.conv(x[None, None], w[None, None], (1, 1), "VALID")[0, 0]
    images, filters, _ = (axes.upper() for axes in convolution.axes)
    layouts = images, filters.replace("C", "I").replace("F", "O"), images
    return lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=layouts)


def _by_taps(convolution: Convolution, x: Array, w: Array, seed: Array) -> Array:
    axes = "{},{}->{}".format(*convolution.tap_axes)
    product = jnp.multiply if x.ndim == 2 else partial(jnp.einsum, axes)
    return sum(product(x[window], w[tap]) for window, tap in convolution.taps(seed))


def _gradient(
    primal: Callable[..., Array], position: int, x: Array, w: Array, seed: Array
) -> Array:
    _, pull_back = jax.vjp(partial(primal, seed=seed), x, w)
    return pull_back(seed)[position]


FORMULATIONS = {
    f"{convolution.op}_{operand}": {
        name: partial(_gradient, partial(primal, convolution), position)
        for name, primal in {"convolution": _by_xla, "a product for each tap": _by_taps}.items()
    }
    for convolution in CONVOLUTIONS
    for position, operand in enumerate(OPERANDS)
}
