"""Finds the buffers that a loop uses as scratch: no iteration sees what another left in them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.analysis.aliasing import Aliasing, Memory
from enzyme_mlir.analysis.indices import Element, is_inside
from enzyme_mlir.ir import build, types, walk
from enzyme_mlir.ir.generic import Generic


def scratch_of(aliasing: Aliasing, loop: ir.Operation) -> list[ir.Operation]:
    """Return the allocations outside `loop` that each of its iterations could make for itself."""
    written = [x for x in aliasing.effects(loop).writes if _is_plain(x, loop)]
    found = [x.allocations[0] for x in written if _Buffer(aliasing, x).is_scratch(loop)]
    return sorted(found, key=aliasing.position)


def _is_plain(memory: Memory, loop: ir.Operation) -> bool:
    """Whether this is one buffer of the function's own, which `loop` knows by one name."""
    if not memory.is_local or memory.shared or memory.travels or len(memory.allocations) != 1:
        return False
    source = memory.allocations[0]
    if source.name not in ("memref.alloc", "memref.alloca"):
        return False
    views = [x for x in memory.values if x != source.result]
    users = {user.name for value in memory.values for user in walk.users(value)}
    is_named = all(is_inside(view, loop) for view in views)
    return is_named and "memref.extract_aligned_pointer_as_index" not in users


class _Buffer:
    def __init__(self, aliasing: Aliasing, memory: Memory) -> None:
        self._aliasing, self._memory = aliasing, memory
        self._allocation = memory.allocations[0]
        self._value = self._allocation.result
        static, dynamic = types.shape(self._value.type), walk.segments(self._allocation)[0]
        self._extents = build.join_extents(static, dynamic)

    def is_scratch(self, loop: ir.Operation) -> bool:
        """Whether an iteration, and whatever can run after one, writes each element before reading
        it.
        """
        op = loop
        while self._writes_first_in(op) or (op != loop and op.name == "scf.if"):
            ops = walk.ops(op.block)
            if not self._writes_first(ops[ops.index(op) + 1 :]):
                break
            if op.block == self._allocation.block:
                return True
            op = op.block.owner.operation
        return False

    def _touches(self, op: ir.Operation) -> bool:
        effects = self._aliasing.effects(op)
        return self._memory in effects.reads or self._memory in effects.writes

    def _writes_first_in(self, op: ir.Operation) -> bool:
        is_structured = op.name in joins.STRUCTURED
        return is_structured and all(self._writes_first(walk.ops(x)) for x in walk.blocks(op))

    def _writes_first(self, ops: Sequence[ir.Operation]) -> bool:
        """Whether `ops` read nothing that the buffer held before them."""
        written: set[tuple[int | None, ...]] = set()
        for op in filter(self._touches, ops):
            if self._fills(op, []):
                return True
            element = self._element(op)
            place = (None,) if element is None else tuple(map(walk.constant_int, element.indices))
            if op.name == "memref.store":
                written.update([place] * (None not in place))
                is_static = not types.is_dynamic(self._value.type)
                if is_static and len(written) == math.prod(types.shape(self._value.type)):
                    return True
            elif place not in written and not self._writes_first_in(op):
                return False
        return True

    def _element(self, op: ir.Operation) -> Element | None:
        element = Element.of(op) if op.name in ("memref.load", "memref.store") else None
        return element if element is not None and element.buffer == self._value else None

    def _fills(self, op: ir.Operation, loops: list[ir.Operation]) -> bool:
        """Whether `op`, with the `loops` around it, overwrites the whole buffer unread."""
        if op.name == "scf.for":
            first, *rest = filter(self._touches, walk.ops(walk.body(op)))
            if not self._fills(first, [*loops, op]):
                return False
            # The rest of an iteration may use the elements that it has just written.
            ivs = [walk.body(loop).arguments[0] for loop in [*loops, op]]
            store = next(x for x in walk.nested(first) if self._element(x))
            own = {k: x for k, x in enumerate(list(store.operands)[2:]) if x in ivs}
            inner = (x for later in rest for x in walk.nested(later) if self._touches(x))
            elements = [self._element(x) for x in inner if x.name not in joins.STRUCTURED]
            return all(
                element and all(element.indices[k] == x for k, x in own.items())
                for element in elements
            )
        if op.name == "memref.store" and (element := self._element(op)) is not None:
            spans = {walk.body(loop).arguments[0]: joins.Range.of(loop) for loop in loops}
            pairs = zip(element.indices, self._extents, strict=True)
            return (
                all(_spans(spans.pop(index, None), extent) for index, extent in pairs) and not spans
            )
        return not loops and self._is_only_output(op)

    def _is_only_output(self, op: ir.Operation) -> bool:
        given = [x for x in behaviour.handles(op.operands) if x in self._memory.values]
        if given != [self._value] or op.operands[-1] != self._value:
            return False
        if op.name != "linalg.generic":
            return op.name in ("linalg.fill", "memref.copy")
        parts = Generic(op)
        inside = any(map(self._touches, walk.ops(parts.body)))
        is_whole = parts.outputs[-1].is_visited_once
        return is_whole and not inside and not walk.is_used(parts.previous[-1])


def _spans(iterations: joins.Range | None, extent: build.Extent) -> bool:
    if iterations is None or (
        walk.constant_int(iterations.lower),
        walk.constant_int(iterations.step),
    ) != (0, 1):
        return False
    return (
        walk.constant_int(iterations.upper) if isinstance(extent, int) else iterations.upper
    ) == extent
