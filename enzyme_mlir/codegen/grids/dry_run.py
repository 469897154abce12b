"""The part of a loop that decides whether some of its ops run, and on what.

Running a copy of that part first tells how much memory the whole will need. The loop's iterations
must be independent.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.analysis.aliasing import Aliasing, Memory
from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.codegen.placement import release_of
from enzyme_mlir.ir import build, types, walk

_EXACT = {"fastmath": "#arith.fastmath<none>", "fastmathFlags": "#llvm.fastmath<none>"}


class DryRun:
    def __init__(self, facts: Aliasing, loop: ir.Operation, wanted: Sequence[ir.Operation]) -> None:
        self._facts, self._loop = facts, loop
        self._needs: dict[Hashable, list[Hashable]] = {}
        self._ops = _steps(loop)
        body, last = walk.body(loop), max(wanted, key=facts.position)
        holder = next(op for op in (last, *walk.ancestors(last)) if op.block == body)
        end = walk.terminator(body) if len(loop.results) else walk.nested(holder)[-1]
        roots: list[Hashable] = [loop, *wanted]
        for op in self._ops:
            is_early = facts.position(op) <= facts.position(end)
            self._visit(op, is_early)
            if (op.name == "gpu.barrier" and (is_early or op.block == body)) or (
                op.name == "cf.assert" and is_early
            ):
                roots.append(op)
        self._live = set(post_order(roots, lambda node: self._needs.get(node, [])))

    def reads(self, buffer: ir.Value) -> bool:
        """Whether the elements of `buffer` matter."""
        return _contents(self._facts.memory(buffer), [buffer]) in self._live

    def updated(self, buffers: Iterable[ir.Value]) -> list[ir.Value]:
        """Return the handles among `buffers` whose contents the copy may change."""
        live = (op for op in self._ops if op in self._live)
        written = {memory for op in live for memory in self._facts.own_effects(op).writes}
        handles = behaviour.handles(list(buffers))
        return [x for x in handles if any(map(self._facts.memory(x).may_alias, written))]

    def copy(self, scope: ir.Operation) -> dict[ir.Operation, ir.Operation]:
        """Build here a copy of `scope`, which is or holds the loop, and map the ops that it keeps.

        Those lose their licence to round differently, in both, so that both take the same path.
        """
        for op in filter(self._live.__contains__, self._ops):
            for inner in [op] if op.name in joins.STRUCTURED else walk.nested(op):
                for name in _EXACT.keys() & set(inner.attributes.keys()):
                    inner.attributes[name] = ir.Attribute.parse(_EXACT[name])
        copies = dict(zip(walk.nested(scope), walk.nested(scope.clone().operation), strict=True))
        for op in self._ops:
            if op in self._live and op.name in joins.STRUCTURED:
                for join, copied in zip(joins.joins(op), joins.joins(copies[op]), strict=True):
                    if self._live.isdisjoint(join.targets):
                        _cut(copied)
        for op in reversed(self._ops):
            if op not in self._live and op.parent in self._live and not _is_terminator(op):
                copies[op].erase()
                for inner in walk.nested(op):
                    del copies[inner]
        return copies

    def _need(self, node: Hashable, others: Collection[Hashable]) -> None:
        self._needs.setdefault(node, []).extend(others)

    def _visit(self, op: ir.Operation, is_early: bool) -> None:
        """Note what `op` needs. Unless it `is_early`, nothing that is wanted comes after it."""
        self._need(op, [op.parent])
        if op.name in joins.STRUCTURED:
            self._need(op, joins.controls(op))
            for join in joins.joins(op):
                for target in join.targets:
                    self._need(target, [op, *(use.value for use in join.sources)])
        elif not _is_terminator(op):
            facts, operands = self._facts, walk.inputs(op)
            effects = facts.effects(op)
            self._need(op, [*operands, *(_contents(x, operands) for x in effects.reads)])
            for result in op.results:
                self._need(result, [op])
            for memory in effects.writes if is_early else ():
                self._need(_contents(memory, operands), [op])
            for memory in effects.frees if is_early else ():
                for allocation in memory.allocations:
                    self._need(allocation, [op])
            if op.name == "memref.alloc" and (release := release_of(op)) is not None:
                self._need(op, [release])


def _steps(op: ir.Operation) -> list[ir.Operation]:
    """Return `op` and the ops in it, outer ones first. Only control flow is looked into."""
    blocks = walk.blocks(op) if op.name in joins.STRUCTURED else []
    return [op, *(step for block in blocks for x in walk.ops(block) for step in _steps(x))]


def _is_terminator(op: ir.Operation) -> bool:
    return op.name in ("scf.yield", "scf.condition")


def _contents(memory: Memory, operands: Sequence[ir.Value]) -> Hashable:
    """Name the elements that an op on `operands` touches. A stack's handle is not its entries."""
    is_container = any(types.holds_handles(x.type) for x in operands)
    return None if memory.shared else memory, is_container


def _cut(join: joins.Join) -> None:
    """Stop computing a value that control flow passes on."""
    for use in join.sources:
        if use.op.name == "scf.yield" and use.op.block.owner.name == "scf.for":
            use.op.operands[use.position] = join.targets[0]
        else:
            with build.before(use.op):
                use.op.operands[use.position] = build.value("ub.poison", [], use.value.type)
