"""The ops that make small tensors or move their elements, on vectors.

Each works out with NumPy where every element comes from, and builds that shuffle. A rule sees only
ops whose tensors are all small.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from mlir import ir

from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.registers.register_file import RegisterFile, Rule
from enzyme_mlir.codegen.simd import Elements, Positions
from enzyme_mlir.ir import buffers, build, types, vectors, walk
from enzyme_mlir.ir.build import Extent

Results = list[ir.Value] | None


def _vector_type(tensor: ir.Value) -> ir.Type:
    return simd.flat_vector(math.prod(types.shape(tensor.type)), types.element(tensor.type))


def _from_row_major(vector: ir.Value, extents: Sequence[int]) -> ir.Value:
    return simd.shuffle(vector, np.arange(math.prod(extents)).reshape(extents))


def _constant(op: ir.Operation, file: RegisterFile) -> Results:
    dense = op.attributes["value"]
    if not isinstance(dense, ir.DenseElementsAttr):
        return None
    type_, extents = _vector_type(op.result), file.shape(op.result)
    if dense.is_splat:
        splat = ir.DenseElementsAttr.get_splat(type_, dense.get_splat_value())
        return [build.value("arith.constant", [], type_, {"value": splat})]
    # The bindings cannot give elements a new type, but their text is exact.
    block_type = ir.VectorType.get(extents, types.element_or_self(type_))
    elements = ir.Attribute.parse(f"{str(dense).rpartition(' : ')[0]} : {block_type}")
    block = build.value("arith.constant", [], block_type, {"value": elements})
    return [_from_row_major(build.value("vector.shape_cast", [block], type_), extents)]


def _empty(op: ir.Operation, file: RegisterFile) -> Results:
    return [build.constant(0, _vector_type(op.result))]


def _splat(op: ir.Operation, file: RegisterFile) -> Results:
    return [simd.splat(op.operands[0], math.prod(file.shape(op.result)))]


def _from_elements(op: ir.Operation, file: RegisterFile) -> Results:
    return [_from_row_major(simd.from_elements(list(op.operands)), file.shape(op.result))]


def _reshape(op: ir.Operation, file: RegisterFile) -> Results:
    source = op.operands[0]
    picks = simd.positions(file.shape(source)).reshape(file.shape(op.result))
    return [simd.shuffle(file.vector(source), picks)]


def _concat(op: ir.Operation, file: RegisterFile) -> Results:
    blocks: list[Positions] = []
    for operand in op.operands:
        blocks.append(simd.positions(file.shape(operand)) + sum(block.size for block in blocks))
    picks = np.concatenate(blocks, ir.IntegerAttr(op.attributes["dim"]).value)
    return [simd.shuffle(simd.concatenate([*map(file.vector, op.operands)]), picks)]


def _static_position(extents: Sequence[int], indices: Sequence[ir.Value]) -> int | None:
    """Return where an element lies in its vector, if `indices` are constants within bounds."""
    known = [walk.constant_int(index) for index in indices]
    inside = [k for k, n in zip(known, extents, strict=True) if k is not None and 0 <= k < n]
    return int(simd.positions(extents)[tuple(inside)]) if len(inside) == len(known) else None


def _extract(op: ir.Operation, file: RegisterFile) -> Results:
    source, *indices = op.operands
    if not file.holds(source):
        return None
    position = _static_position(file.shape(source), indices)
    if position is not None:
        return [simd.element(source, position)]
    element = file.spilled(source).part(indices, [1] * len(indices))
    return [buffers.load(element.memory, [element.offset])]


def _insert(op: ir.Operation, file: RegisterFile) -> Results:
    scalar, target, *indices = op.operands
    extents, vector = file.shape(target), file.vector(target)
    position = _static_position(extents, indices)
    if position is not None:
        return [vectors.insert(scalar, vector, [position])]
    wanted: Extent = 0
    for axis, index in enumerate(indices):
        wanted = build.add(wanted, build.multiply(index, math.prod(extents[:axis])))
    length = math.prod(extents)
    everywhere = simd.index_vector(np.arange(length))
    is_wanted = build.cmpi("eq", everywhere, simd.splat(build.index(wanted), length))
    return [build.select(is_wanted, simd.splat(scalar, length), vector)]


def _static_slice(extents: Sequence[int], part: buffers.Slice) -> Positions | None:
    """Return where the elements of a slice lie in the whole's vector, if that is known."""
    axes = []
    for offset, size, step in zip(part.offsets, part.sizes, part.strides, strict=True):
        if not (isinstance(offset, int) and isinstance(size, int) and isinstance(step, int)):
            return None
        axes.append(offset + step * np.arange(size))
    return np.asarray(simd.positions(extents)[np.ix_(*axes)])


def _dynamic_slice(whole: Elements, part: buffers.Slice) -> Elements:
    return whole.part(part.offsets, build.split_extents(part.sizes)[0], part.strides)


def _extract_slice(op: ir.Operation, file: RegisterFile) -> Results:
    source, part = op.operands[0], buffers.Slice.of(op)
    if not file.holds(source):
        return None
    picks = _static_slice(file.shape(source), part)
    if picks is not None:
        return [simd.shuffle(source, picks)]
    return [_dynamic_slice(file.spilled(source), part).load()]


def _insert_slice(op: ir.Operation, file: RegisterFile) -> Results:
    (source, target), part = op.operands[:2], buffers.Slice.of(op)
    extents, piece, whole = file.shape(target), file.vector(source), file.vector(target)
    places = _static_slice(extents, part)
    if places is not None:
        picks = np.arange(math.prod(extents))
        picks[places.ravel(order="F")] = picks.size + np.arange(places.size)
        return [simd.overlay(whole, piece, picks)]
    slot = Elements.on_stack(extents, types.element_or_self(whole.type))
    slot.store(whole)
    _dynamic_slice(slot, part).store(piece)
    return [slot.load()]


def _lanes(file: RegisterFile, extents: Sequence[int], operands: Sequence[ir.Value]) -> Elements:
    buffer, *indices = operands
    whole = file.memory(buffer)
    return whole.part([*[0] * len(extents), *indices], [*extents, *[1] * len(indices)])


def _read(op: ir.Operation, file: RegisterFile) -> Results:
    if not types.is_strided(op.operands[0].type):
        return None
    return [_lanes(file, file.shape(op.result), list(op.operands)).load()]


def _write(op: ir.Operation, file: RegisterFile) -> Results:
    tensor, *place = op.operands
    if not file.holds(tensor) or not types.is_strided(place[0].type):
        return None
    lanes = _lanes(file, file.shape(tensor), place)
    if simd.STREAMED in op.attributes:
        lanes.stream(tensor, file.target.cache_line_bytes)
    else:
        lanes.store(tensor)
    return []


RULES: dict[str, Rule] = {
    "arith.constant": _constant,
    "enzyme.read": _read,
    "enzyme.write": _write,
    "tensor.cast": _reshape,
    "tensor.collapse_shape": _reshape,
    "tensor.concat": _concat,
    "tensor.empty": _empty,
    "tensor.expand_shape": _reshape,
    "tensor.extract": _extract,
    "tensor.extract_slice": _extract_slice,
    "tensor.from_elements": _from_elements,
    "tensor.insert": _insert,
    "tensor.insert_slice": _insert_slice,
    "tensor.reshape": _reshape,
    "tensor.splat": _splat,
}
