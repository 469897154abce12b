"""One function and what it needs, as a module to which requests can be added."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.references import referenced_names
from enzyme_mlir.dialect.callees import symbols_of
from enzyme_mlir.ir import walk
from enzyme_mlir.ir.symbols import copy_of


def isolate(scope: ir.Operation, name: str) -> tuple[ir.Module, ir.Operation]:
    """Return a module in which only `@name` is public, with what that needs, and the function."""
    symbols, needed = symbols_of(scope), [name]
    for user in needed:
        found = dict.fromkeys(referenced_names(symbols[user]))
        needed += [other for other in found if other in symbols and other not in needed]
    module = copy_of([symbols[each] for each in needed], scope.location)
    function, *others = walk.ops(module.body)
    for op in others:
        op.attributes["sym_visibility"] = ir.StringAttr.get("private")
    function.attributes["sym_visibility"] = ir.StringAttr.get("public")
    if function.name == "llvm.func":
        function.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<external>")
    return module, function
