"""Recognising the loops that `enzyme.read` and `enzyme.write` expand to.

Canonicalization may have run on them: it folds `dim` ops, drops loops of one iteration, and folds
an extract from a splat.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.build import Extent


def raise_lane_ops(root: ir.Operation) -> None:
    """Turn each loop nest in `root` that only copies lanes into `enzyme.read` or `enzyme.write`."""
    with root.context, root.location:
        for loop in _outermost_first(root):
            nest = _Nest.at(loop)
            if nest is not None and not _raise_read(nest):
                _raise_write(nest)


def _outermost_first(root: ir.Operation) -> list[ir.Operation]:
    """Return the loops that are not the whole body of another: each may head a perfect nest."""
    loops = walk.named(root, "scf.for")
    inner = {only for loop in loops if (only := _only_loop(loop)) is not None}
    return [loop for loop in loops if loop not in inner]


def _only_loop(loop: ir.Operation) -> ir.Operation | None:
    ops = iter(walk.body(loop).operations)
    first = next(ops).operation
    is_only = first.name == "scf.for" and next(ops).operation.name == "scf.yield"
    return first if is_only else None


@dataclass(frozen=True)
class _Nest:
    """Perfectly nested loops that count up from 0 by 1, outermost first, and their two ops."""

    loops: list[ir.Operation]
    ops: list[ir.Operation]

    @staticmethod
    def at(loop: ir.Operation) -> _Nest | None:
        loops = [loop]
        while (inner := _only_loop(loops[-1])) is not None:
            loops.append(inner)
        innermost = walk.body(loops[-1])
        return _Nest(loops, walk.ops(innermost)[:-1]) if len(innermost.operations) <= 3 else None

    def lanes(self, indices: Sequence[ir.Value]) -> _Lanes | None:
        """Match `indices` to the induction variables of the innermost loops, or to 0 for a dropped
        loop.
        """
        ivs = [index for index in indices if walk.constant_int(index) != 0]
        loops = self.loops[len(self.loops) - len(ivs) :]
        if not ivs or ivs != [walk.body(loop).arguments[0] for loop in loops]:
            return None
        for loop in loops:
            lower, upper, step = loop.operands[:3]
            if (walk.constant_int(lower), walk.constant_int(step)) != (0, 1) or upper in ivs:
                return None
        uppers = (loop.operands[1] for loop in loops)
        return _Lanes(loops, [next(uppers) if index in ivs else 1 for index in indices])


@dataclass(frozen=True)
class _Lanes:
    """The loops over the dimensions of a tensor, and how far each dimension is walked."""

    loops: list[ir.Operation]
    uppers: list[Extent]

    def is_invariant(self, value: ir.Value) -> bool:
        return walk.block_of(value).owner.operation not in self.loops

    def covers(self, shaped: ir.Value) -> bool:
        """Whether the loops walk the whole of the leading dimensions of `shaped`."""
        return all(_is_extent(upper, shaped, axis) for axis, upper in enumerate(self.uppers))

    def can_slice(self, shaped: ir.Value) -> bool:
        """Whether only run-time bounds keep `covers` from being known."""
        extents = types.shape(shaped.type)
        return all(
            extents[axis] == types.DYNAMIC or _is_extent(upper, shaped, axis)
            for axis, upper in enumerate(self.uppers)
        )

    def part_of(self, shaped: ir.Value) -> ir.Value:
        """Build the part of a tensor or buffer that the loops walk."""
        if self.covers(shaped):
            return shaped
        extents, sizes = types.shape(shaped.type), build.dims(shaped)
        for axis, upper in enumerate(self.uppers):
            if extents[axis] == types.DYNAMIC:
                sizes[axis] = build.arith("maxsi", upper, 0)
        part = buffers.Slice.whole(sizes)
        if types.is_tensor(shaped.type):
            return part.apply("tensor.extract_slice", [shaped], shaped.type)
        return part.apply("memref.subview", [shaped], part.view_type(shaped.type, extents))


def _is_extent(upper: Extent, shaped: ir.Value, axis: int) -> bool:
    extent = types.shape(shaped.type)[axis]
    if isinstance(upper, int):
        return upper == extent
    if extent != types.DYNAMIC:
        return walk.constant_int(upper) == extent
    maker, source = walk.definer(shaped), walk.definer(upper)
    if maker is not None and maker.name in ("tensor.empty", "memref.alloc", "memref.alloca"):
        sizes = build.join_extents(types.shape(shaped.type), list(maker.operands))
        if sizes[axis] == upper:
            return True
    return (
        source is not None
        and source.name in ("memref.dim", "tensor.dim")
        and source.operands[0] == shaped
        and walk.constant_int(source.operands[1]) == axis
    )


def _threads_one_carry(loops: Sequence[ir.Operation], insert: ir.Operation) -> bool:
    for loop, inner in zip(loops, [*loops[1:], insert], strict=True):
        if len(loop.results) != 1 or len(inner.results) != 1:
            return False
        body, destination = walk.body(loop), inner.operands[3 if inner.name == "scf.for" else 1]
        if destination != body.arguments[1] or walk.terminator(body).operands[0] != inner.result:
            return False
    return True


def _raise_read(nest: _Nest) -> bool:
    if [op.name for op in nest.ops] != ["memref.load", "tensor.insert"]:
        return False
    load, insert = nest.ops
    (buffer, *indices), (element, _, *position) = load.operands, insert.operands
    lanes, rest = nest.lanes(position), indices[len(position) :]
    if lanes is None or element != load.result or indices[: len(position)] != position:
        return False
    loop = lanes.loops[0]
    if not (
        _threads_one_carry(lanes.loops, insert)
        and all(map(lanes.is_invariant, [buffer, *rest]))
        and lanes.covers(loop.operands[3])
        and lanes.can_slice(buffer)
    ):
        return False
    with build.before(loop):
        tensor = buffers.cast(buffers.read(lanes.part_of(buffer), rest), loop.result.type)
    init = walk.definer(loop.operands[3])
    rewrite.replace(loop, [tensor])
    if init is not None and init.name == "tensor.empty" and not walk.is_used(init.result):
        init.erase()
    return True


def _raise_write(nest: _Nest) -> None:
    names = [op.name for op in nest.ops]
    if names == ["memref.store"]:
        _raise_write_of_splat(nest)
    if names != ["tensor.extract", "memref.store"]:
        return
    extract, store = nest.ops
    (tensor, *position), (element, buffer, *indices) = extract.operands, store.operands
    lanes, rest = nest.lanes(position), indices[len(position) :]
    if lanes is None or element != extract.result or indices[: len(position)] != position:
        return
    if (
        not any(len(loop.results) for loop in lanes.loops)
        and all(map(lanes.is_invariant, [tensor, buffer, *rest]))
        and lanes.can_slice(tensor)
        and lanes.can_slice(buffer)
    ):
        with build.before(lanes.loops[0]):
            view = lanes.part_of(buffer)
            type_ = types.tensor(types.shape(view.type)[: len(position)], element.type)
            buffers.write(buffers.cast(lanes.part_of(tensor), type_), view, rest)
        lanes.loops[0].erase()


def _raise_write_of_splat(nest: _Nest) -> None:
    """Raise stores of one value along the leading dimensions, if the buffer has them innermost."""
    element, buffer, *indices = nest.ops[0].operands
    if types.has_identity_layout(buffer.type) or types.is_handle(element.type):
        return
    for rank in range(len(indices), 0, -1):
        lanes, rest = nest.lanes(indices[:rank]), indices[rank:]
        extents = types.shape(buffer.type)[:rank]
        if (
            lanes is not None
            and types.DYNAMIC not in extents
            and not any(len(loop.results) for loop in lanes.loops)
            and all(map(lanes.is_invariant, [element, buffer, *rest]))
            and lanes.covers(buffer)
        ):
            with build.before(lanes.loops[0]):
                buffers.write(buffers.broadcast(element, extents), buffer, rest)
            lanes.loops[0].erase()
            return
