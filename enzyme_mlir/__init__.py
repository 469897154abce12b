"""Automatic differentiation for MLIR."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from enzyme_mlir.errors import Error

if TYPE_CHECKING:
    from enzyme_mlir.checking import check_derivatives
    from enzyme_mlir.dialect.io import new_context, parse, to_text
    from enzyme_mlir.operators import (
        derivative,
        gradient,
        hessian,
        hvp,
        jacobian,
        pullback,
        pushforward,
        second_derivative,
    )
    from enzyme_mlir.passes.pipeline import add_passes
    from enzyme_mlir.program import compile

__version__ = "0.1.0"
__all__ = [
    "Error",
    "add_passes",
    "check_derivatives",
    "compile",
    "derivative",
    "gradient",
    "hessian",
    "hvp",
    "jacobian",
    "new_context",
    "parse",
    "pullback",
    "pushforward",
    "second_derivative",
    "to_text",
]

# Each name is imported on first use, so that a command loads only the layers that it runs.
_HOMES = {
    "add_passes": "enzyme_mlir.passes.pipeline",
    "check_derivatives": "enzyme_mlir.checking",
    "compile": "enzyme_mlir.program",
    "derivative": "enzyme_mlir.operators",
    "gradient": "enzyme_mlir.operators",
    "hessian": "enzyme_mlir.operators",
    "hvp": "enzyme_mlir.operators",
    "jacobian": "enzyme_mlir.operators",
    "new_context": "enzyme_mlir.dialect.io",
    "parse": "enzyme_mlir.dialect.io",
    "pullback": "enzyme_mlir.operators",
    "pushforward": "enzyme_mlir.operators",
    "second_derivative": "enzyme_mlir.operators",
    "to_text": "enzyme_mlir.dialect.io",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
