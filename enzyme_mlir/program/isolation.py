"""One function and what it needs, as a module to which requests can be added."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.references import reachable
from enzyme_mlir.dialect.callees import symbols_of
from enzyme_mlir.ir import walk
from enzyme_mlir.ir.symbols import copy_of


def isolate(scope: ir.Operation, name: str) -> tuple[ir.Module, ir.Operation]:
    """Return a module in which only `@name` is public, with what that needs, and the function."""
    module = copy_of(reversed(reachable(scope, [symbols_of(scope)[name]])), scope.location)
    function, *others = walk.ops(module.body)
    for op in others:
        op.attributes["sym_visibility"] = ir.StringAttr.get("private")
    function.attributes["sym_visibility"] = ir.StringAttr.get("public")
    if function.name == "llvm.func":
        function.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<external>")
    return module, function
