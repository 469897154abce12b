"""Keeping LLVM's work in proportion to the code that a call needs."""

from __future__ import annotations

from collections.abc import Collection

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.codegen import symbols
from enzyme_mlir.codegen.parallel.tasks import TASK
from enzyme_mlir.ir import walk

_MAX_INLINED_DEPTH = 16


class References:
    """Which functions and globals of a module in the LLVM dialect name which others."""

    def __init__(self, module: ir.Operation) -> None:
        self.ops = walk.ops(walk.body(module))
        self._named = {walk.symbol_name(op): op for op in self.ops if "sym_name" in op.attributes}
        self._used: dict[ir.Operation, list[ir.Operation]] = {}

    def __getitem__(self, name: str) -> ir.Operation:
        return self._named[name]

    def used_by(self, op: ir.Operation) -> list[ir.Operation]:
        if op not in self._used:
            users = walk.named(op, "llvm.call", "llvm.invoke", "llvm.mlir.addressof")
            attributes = [x for user in (op, *users) for x in user.attributes.values()]
            attributes += [x for y in attributes if isinstance(y, ir.ArrayAttr) for x in y]
            names = (x.value for x in attributes if isinstance(x, ir.FlatSymbolRefAttr))
            self._used[op] = [self._named[x] for x in dict.fromkeys(names) if x in self._named]
        return self._used[op]

    def roots(self, leaving_out: Collection[str]) -> list[ir.Operation]:
        """Return the ops that must stay even if nothing names them."""
        return [
            op
            for op in self.ops
            if op.name not in ("llvm.func", "llvm.mlir.global")
            or (
                symbols.is_public(op)
                and symbols.is_defined(op)
                and "internal" not in str(op.attributes.get("linkage"))
                and walk.symbol_name(op) not in leaving_out
            )
        ]


def merge_tasks(module: ir.Operation) -> None:
    """Keep one of the tasks that are the same, as those of repeated layers or steps are."""
    firsts, merged = dict[str, str](), dict[str, str]()
    for task in [op for op in walk.ops(walk.body(module)) if TASK in op.attributes]:
        name = walk.symbol_name(task)
        text = str(task.get_asm(use_local_scope=True, assume_verified=True))
        if (first := firsts.setdefault(text.replace(f"@{name}(", "", 1), name)) != name:
            merged[name] = first
            task.erase()
    for call in walk.named(module, "llvm.call") if merged else ():
        if "callee" in call.attributes and (name := walk.text(call, "callee")) in merged:
            call.attributes["callee"] = ir.FlatSymbolRefAttr.get(merged[name])


def limit_inlining(module: ir.Operation) -> None:
    """Cut long chains of calls: LLVM would optimise the growing body again at every link."""
    references, depths = References(module), dict[ir.Operation, int]()
    if len(references.ops) <= _MAX_INLINED_DEPTH:
        return
    for op in post_order(references.ops, references.used_by):
        depths[op] = 1 + max((depths.get(x, 0) for x in references.used_by(op)), default=0)
        is_free = op.name == "llvm.func" and "always_inline" not in op.attributes
        if depths[op] >= _MAX_INLINED_DEPTH and is_free:
            op.attributes["no_inline"], depths[op] = ir.UnitAttr.get(), 0
