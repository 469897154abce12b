"""Moves values between stacks and a tape, which is one buffer of bytes.

A tape starts with a fingerprint of its layout and its length. Then come its parts, each aligned:
a single value, or the depth of a stack and its entries. A tensor's dynamic extents precede it.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from itertools import product
from math import prod

from mlir import ir

from enzyme_mlir.ir import buffers, build, types

_WORD = 8
_ALIGNMENT = 16
_HEADER = 2 * _WORD


def tape_type() -> ir.Type:
    return types.memref([types.DYNAMIC], types.integer(8))


def can_pack(type_: ir.Type) -> bool:
    element = types.element(type_)
    if isinstance(element, ir.VectorType):
        return (
            element == type_
            and not element.scalable
            and types.byte_size(element.element_type) is not None
        )
    return not types.is_handle(type_) and _size_of(element) > 0


def pack(parts: Sequence[ir.Value], identity: str) -> ir.Value:
    """Build a new tape of `parts`. Each is a value, or a stack, which is emptied."""
    measured = [_measure(part) for part in parts]
    starts = [build.index(_HEADER)]
    for _, size in measured:
        starts.append(_aligned(build.arith("addi", starts[-1], size)))
    tape = buffers.allocate([starts[-1]], types.integer(8))
    for offset, word in enumerate([_fingerprint(identity, [x.type for x in parts]), starts[-1]]):
        _write(word, tape, build.index(_WORD * offset))
    for original, (part, _), start in zip(parts, measured, starts, strict=False):
        if types.is_stack(part.type):
            _write_stack(part, tape, start, is_reversed=part != original)
        else:
            _write(part, tape, start)
    return tape


def unpack(tape: ir.Value, kinds: Sequence[ir.Type], identity: str) -> list[ir.Value]:
    """Build the parts of a tape again, with new stacks. The tape stays as it is."""
    message, length = "this is not a tape of this function's primal half", build.dim(tape, 0)
    build.require(build.cmpi("uge", length, _HEADER), message)
    for offset, word in enumerate([_fingerprint(identity, kinds), build.index(length)]):
        found, _ = _read(types.index(), tape, build.index(_WORD * offset))
        build.require(build.cmpi("eq", found, word), message)
    parts, end = [], build.index(_HEADER)
    for type_ in kinds:
        part, end = (_read_stack if types.is_stack(type_) else _read)(type_, tape, _aligned(end))
        parts.append(part)
    return parts


def _fingerprint(identity: str, kinds: Sequence[ir.Type]) -> ir.Value:
    return build.index(zlib.crc32(" ".join([identity, *map(str, kinds)]).encode()))


def _size_of(element: ir.Type) -> int:
    """Return the distance between two elements of a buffer, or 0 if it is not known."""
    if isinstance(element, ir.VectorType):
        return prod(element.shape) * _size_of(element.element_type)
    size = types.byte_size(element) or 0
    return size and 1 << (size - 1).bit_length()


def _aligned(offset: ir.Value) -> ir.Value:
    return build.arith("andi", build.arith("addi", offset, _ALIGNMENT - 1), -_ALIGNMENT)


def _bytes(type_: ir.Type, extents: Sequence[build.Extent]) -> ir.Value:
    """Build the length of a value's record. If it is dynamic, records stay aligned."""
    size = build.index(_size_of(types.element(type_)))
    for extent in extents:
        size = build.arith("muli", size, extent)
    if not types.is_dynamic(type_):
        return size
    return _aligned(build.arith("addi", size, _extents_bytes(type_)))


def _extents_bytes(type_: ir.Type) -> int:
    return -(-types.shape(type_).count(types.DYNAMIC) * _WORD // _ALIGNMENT) * _ALIGNMENT


def _depth(stack: ir.Value) -> ir.Value:
    return build.value("enzyme.depth", [stack], types.index())


def _measure(part: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Return a part and its length. A stack that must be emptied for that comes back reversed."""
    if not types.is_stack(part.type):
        return part, _bytes(part.type, build.dims(part))
    entry, depth = types.stack_entry(part.type), _depth(part)
    if not types.is_dynamic(entry):
        size = build.arith("muli", depth, _bytes(entry, types.shape(entry)))
        return part, build.arith("addi", size, _ALIGNMENT)
    other = buffers.new_stack(entry)

    def move(_: ir.Value, total: list[ir.Value]) -> list[ir.Value]:
        buffers.push(other, value := buffers.pop(part))
        return [build.arith("addi", total[0], _bytes(entry, build.dims(value)))]

    return other, build.for_loop(0, depth, [build.index(_ALIGNMENT)], move).result


def _write_stack(stack: ir.Value, tape: ir.Value, start: ir.Value, is_reversed: bool) -> None:
    """Lay the entries out from the bottom of the original stack to its top."""
    entry, depth = types.stack_entry(stack.type), _depth(stack)
    _write(depth, tape, start)
    first = build.arith("addi", start, _ALIGNMENT)

    def write(iteration: ir.Value, at: list[ir.Value]) -> list[ir.Value]:
        if is_reversed:
            return [_write(buffers.pop(stack), tape, at[0])]
        below = build.arith("subi", build.arith("subi", depth, 1), iteration)
        distance = build.arith("muli", below, _bytes(entry, types.shape(entry)))
        _write(buffers.pop(stack), tape, build.arith("addi", first, distance))
        return []

    build.for_loop(0, depth, [first] * is_reversed, write)


def _read_stack(type_: ir.Type, tape: ir.Value, start: ir.Value) -> tuple[ir.Value, ir.Value]:
    entry = types.stack_entry(type_)
    stack, (depth, _) = buffers.new_stack(entry), _read(types.index(), tape, start)

    def read(_: ir.Value, at: list[ir.Value]) -> list[ir.Value]:
        value, end = _read(entry, tape, at[0])
        buffers.push(stack, value)
        return [end]

    return stack, build.for_loop(0, depth, [build.arith("addi", start, _ALIGNMENT)], read).result


def _view(
    type_: ir.Type, extents: Sequence[build.Extent], tape: ir.Value, at: ir.Value
) -> ir.Value:
    """A vector is viewed as its elements, since a tape is not aligned for more."""
    element = types.element(type_)
    if isinstance(element, ir.VectorType):
        extents, element = list(element.shape), element.element_type
    static, dynamic = build.split_extents(extents)
    data = build.arith("addi", at, _extents_bytes(type_))
    return build.value("memref.view", [tape, data, *dynamic], types.memref(static, element))


def _elements(vector: ir.Type) -> list[list[ir.Value]]:
    positions = product(*map(range, ir.VectorType(vector).shape))
    return [list(map(build.index, position)) for position in positions]


def _write(value: ir.Value, tape: ir.Value, at: ir.Value) -> ir.Value:
    """Write one record, and return where it ends."""
    type_, extents = value.type, build.dims(value)
    for offset, extent in enumerate(build.split_extents(extents)[1]):
        _write(extent, tape, build.arith("addi", at, _WORD * offset))
    view = _view(type_, extents, tape, at)
    if isinstance(type_, ir.VectorType):
        places = _elements(type_)
        elements = build.op("vector.to_elements", [value], [type_.element_type] * len(places))
        for element, place in zip(elements.results, places, strict=True):
            buffers.write(element, view, place)
    else:
        buffers.write(value, view)
    return build.arith("addi", at, _bytes(type_, extents))


def _read(type_: ir.Type, tape: ir.Value, at: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Read one record. Return it, and where it ends."""
    static = types.shape(type_)
    words = (build.arith("addi", at, _WORD * i) for i in range(static.count(types.DYNAMIC)))
    extents = build.join_extents(static, [_read(types.index(), tape, x)[0] for x in words])
    view = _view(type_, extents, tape, at)
    if isinstance(type_, ir.VectorType):
        elements = [buffers.load(view, place) for place in _elements(type_)]
        value = build.value("vector.from_elements", elements, type_)
    else:
        value = buffers.fetch(view, [], type_)
    return value, build.arith("addi", at, _bytes(type_, extents))
