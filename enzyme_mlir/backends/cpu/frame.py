"""Building an entry's accesses to its frame, whose layout `runtime/signature.py` gives."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.ir import buffers, build, llvm, types, walk
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.runtime.signature import WORD, Member


def place(member: Member, word: int = 0) -> ir.Value:
    """Return the address of a member, or of one of its words, in the entry being built."""
    frame = walk.body(ir.InsertionPoint.current.block.owner.operation).arguments[0]
    return _advance(frame, member.offset + WORD * word)


def data_of(member: Member) -> ir.Value:
    return llvm.load(place(member), llvm.pointer())


def element_at(pointer: ir.Value, element: ir.Type) -> ir.Value:
    """View the element at `pointer` as a buffer that has no allocation to free."""
    descriptor = build.value("llvm.mlir.zero", [], ir.Type.parse("!llvm.struct<(ptr, ptr, i64)>"))
    field = {"position": build.i64s([1])}
    descriptor = build.value("llvm.insertvalue", [descriptor, pointer], attributes=field)
    type_ = types.memref([], element)
    return build.value("builtin.unrealized_conversion_cast", [descriptor], type_)


def buffer_of(member: Member, type_: ir.Type, data: ir.Value | None = None) -> ir.Value:
    """View the array of a member as the memref `type_`, or row-major for any other type."""
    if not types.is_memref(type_):
        type_ = types.memref(types.shape(type_), types.element(type_))
    layout, size = types.layout(type_), member.slot.dtype.itemsize

    def number(word: int) -> ir.Value:
        return build.cast_integer(llvm.load(place(member, word), types.integer(64)), types.index())

    extents: list[Extent] = [
        number(1 + axis) if extent == types.DYNAMIC else extent
        for axis, extent in enumerate(types.shape(type_))
    ]
    rank, strides = len(extents), list[Extent]()
    for axis in reversed(range(rank)):
        stride: Extent = layout.strides[axis]
        if member.slot.strides is None:
            stride = build.multiply(strides[0], extents[axis + 1]) if strides else 1
        elif stride == types.DYNAMIC:
            stride = build.arith("divsi", number(1 + rank + axis), size)
        strides.insert(0, stride)
    # The frame has the address of the first element, whatever offset the type states.
    start = 0 if layout.offset == types.DYNAMIC else layout.offset
    base = element_at(_advance(data or data_of(member), -start * size), types.element(type_))
    known = types.Layout(build.split_extents(strides)[0], start)
    exact = types.memref(types.shape(type_), types.element(type_), known)
    view = buffers.Slice([start], extents, strides)
    return buffers.cast(view.apply("memref.reinterpret_cast", [base], exact), type_)


def _advance(pointer: ir.Value, offset: int) -> ir.Value:
    distance = build.constant(offset, types.integer(64))
    return llvm.element_pointer(pointer, types.integer(8), [distance])
