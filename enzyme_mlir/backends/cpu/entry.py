"""Entries: the functions through which the runtime calls a program, with one pointer to a frame."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.backends.cpu.llvm.provenance import WITH_BOUNDS
from enzyme_mlir.codegen import simd, symbols
from enzyme_mlir.codegen.signatures import types_of
from enzyme_mlir.codegen.tensors.copies import IMMUTABLE
from enzyme_mlir.ir import buffers, build, llvm, types, walk
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.runtime.signature import SCALAR_BYTES, WORD, Kind, Signature, Slot


def build_entry(name: str, function: ir.Operation, signature: Signature) -> ir.Operation:
    """Build the entry that unpacks a frame, calls `function` and hands over its results."""
    inputs, outputs = types_of(function)
    entry = build.function(name, [llvm.pointer()], [])
    del entry.attributes["sym_visibility"]
    # The execution engine wraps it, and would compile a second copy.
    symbols.mark(entry, "noinline")
    with ir.InsertionPoint(walk.body(entry)):
        frame = _Frame(walk.body(entry).arguments[0], signature)
        operands = list(map(frame.argument, signature.arguments, inputs))
        call = symbols.call(function, operands, outputs)
        handed = map(frame.hand_over, signature.results, call.results)
        returned = [value for value in handed if value is not None]
        build.op("func.return", returned)
    type_ = ir.FunctionType.get(walk.function_type(entry).inputs, [x.type for x in returned])
    entry.attributes["function_type"] = ir.TypeAttr.get(type_)
    return entry


def _advance(pointer: ir.Value, offset: int) -> ir.Value:
    distance = build.constant(offset, types.integer(64))
    return llvm.element_pointer(pointer, types.integer(8), [distance])


class _Frame:
    """Builds the accesses to a frame, whose parts must be asked for in order."""

    def __init__(self, pointer: ir.Value, signature: Signature) -> None:
        self._pointer = pointer
        self._next_result = signature.scalars_offset
        self._next_argument = signature.arguments_offset

    def argument(self, slot: Slot, type_: ir.Type) -> ir.Value:
        offset = self._next_argument
        self._next_argument += slot.argument_bytes
        if slot.kind is Kind.SCALAR:
            return buffers.load(self._element(self._address(offset), type_), [])
        if slot.kind is Kind.POINTER:
            return llvm.load(self._address(offset), type_, {WITH_BOUNDS: ir.UnitAttr.get()})
        if slot.kind is Kind.MEMREF:
            return self._buffer(offset, slot, type_)
        buffer = self._buffer(offset, slot, types.memref(types.shape(type_), types.element(type_)))
        if slot.kind is Kind.VECTOR:
            return buffers.load(buffer, [])
        return build.value("enzyme.read", [buffer], type_, {IMMUTABLE: ir.UnitAttr.get()})

    def hand_over(self, slot: Slot, result: ir.Value) -> ir.Value | None:
        """Store a result where the caller expects it, or return what the entry must return."""
        type_ = result.type
        if slot.is_scalar_result:
            buffers.write(result, self._element(self._address(self._next_result), type_))
            self._next_result += SCALAR_BYTES
        elif slot.is_output:
            buffer_type = types.memref(types.shape(type_), types.element(type_))
            buffers.write(result, self._buffer(self._next_argument, slot, buffer_type))
            self._next_argument += slot.argument_bytes
        elif slot.kind is Kind.VECTOR:
            buffers.write(result, box := buffers.allocate([], type_))
            return box
        else:
            return result
        return None

    def _address(self, offset: int) -> ir.Value:
        return _advance(self._pointer, offset)

    def _word(self, offset: int) -> ir.Value:
        word = build.value("llvm.load", [self._address(offset)], types.integer(64))
        return build.cast_integer(word, types.index())

    @staticmethod
    def _element(pointer: ir.Value, element: ir.Type) -> ir.Value:
        """View the element at `pointer` as a buffer that has no allocation to free."""
        descriptor = build.value(
            "llvm.mlir.zero", [], ir.Type.parse("!llvm.struct<(ptr, ptr, i64)>")
        )
        field = {"position": build.i64s([1])}
        descriptor = build.value("llvm.insertvalue", [descriptor, pointer], attributes=field)
        return build.value(
            "builtin.unrealized_conversion_cast", [descriptor], types.memref([], element)
        )

    def _buffer(self, offset: int, slot: Slot, type_: ir.Type) -> ir.Value:
        rank, size = len(slot.shape), slot.dtype.itemsize
        extents: list[Extent] = [
            self._word(offset + WORD * (1 + axis)) if extent is None else extent
            for axis, extent in enumerate(slot.shape)
        ]
        layout, strides = types.layout(type_), list[Extent]()
        for axis in reversed(range(rank)):
            stride: Extent = layout.strides[axis]
            if slot.strides is None:
                stride = simd.multiply(strides[0], extents[axis + 1]) if strides else 1
            elif stride == types.DYNAMIC:
                stride = build.arith("divsi", self._word(offset + WORD * (1 + rank + axis)), size)
            strides.insert(0, stride)
        # The frame has the address of the first element, whatever offset the type states.
        start = 0 if layout.offset == types.DYNAMIC else layout.offset
        pointer = _advance(build.value("llvm.load", [self._address(offset)]), -start * size)
        known = types.Layout(build.split_extents(strides)[0], start)
        exact = types.memref(types.shape(type_), types.element(type_), known)
        base = self._element(pointer, types.element(type_))
        view = buffers.Slice([start], extents, strides)
        return buffers.cast(view.apply("memref.reinterpret_cast", [base], exact), type_)
