"""Uniformity analysis: what differs between iterations that run in step, and what does not."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour, flow, joins
from enzyme_mlir.analysis.indices import Element, Sum, is_inside
from enzyme_mlir.analysis.reductions import additions_in
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.parallel.privatize import REDUCTION
from enzyme_mlir.ir import types, walk

_BUFFER_USES = frozenset({"memref.load", "memref.store", "memref.dealloc", "memref.dim"})


class Uniformity:
    def __init__(self, loop: ir.Operation) -> None:
        self.loop = loop
        self.iv = walk.body(loop).arguments[0]
        self.additions = {x.store: x for x in additions_in(loop) if REDUCTION in x.store.attributes}
        self.parts = {op for x in self.additions.values() for op in (x.load, x.step.op)}
        """The ops that go with the store of an addition."""
        self._edges: dict[flow.Node, list[flow.Node]] = {}
        ops = [op for op in walk.nested(loop)[1:] if op not in self.parts]
        for op in ops:
            self._connect(op)
        foreign = [op for op in ops if len(op.regions) and op.name not in joins.STRUCTURED]
        self._varying = flow.reachable(self._edges, [self.iv, *foreign])
        self.in_step: list[ir.Operation] = []
        """The ops that run once for all lanes, in order."""
        self.apart: list[ir.Operation] = []
        """The outermost ops that run once for each lane."""
        self._sort(walk.body(loop))

    def varies(self, value: ir.Value) -> bool:
        """Whether the lanes differ in `value`, or for a private buffer, in its contents."""
        return value in self._varying

    def diverges(self, op: ir.Operation) -> bool:
        """Whether the lanes may give `op` different operands, or take different paths in it."""
        return op in self._varying

    def is_contiguous(self, op: ir.Operation) -> bool:
        """Whether the lanes of a load or a store use adjacent elements of an outside buffer."""
        element = Element.of(op)
        if element is None or not element.indices or is_inside(element.buffer, self.loop):
            return False
        *leading, last = element.indices
        moving = [term for term in Sum.of(last).terms if self.varies(term[0])]
        return (
            moving == [(self.iv, 1)]
            and not any(map(self.varies, leading))
            and simd.has_packed_rows(element.buffer.type)
        )

    def obstacle(self) -> str | None:
        """Return why the iterations cannot run in step, if they cannot."""
        for op in walk.nested(self.loop):
            kinds = [x.type for x in (*op.operands, *op.results)]
            if any(isinstance(x, ir.VectorType) or types.is_tensor(x) for x in kinds):
                return "its iterations work on vectors or tensors already"
        for op in self.in_step + self.apart:
            if op.name in behaviour.ALLOCATIONS:
                if not self._can_widen(op):
                    return "a buffer of its iterations varies in size, or is used through views"
            elif odd := [x.type for x in op.results if self.varies(x) and not _is_number(x.type)]:
                return f"its iterations differ in a value of type {odd[0]}"
        return None

    def _connect(self, op: ir.Operation) -> None:
        def connect(sources: Sequence[flow.Node], targets: Sequence[flow.Node]) -> None:
            for source in sources:
                self._edges.setdefault(source, []).extend(targets)

        if op.name in joins.STRUCTURED:
            for join in joins.joins(op):
                connect([*(use.value for use in join.sources), *join.targets], join.targets)
            connect(joins.controls(op), [op])
        else:
            # The shape of a buffer is the same in all lanes, whatever it holds.
            connect(list(op.operands)[op.name == "memref.dim" :], [op])
        connect([op], [*op.results, *self._written(op)])

    def _written(self, op: ir.Operation) -> list[ir.Value]:
        """Return the buffers of an iteration's own that `op` writes."""
        written = (x for inner in walk.nested(op) for x in behaviour.access(inner).writes)
        return [buffer for buffer in written if is_inside(buffer, self.loop)]

    def _sort(self, block: ir.Block) -> None:
        for op in walk.ops(block)[:-1]:
            if op in self.parts:
                continue
            if self._runs_apart(op):
                self.apart.append(op)
                continue
            self.in_step.append(op)
            for inner in walk.blocks(op) if op.name in joins.STRUCTURED else ():
                self._sort(inner)

    def _runs_apart(self, op: ir.Operation) -> bool:
        if op.name in joins.STRUCTURED:
            return self.diverges(op) and not behaviour.is_speculatable(op)
        if (element := Element.of(op)) is not None:
            is_gathered = any(map(self.varies, element.indices))
            return is_gathered and (op in self.additions or not self.is_contiguous(op))
        if op.name in (*behaviour.ALLOCATIONS, "memref.dealloc", "cf.assert"):
            return False
        return self.diverges(op) and not op.name.startswith(("arith.", "math."))

    def _can_widen(self, op: ir.Operation) -> bool:
        """Whether a private buffer can hold all lanes, and its size is known before the loop."""
        buffer = op.result
        return (
            types.has_identity_layout(buffer.type)
            and _is_number(types.element(buffer.type))
            and not any(is_inside(extent, self.loop) for extent in op.operands)
            and all(user.name in _BUFFER_USES for user in walk.users(buffer))
        )


def _is_number(type_: ir.Type) -> bool:
    if isinstance(type_, ir.IntegerType):
        return type_.is_signless and type_.width in (1, 8, 16, 32, 64)
    return isinstance(type_, (ir.F32Type, ir.F64Type, ir.IndexType))
