"""Automatic differentiation for MLIR. docs/api.md lists what is public."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from importlib import import_module
from typing import TYPE_CHECKING

from enzyme_mlir.compiling import compiling

if TYPE_CHECKING:
    from enzyme_mlir.checking import CheckFailed as CheckFailed
    from enzyme_mlir.checking import check_derivatives as check_derivatives
    from enzyme_mlir.dialect.io import parse as parse
    from enzyme_mlir.dialect.io import to_text as to_text
    from enzyme_mlir.errors import Error as Error
    from enzyme_mlir.operators import derivative as derivative
    from enzyme_mlir.operators import gradient as gradient
    from enzyme_mlir.operators import hessian as hessian
    from enzyme_mlir.operators import hvp as hvp
    from enzyme_mlir.operators import jacobian as jacobian
    from enzyme_mlir.operators import pullback as pullback
    from enzyme_mlir.operators import pushforward as pushforward
    from enzyme_mlir.operators import second_derivative as second_derivative
    from enzyme_mlir.operators.prepared import Operator as Operator
    from enzyme_mlir.passes.manager import add_passes as add_passes
    from enzyme_mlir.program import Program as Program
    from enzyme_mlir.program import compile as compile
    from enzyme_mlir.runtime.function import Function as Function

__version__ = "0.1.0"

# Each name is imported on first use, so that a command loads only the layers that it runs.
_MODULES = {
    "checking": "CheckFailed check_derivatives",
    "dialect.io": "parse to_text",
    "errors": "Error",
    "operators": "derivative gradient hessian hvp jacobian pullback pushforward second_derivative",
    "operators.prepared": "Operator",
    "passes.manager": "add_passes",
    "program": "Program compile",
    "runtime.function": "Function",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = f"{__name__}.{_HOMES[name]}"
    with nullcontext() if module in sys.modules else compiling():
        return getattr(import_module(module), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
