"""The `__enzyme_*` functions and variables through which C code speaks to upstream's plugin."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.dialect.callees import FUNCTIONS
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import walk

_PREFIX = "__enzyme_"
"""In C++ it stands inside a mangled name."""


def refuse_c_interface(module: ir.Operation) -> None:
    """Nothing defines such a function, and such a variable holds a rule that would be ignored."""
    symbols = walk.named(module, *FUNCTIONS, "llvm.mlir.global")
    special = [op for op in symbols if _PREFIX in walk.symbol_name(op)]
    declared = {
        walk.symbol_name(x) for x in special if x.name in FUNCTIONS and not walk.has_body(x)
    }
    for op in walk.nested(module) if declared else ():
        for name in walk.attributes(op).values():
            if isinstance(name, ir.FlatSymbolRefAttr) and name.value in declared:
                advice = "make a request with 'enzyme.autodiff' or 'enzyme.fwddiff'"
                raise error_at(op, f"calls of {name} are not supported; {advice}")
    for op in special:
        if op.name not in FUNCTIONS:
            advice = "give a function its rules or its mark in an attribute"
            raise error_at(op, f"@{walk.symbol_name(op)} is not supported; {advice}")
