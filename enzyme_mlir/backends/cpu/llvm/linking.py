"""Keeping LLVM's work in proportion to the code that a call needs."""

from __future__ import annotations

from collections.abc import Collection

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.ir import symbols, walk

_MAX_INLINED_DEPTH = 16


class References:
    """Which functions and globals of a module in the LLVM dialect name which others."""

    def __init__(self, module: ir.Operation) -> None:
        self.ops = walk.ops(walk.body(module))
        self._named = {walk.symbol_name(op): op for op in self.ops if "sym_name" in op.attributes}
        self._used: dict[ir.Operation, list[ir.Operation]] = {}

    def used_by(self, op: ir.Operation) -> list[ir.Operation]:
        if op not in self._used:
            users = walk.named(op, "llvm.call", "llvm.invoke", "llvm.mlir.addressof")
            attributes = [x for user in (op, *users) for x in user.attributes.values()]
            attributes += [x for y in attributes if isinstance(y, ir.ArrayAttr) for x in y]
            names = (x.value for x in attributes if isinstance(x, ir.FlatSymbolRefAttr))
            self._used[op] = [self._named[x] for x in dict.fromkeys(names) if x in self._named]
        return self._used[op]

    def roots(self, leaving_out: Collection[ir.Operation]) -> list[ir.Operation]:
        """Return the ops that must stay even if nothing names them."""
        return [
            op
            for op in self.ops
            if op.name not in ("llvm.func", "llvm.mlir.global")
            or (
                symbols.is_public(op)
                and symbols.is_defined(op)
                and "internal" not in str(op.attributes.get("linkage"))
                and op not in leaving_out
            )
        ]


def limit_inlining(module: ir.Operation) -> None:
    """Cut long chains of calls: LLVM would optimise the growing body again at every link.

    llvm.func @f16() { llvm.call @f15() }   =>   llvm.func @f16() attributes {no_inline} {…}
    """
    references, depths = References(module), dict[ir.Operation, int]()
    if len(references.ops) <= _MAX_INLINED_DEPTH:
        return
    for op in post_order(references.ops, references.used_by):
        depths[op] = 1 + max((depths.get(x, 0) for x in references.used_by(op)), default=0)
        is_free = op.name == "llvm.func" and "always_inline" not in op.attributes
        if depths[op] >= _MAX_INLINED_DEPTH and is_free:
            op.attributes["no_inline"], depths[op] = ir.UnitAttr.get(), 0
