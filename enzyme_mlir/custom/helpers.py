"""What a user's handler is given: the documented members of a driver, and no others."""

from __future__ import annotations

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from enzyme_mlir.analysis.discards import Level
from enzyme_mlir.autodiff.algebra import Algebra
from enzyme_mlir.autodiff.interface import Helper

ARITHMETIC = "plus minus times over total add sub mul div neg select apply".split()
"""The methods of `Algebra` that are public."""


def helper_of(driver: Helper, interface: type, level: Level) -> Any:
    """Return an object with just the members of `interface`, which act on `driver`.

    `level` is that of the derivatives that the handler starts from.
    """
    helper = _only(driver, (name for name in dir(interface) if not name.startswith("_")))
    helper.algebra = _only(
        Algebra(strong_zero=True) if level.needs_guard else driver.algebra, ARITHMETIC
    )
    return helper


def _only(owner: object, names: Iterable[str]) -> SimpleNamespace:
    return SimpleNamespace(**{name: getattr(owner, name) for name in names})
