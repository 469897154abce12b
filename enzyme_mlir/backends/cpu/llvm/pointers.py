"""Run-time checks of what a program does with `!llvm.ptr`s: bounds, element types and stack."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.backends.cpu import passes, symbols
from enzyme_mlir.backends.cpu.failures import Failures, icmp
from enzyme_mlir.backends.cpu.llvm.call_graph import function_of
from enzyme_mlir.backends.cpu.llvm.provenance import (
    BOUNDLESS,
    Bounds,
    Provenance,
    select,
    widened,
    word,
)
from enzyme_mlir.backends.cpu.llvm.recursion import stack_limit
from enzyme_mlir.ir import build, llvm, offsets, types, walk
from enzyme_mlir.ir.footprints import OBJECT_END, OBJECT_START
from enzyme_mlir.runtime.signature import BFLOAT, FLOAT, UNTYPED

_OWN = "enzyme.check_bounds"
"""Marks an op of the program's own, unlike those that lowering makes. It says if bounds count."""
_ACCESSED_AS = "enzyme.accessed_as"
"""The type that such an op had before lowering, unless it only moves bits."""

_TYPED = ("llvm.load", "llvm.store", "llvm.atomicrmw", "llvm.cmpxchg")
_ACCESSES = (*_TYPED, *behaviour.BYTE_COPIES, *behaviour.BYTE_FILLS)
_BITCASTS = ("arith.bitcast", "llvm.bitcast")
_SMALL_BYTES = 16 << 10
"""A variable of up to this size fits in what the runtime keeps free of the stack."""


def mark_accesses(module: ir.Operation, check_bounds: bool) -> None:
    """Note, before lowering adds ops of the same kinds, which ones `guard_pointers` checks."""
    for op in walk.named(module, *_ACCESSES, "llvm.alloca"):
        op.attributes[_OWN] = ir.BoolAttr.get(check_bounds)
        if op.name in _TYPED and not _is_only_bits(moved := _typed_access(op)[1]):
            op.attributes[_ACCESSED_AS] = ir.TypeAttr.get(moved.type)


def guard_pointers(module: ir.Operation, failures: Failures) -> None:
    """Build the checks in a module of the LLVM dialect, and give `Footprint` its bounds."""
    own, edges = _marked(module)
    if any(op.name == "llvm.load" and types.is_pointer(op.result.type) for op in own):
        # Only the bounds of the call's arrays can be found again after a trip through memory.
        passes.run(module, "sroa", "mem2reg")
        own, edges = _marked(module)
    if not own and not edges:
        return
    provenance = Provenance(module)
    for op in own:
        with build.before(op):
            if op.name != "llvm.alloca":
                _guard_access(op, provenance, failures)
            elif not _is_small_variable(op):
                _guard_allocation(op, stack_limit(module), failures)
    for op in edges:
        with build.before(op):
            op.result.replace_all_uses_with(_edge(op, provenance.bounds(op.operands[0])))
    provenance.finish()
    for function in dict.fromkeys(map(function_of, own)):
        _gather_variables(function)


def _marked(module: ir.Operation) -> tuple[list[ir.Operation], list[ir.Operation]]:
    """Return the program's own ops, and those that stand for a bound of an object."""
    ops = walk.named(module, *_ACCESSES, "llvm.alloca", "llvm.ptrtoint")
    edges = [op for op in ops if OBJECT_START in op.attributes or OBJECT_END in op.attributes]
    return [op for op in ops if _OWN in op.attributes], edges


def _binary(name: str, a: ir.Value, b: ir.Value) -> ir.Value:
    return build.value(f"llvm.{name}", [a, b])


def _edge(op: ir.Operation, bounds: Bounds) -> ir.Value:
    """An unknown object counts as one byte, so that it overlaps only itself."""
    if OBJECT_START in op.attributes:
        return bounds.start
    size = select(icmp("eq", bounds.size, word(BOUNDLESS)), word(1), bounds.size)
    return _binary("add", bounds.start, size)


def _typed_access(op: ir.Operation) -> tuple[ir.Value, ir.Value]:
    """Return the pointer, and the value that is moved."""
    operands = list(op.operands)
    pointer = operands.pop(op.name == "llvm.store")
    return pointer, operands[0] if operands else op.result


def _guard_access(op: ir.Operation, provenance: Provenance, failures: Failures) -> None:
    if op.name in _TYPED:
        pointer, moved = _typed_access(op)
        pointers, length = [pointer], offsets.stored_size(moved.type)
        _guard_type(op, length, provenance.bounds(pointer).element, failures)
        size = word(length)
    else:
        pointers, known = behaviour.handles(op.operands), offsets.static_length(op)
        size = widened(op.operands[2]) if known is None else word(known)
    for pointer in pointers if ir.BoolAttr(op.attributes[_OWN]).value else ():
        bounds = provenance.bounds(pointer)
        # One comparison with a number that no loop changes is the easiest for LLVM to remove.
        places = _binary("intr.usub.sat", _binary("add", bounds.size, word(1)), size)
        is_outside = icmp("ule", places, _binary("sub", llvm.address(pointer), bounds.start))
        is_wrong = _binary("and", is_outside, icmp("ne", size, word(0)))
        failures.refuse(is_wrong, f"'{op.name}' is out of bounds")


def _guard_type(op: ir.Operation, length: int, element: ir.Value, failures: Failures) -> None:
    if _ACCESSED_AS in op.attributes:
        type_ = ir.TypeAttr(op.attributes[_ACCESSED_AS]).value
        is_wrong, codes, what = icmp("ne", element, word(UNTYPED)), _codes(type_), str(type_)
        if len(codes) == 1:
            is_wrong = _binary("and", is_wrong, icmp("ne", element, word(codes.pop())))
    else:
        is_wrong = icmp("ult", word(length), _binary("and", element, word(FLOAT - 1)))
        what = f"{length} bytes"
    failures.refuse(is_wrong, f"'{op.name}' of {what} reaches an array of another dtype")


def _codes(type_: ir.Type) -> set[int]:
    """Return the `element_code` of each scalar in `type_`."""
    return {
        offsets.size_of(x) + (BFLOAT if isinstance(x, ir.BF16Type) else FLOAT)
        if isinstance(x, ir.FloatType)
        else offsets.size_of(x)
        for x in offsets.scalars_in(type_)
    }


def _is_only_bits(moved: ir.Value) -> bool:
    """Whether an integer only copies or clears memory, as compilers do with that of any type."""
    if not isinstance(types.element(moved.type), ir.IntegerType):
        return False
    source = walk.definer(moved)
    name = "" if source is None else source.name
    if name == "llvm.load":
        users = {user.name for user in walk.users(moved)}
        return bool(users) and users <= {"llvm.store", *_BITCASTS}
    return name in (*_BITCASTS, "llvm.mlir.zero") or offsets.constant_of(moved) == 0


def _is_small_variable(allocation: ir.Operation) -> bool:
    count = offsets.constant_of(allocation.operands[0])
    if count is None or allocation.block != walk.body(function_of(allocation)):
        return False
    size = offsets.size_of(ir.TypeAttr(allocation.attributes["elem_type"]).value)
    return 0 <= count * size <= _SMALL_BYTES


def _guard_allocation(op: ir.Operation, ask_limit: ir.Operation, failures: Failures) -> None:
    top = llvm.address(build.value("llvm.intr.stacksave", [], llvm.pointer()))
    room = _binary("intr.usub.sat", top, symbols.call(ask_limit, [], [top.type]).result)
    size = max(offsets.size_of(ir.TypeAttr(op.attributes["elem_type"]).value), 1)
    is_large = icmp("ult", _binary("udiv", room, word(size)), widened(op.operands[0]))
    failures.refuse(is_large, "'llvm.alloca' needs more than is left of the stack")


def _gather_variables(function: ir.Operation) -> None:
    """Move small variables ahead of all checks: LLVM keeps only those in registers."""
    for op in walk.ops(walk.body(function)):
        if op.name == "llvm.alloca" and _is_small_variable(op):
            with build.at_start(walk.body(function)):
                op.operands[0] = word(offsets.constant_of(op.operands[0]) or 0)
            op.move_after(op.operands[0].owner)
