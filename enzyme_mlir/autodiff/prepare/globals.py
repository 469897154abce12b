"""Turns the globals that a function uses into arguments, so that they can be given shadows."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.calls import Summaries
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.ir import build, rewrite, walk

_GET = "memref.get_global"


def pass_globals(workspace: Workspace, root: ir.Operation) -> list[ir.Operation]:
    """Append an argument for each global to `root` and to its callees. Return those of `root`."""
    symbols = workspace.symbols

    def used_by(function: ir.Operation) -> frozenset[str]:
        own = frozenset(walk.text(op, "name") for op in walk.named(function, _GET))
        return own.union(*(used[callee] for callee in symbols.callees(function)))

    used: Summaries[frozenset[str]] = Summaries(symbols, frozenset(), used_by)
    if not used[root]:
        return []
    for function in workspace.closure(root):
        entry = walk.body(function)
        arguments = {
            name: entry.add_argument(_type_of(symbols[name]), function.location)
            for name in sorted(used[function])
        }
        for op in walk.named(function, _GET, "func.call"):
            if op.name == _GET:
                rewrite.replace(op, [arguments[walk.text(op, "name")]])
            elif (callee := symbols.callee(op)) is not None:
                rewrite.rebuild(op, [*op.operands, *(arguments[x] for x in sorted(used[callee]))])
        rewrite.refresh_signature(function)
    return [symbols[name] for name in sorted(used[root])]


def get_global(definition: ir.Operation) -> ir.Value:
    name = ir.FlatSymbolRefAttr.get(walk.symbol_name(definition))
    return build.value(_GET, [], _type_of(definition), {"name": name})


def _type_of(definition: ir.Operation) -> ir.Type:
    return ir.TypeAttr(definition.attributes["type"]).value
