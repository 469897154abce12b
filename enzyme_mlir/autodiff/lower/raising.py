"""Recognising the loops that `enzyme.read` and `enzyme.write` expand to.

Canonicalization may have run on them: it folds `dim` ops, drops loops of one iteration, and folds
an extract from a splat.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlir import ir

from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.analysis.joins import controls
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.build import Extent

_Nest = list[ir.Operation]
"""Perfectly nested loops, outermost first."""


def raise_lane_ops(root: ir.Operation) -> None:
    """Turn each loop nest in `root` that only copies lanes into `enzyme.read` or `enzyme.write`."""
    loops = walk.named(root, "scf.for")
    inner = set(map(_only_loop, loops))
    with root.context, root.location:
        for nest in [[loop] for loop in loops if loop not in inner]:
            while (only := _only_loop(nest[-1])) is not None:
                nest.append(only)
            if len((body := walk.body(nest[-1])).operations) <= 3:
                ops = walk.ops(body)[:-1]
                if raise_nest := _BODIES.get(tuple(op.name for op in ops)):
                    raise_nest(nest, *ops)


def _only_loop(loop: ir.Operation) -> ir.Operation | None:
    ops = iter(walk.body(loop).operations)
    first = next(ops).operation
    is_only = first.name == "scf.for" and next(ops).operation.name == "scf.yield"
    return first if is_only else None


@dataclass(frozen=True)
class _Lanes:
    """The loops over the dimensions of a tensor, and how far each dimension is walked."""

    loops: list[ir.Operation]
    uppers: list[Extent]
    rest: list[ir.Value]
    """The indices in the other dimensions of the buffer."""

    @staticmethod
    def of(
        nest: _Nest, position: list[ir.Value], indices: list[ir.Value], *fixed: ir.Value
    ) -> _Lanes | None:
        """Match `position`, with which `indices` must start, to the innermost loops of `nest`.

        Each index in it is an induction variable that counts from 0 by 1, or 0 for a dropped loop.
        The other indices and `fixed` must be invariant.
        """
        ivs = [index for index in position if walk.constant_int(index) != 0]
        loops, rest = nest[len(nest) - len(ivs) :], indices[len(position) :]
        if not ivs or ivs != [walk.body(loop).arguments[0] for loop in loops]:
            return None
        if indices != position + rest or any(is_inside(x, loops[0]) for x in (*fixed, *rest)):
            return None
        for lower, upper, step in map(controls, loops):
            if (walk.constant_int(lower), walk.constant_int(step)) != (0, 1) or upper in ivs:
                return None
        uppers = (loop.operands[1] for loop in loops)
        return _Lanes(loops, [next(uppers) if index in ivs else 1 for index in position], rest)

    @property
    def has_carries(self) -> bool:
        return any(len(loop.results) for loop in self.loops)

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
        return part.view(shaped, extents)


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


def _raise_read(nest: _Nest, load: ir.Operation, insert: ir.Operation) -> None:
    (buffer, *indices), (element, _, *position) = load.operands, insert.operands
    lanes = _Lanes.of(nest, position, indices, buffer)
    if lanes is None or element != load.result or not _threads_one_carry(lanes.loops, insert):
        return
    loop = lanes.loops[0]
    if lanes.covers(loop.operands[3]) and lanes.can_slice(buffer):
        init = walk.definer(loop.operands[3])
        with build.before(loop):
            tensor = buffers.read(lanes.part_of(buffer), lanes.rest)
            rewrite.replace(loop, [buffers.cast(tensor, loop.result.type)])
        if init is not None and init.name == "tensor.empty" and not walk.is_used(init.result):
            init.erase()


def _raise_write(nest: _Nest, extract: ir.Operation, store: ir.Operation) -> None:
    (tensor, *position), (element, buffer, *indices) = extract.operands, store.operands
    lanes = _Lanes.of(nest, position, indices, tensor, buffer)
    if lanes is None or element != extract.result or lanes.has_carries:
        return
    if lanes.can_slice(tensor) and lanes.can_slice(buffer):
        with build.before(lanes.loops[0]):
            view = lanes.part_of(buffer)
            type_ = types.tensor(types.shape(view.type)[: len(position)], element.type)
            buffers.write(buffers.cast(lanes.part_of(tensor), type_), view, lanes.rest)
        lanes.loops[0].erase()


def _raise_write_of_splat(nest: _Nest, store: ir.Operation) -> None:
    """Raise stores of one value along the leading dimensions, if the buffer has them innermost."""
    element, buffer, *indices = store.operands
    if types.has_identity_layout(buffer.type) or types.is_handle(element.type):
        return
    for rank in range(len(indices), 0, -1):
        lanes = _Lanes.of(nest, indices[:rank], indices, element, buffer)
        extents = types.shape(buffer.type)[:rank]
        if (
            lanes
            and types.DYNAMIC not in extents
            and not lanes.has_carries
            and lanes.covers(buffer)
        ):
            with build.before(lanes.loops[0]):
                buffers.write(buffers.broadcast(element, extents), buffer, lanes.rest)
            lanes.loops[0].erase()
            return


_BODIES: dict[tuple[str, ...], Callable[..., None]] = {
    ("memref.load", "tensor.insert"): _raise_read,
    ("tensor.extract", "memref.store"): _raise_write,
    ("memref.store",): _raise_write_of_splat,
}
