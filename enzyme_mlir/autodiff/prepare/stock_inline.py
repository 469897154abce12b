"""The part of `--inline` that MLIR declines: calls to and from code with enzyme ops."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.autodiff.prepare.inline import inline_call
from enzyme_mlir.dialect.verifier import enzyme_ops
from enzyme_mlir.ir import hlo, walk


def _can_inline(call: ir.Operation, callee: ir.Operation) -> bool:
    if "no_inline" in call.attributes or "no_inline" in callee.attributes:
        return False
    # The symbols of an affine op must be defined at the top level of a function.
    at_top_level = call.parent is not None and call.parent.name == "func.func"
    has_affine = walk.prefixed(callee, "affine.")
    return len(walk.blocks(callee)) == 1 and (at_top_level or not has_affine)


def inline_around_enzyme_ops(module: ir.Operation) -> None:
    """Inline the callees that hold enzyme ops, and the calls inside region requests."""
    symbols = Symbols(module)
    functions = [op for op in walk.ops(walk.body(module)) if op.name == "func.func"]
    finished: set[ir.Operation] = set()
    for function in post_order(functions, symbols.callees):
        for call in walk.named(function, "func.call"):
            callee = symbols.callee(call)
            if callee is None or callee not in finished or not _can_inline(call, callee):
                continue
            in_region = any(
                op.name.startswith(("enzyme.", *hlo.PREFIXES)) for op in walk.ancestors(call)
            )
            if in_region or enzyme_ops(callee) or hlo.holds_hlo(callee):
                inline_call(call, callee)
        finished.add(function)
