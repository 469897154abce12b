"""Entries: the functions `int32_t entry(void *frame)` through which a program is called.

docs/calling-convention.md states the convention. An entry is built in three steps: before lowering
it takes its arguments, after bufferization it hands over its larger results (`hand_over.py`), and
in the LLVM dialect it is enclosed in a call of the runtime.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.backends.cpu.exports import ENTRY, entries_of
from enzyme_mlir.backends.cpu.library import Library
from enzyme_mlir.backends.cpu.llvm.provenance import WITH_BOUNDS
from enzyme_mlir.codegen.signatures import signature_of, type_of
from enzyme_mlir.codegen.tensors.copies import IMMUTABLE
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, llvm, rewrite, symbols, types, walk
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.runtime.native import ENTER
from enzyme_mlir.runtime.signature import WORD, Kind, Member, Slot

ENTRY_TYPE = "enzyme.entry_type"
"""On an entry: the type of the function that it stands for, which gives its frame."""


def emit_entries(module: ir.Operation) -> None:
    """Make all functions private, and move each mark to one that takes a pointer to a frame.

    func.func @f(%x: f64) -> f64    =>    func.func @enzyme.entry(%frame: !llvm.ptr)
        attributes {enzyme.entry = "f"}       attributes {enzyme.entry = "f", enzyme.entry_type}
                                            %y = call @f(load %frame[0])
                                            store %y, %frame[8]

    The results that `is_handed_over` names are still returned.
    """
    table, functions = ir.SymbolTable(module), entries_of(module)
    for op in filter(symbols.is_defined, walk.ops(walk.body(module))):
        op.attributes["sym_visibility"] = ir.StringAttr.get("private")
        rewrite.discard(op, ENTRY)
    for name, function in functions.items():
        with ir.InsertionPoint(walk.body(module)), function.location:
            entry = _entry_for(function)
        entry.attributes[ENTRY] = ir.StringAttr.get(name)
        table.insert(entry)


def is_handed_over(result: Slot) -> bool:
    """Whether what the caller gets depends on the buffer that this result is computed in."""
    is_buffered = result.kind is Kind.TENSOR and (result.is_large or bool(result.vector))
    return result.is_descriptor or is_buffered


def _entry_for(function: ir.Operation) -> ir.Operation:
    layout, type_ = signature_of(function).layout, type_of(function)
    entry = build.function("enzyme.entry", [llvm.pointer()], [])
    rewrite.discard(entry, "sym_visibility")
    entry.attributes[ENTRY_TYPE] = ir.TypeAttr.get(type_)
    with ir.InsertionPoint(walk.body(entry)):
        operands = list(map(_argument, layout.arguments, type_.inputs))
        call, returned = symbols.call(function, operands, type_.results), []
        for member, result in zip(layout.results, call.results, strict=True):
            if is_handed_over(member.slot):
                returned.append(result)
            else:
                buffers.write(result, _storage(member, result.type))
        build.op("func.return", returned)
    rewrite.refresh_signature(entry)
    return entry


def _storage(member: Member, type_: ir.Type) -> ir.Value:
    if member.slot.kind is Kind.SCALAR:
        return _element_at(place(member), type_)
    return buffer_of(member, type_)


def _argument(member: Member, type_: ir.Type) -> ir.Value:
    if member.slot.kind is Kind.POINTER:
        return llvm.load(place(member), type_, {WITH_BOUNDS: ir.UnitAttr.get()})
    buffer = _storage(member, type_)
    if member.slot.kind is Kind.TENSOR:
        return build.value("enzyme.read", [buffer], type_, {IMMUTABLE: ir.UnitAttr.get()})
    return buffer if member.slot.kind is Kind.MEMREF else buffers.load(buffer, [])


def place(member: Member, word: int = 0) -> ir.Value:
    """Return the address of a member, or of one of its words, in the entry being built."""
    frame = walk.body(ir.InsertionPoint.current.block.owner.operation).arguments[0]
    return _advance(frame, member.offset + WORD * word)


def data_of(member: Member) -> ir.Value:
    return llvm.load(place(member), llvm.pointer())


def _element_at(pointer: ir.Value, element: ir.Type) -> ir.Value:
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
    base = _element_at(_advance(data or data_of(member), -start * size), types.element(type_))
    known = types.Layout(build.split_extents(strides)[0], start)
    exact = types.memref(types.shape(type_), types.element(type_), known)
    view = buffers.Slice([start], extents, strides)
    return buffers.cast(view.apply("memref.reinterpret_cast", [base], exact), type_)


def _advance(pointer: ir.Value, offset: int) -> ir.Value:
    distance = build.constant(offset, types.integer(64))
    return llvm.element_pointer(pointer, types.integer(8), [distance])


def enclose_entries(module: ir.Operation) -> None:
    """Run each entry in a call of the runtime, which gives it memory and catches its failure.

    llvm.func @e(%frame)    =>    llvm.func internal @e(%frame)
                                  llvm.func @_mlir_enzyme_entry.0(%frame) -> i32
                                    llvm.return llvm.call @_mlir_enzyme_enter(@e, %frame)
    """
    library, table = Library(module), ir.SymbolTable(module)
    for number, body in enumerate(entries_of(module).values()):
        if body.attributes["function_type"] != ir.Attribute.parse("!llvm.func<void (ptr)>"):
            raise error_at(body, "an entry to enclose must be an llvm.func of type void (ptr)")
        attributes = {
            "sym_name": ir.StringAttr.get(f"_mlir_enzyme_entry.{number}"),
            "function_type": ir.Attribute.parse("!llvm.func<i32 (ptr)>"),
            **{x: body.attributes[x] for x in (ENTRY, ENTRY_TYPE) if x in body.attributes},
        }
        with build.after(body):
            table.insert(entry := build.op("llvm.func", attributes=attributes, regions=1))
            with ir.InsertionPoint(block := build.block(entry, [llvm.pointer()])):
                operands = [llvm.address_of(walk.symbol_name(body)), block.arguments[0]]
                call = library.call(ENTER, operands, [types.integer(32)])
                build.op("llvm.return", [call.result])
        rewrite.discard(body, ENTRY, ENTRY_TYPE)
        body.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
