"""Run-time checks that every access stays within its buffer or tensor."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.backends.cpu import passes
from enzyme_mlir.ir import build, types, walk
from enzyme_mlir.ir.buffers import Slice
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.ir.generic import NAME, Generic

_INDEXED = {
    **dict.fromkeys(("memref.load", "tensor.extract", "enzyme.read", "vector.load"), 0),
    **dict.fromkeys(("memref.store", "tensor.insert", "enzyme.write", "vector.store"), 1),
    **{"memref.generic_atomic_rmw": 0, "memref.atomic_rmw": 1},
}
"""The position of the operand that is accessed. Its indices follow."""
_SLICED = {"memref.subview": 0, "tensor.extract_slice": 0}
_SLICED |= {"tensor.insert_slice": 1, "tensor.parallel_insert_slice": 1}


def check_bounds(module: ir.Operation) -> None:
    """Put a `cf.assert` before each op that could reach outside its operands."""
    passes.run(module, "lower-affine")
    if any(op.name.startswith("linalg.") for op in walk.nested(module)):
        passes.run(module, "linalg-generalize-named-ops")
    for op in walk.nested(module)[1:]:
        is_in_parallel = op.name == "tensor.parallel_insert_slice"
        with ir.InsertionPoint(op.block.owner if is_in_parallel else op), op.location:
            if op.name in _INDEXED:
                _check_indices(op)
            elif op.name in _SLICED:
                _check_slice(op)
            elif op.name == NAME:
                _check_generic(Generic(op))
            elif op.name == "memref.copy" or op.name.startswith(("arith.", "math.")):
                _check_alike(op)


def _require_within(
    first: Extent, count: Extent, extent: Extent, op: ir.Operation, axis: int
) -> None:
    """Require that `count` cells from `first` exist."""
    starts = build.cmpi("ule", build.index(first), build.index(extent))
    ends = build.cmpi("ule", build.index(count), build.arith("subi", extent, first))
    message = f"'{op.name}' is out of bounds in dimension {axis}"
    build.require(build.arith("andi", starts, ends), message)


def _check_indices(op: ir.Operation) -> None:
    shaped, *indices = list(op.operands)[_INDEXED[op.name] :]
    moved = (op.operands[0] if _INDEXED[op.name] else op.result).type
    is_block = op.name.startswith("vector.") and moved != types.cell(shaped.type)
    counts = [*[1] * len(indices), *(ir.VectorType(moved).shape if is_block else ())]
    extents = build.dims(shaped)
    for back, index in enumerate(reversed(indices), 1):
        _require_within(index, counts[-back], extents[-back], op, len(extents) - back)
    if op.name == "enzyme.write":
        _require_equal(build.dims(op.operands[0]), extents, op)


def _check_slice(op: ir.Operation) -> None:
    part, extents = Slice.of(op), build.dims(op.operands[_SLICED[op.name]])
    for axis, (first, size, step) in enumerate(zip(*vars(part).values(), strict=True)):
        last = build.arith("addi", first, build.arith("muli", build.arith("subi", size, 1), step))
        is_empty, zero = build.cmpi("eq", build.index(size), build.index(0)), build.index(0)
        count = build.select(is_empty, zero, build.index(1))
        for end in (build.index(first), last):
            _require_within(build.select(is_empty, zero, end), count, extents[axis], op, axis)
        _require_within(0, size, 1 << 62, op, axis)


def _check_generic(op: Generic) -> None:
    trips = [op.extent(loop) for loop in range(op.rank)]
    is_run = build.constant(1, types.integer(1))
    for count in trips:
        is_run = build.arith("andi", is_run, build.cmpi("ne", build.index(count), build.index(0)))
    corners = [[build.index(0)] * op.rank, [build.arith("subi", count, 1) for count in trips]]
    zero = build.index(0)
    for operand in op.operands:
        for axis, index in enumerate(operand.map.results):
            extent = build.dim(operand.value, axis)
            if isinstance(index, ir.AffineDimExpr):
                _require_equal([extent], [trips[index.position]], op.op)
                continue
            map_ = {"map": ir.AffineMapAttr.get(operand.map.get_submap([axis]))}
            count = build.select(is_run, build.index(1), zero)
            for corner in corners:
                reached = build.value("affine.apply", corner, types.index(), map_)
                _require_within(build.select(is_run, reached, zero), count, extent, op.op, axis)


def _check_alike(op: ir.Operation) -> None:
    shaped = [x for x in op.operands if types.shape(x.type)]
    is_choice = op.name == "arith.select" and op.operands[0] not in shaped
    for other in () if is_choice else shaped[1:]:
        _require_equal(build.dims(shaped[0]), build.dims(other), op)


def _require_equal(these: Sequence[Extent], those: Sequence[Extent], op: ir.Operation) -> None:
    for pair in zip(these, those, strict=False):
        if not all(isinstance(extent, int) for extent in pair):
            same = build.cmpi("eq", build.index(pair[0]), build.index(pair[1]))
            build.require(same, f"'{op.name}' is out of bounds: its operands differ in shape")
