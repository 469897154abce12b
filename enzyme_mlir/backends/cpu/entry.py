"""Entries: the functions `int32_t entry(void *frame)` through which a program is called.

docs/calling-convention.md states the convention. A function is marked before anything is
differentiated, and gets its entry before lowering. After bufferization the entry hands over its
larger results (`hand_over.py`), and at last it is enclosed in a call of the runtime (`faults.py`).
"""

from __future__ import annotations

import platform

from mlir import ir

from enzyme_mlir.analysis.aliasing import NOALIAS
from enzyme_mlir.backends.cpu.llvm.provenance import WITH_BOUNDS
from enzyme_mlir.codegen.signatures import signature_of, type_of
from enzyme_mlir.codegen.tensors.copies import IMMUTABLE
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.ir import buffers, build, llvm, rewrite, symbols, types, vectors, walk
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.runtime.signature import WORD, Kind, Member, Slot

ENTRY = "enzyme.entry"
"""Marks a public function with the name under which it is called from outside."""
ENTRY_TYPE = "enzyme.entry_type"
"""On an entry: the type of the function that it stands for, which gives its frame."""


def entries_of(module: ir.Operation) -> dict[str, ir.Operation]:
    marked = (x for x in symbols.public_functions(module) if ENTRY in x.attributes)
    return {walk.text(x, ENTRY): x for x in marked}


def mark_entries(module: ir.Operation, overlapping: bool) -> None:
    """Unless they may be `overlapping`, the buffers of a call from outside are distinct.

    func.func @f(%a: memref<f64>)   =>   func.func @f(%a: memref<f64> {llvm.noalias})
                                             attributes {enzyme.entry = "f"}

    A function that the module itself uses stays as it is, and a copy becomes the entry.
    """
    if platform.machine() == "x86_64":  # LLVM would end this process.
        for op in filter(vectors.is_scalable, walk.prefixed(module, "vector.")):
            raise error_at(op, "this CPU has no scalable vectors")
    table, used = ir.SymbolTable(module), symbols.references(module)
    for function in filter(_is_callable, symbols.public_functions(module)):
        name, marks = walk.symbol_name(function), symbols.argument_marks(function)
        for type_, own in zip(walk.body(function).arguments.types, marks, strict=True):
            own.pop(NOALIAS, None)
            if types.is_memref(type_) and not overlapping:
                own[NOALIAS] = ir.UnitAttr.get()
        if function.name == "func.func" and marks != symbols.argument_marks(function):
            if name in used:
                with build.after(function):
                    function = function.clone().operation
                table.insert(function)
            symbols.set_argument_marks(function, marks)
        function.attributes[ENTRY] = ir.StringAttr.get(name)


def _is_callable(function: ir.Operation) -> bool:
    try:
        signature_of(function)
    except Error:
        return False
    return True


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
        if ENTRY_TYPE in op.attributes:
            raise error_at(op, "this module has its entries already")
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


def _element_at(pointer: ir.Value, element: ir.Type) -> ir.Value:
    """View the element at `pointer` as a buffer that has no allocation to free."""
    descriptor = build.constant(0, ir.Type.parse("!llvm.struct<(ptr, ptr, i64)>"))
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
    data = data or llvm.load(place(member), llvm.pointer())
    base = _element_at(_advance(data, -start * size), types.element(type_))
    known = types.Layout(build.split_extents(strides)[0], start)
    exact = types.memref(types.shape(type_), types.element(type_), known)
    view = buffers.Slice([start], extents, strides)
    return buffers.cast(view.apply("memref.reinterpret_cast", [base], exact), type_)


def _advance(pointer: ir.Value, offset: int) -> ir.Value:
    distance = build.constant(offset, types.integer(64))
    return llvm.element_pointer(pointer, types.integer(8), [distance])
