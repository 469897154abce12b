"""Run-time checks of what a program does with `!llvm.ptr`s: bounds, element types and stack."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial, reduce
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.backends.cpu.library import Library
from enzyme_mlir.backends.cpu.llvm.call_graph import function_of
from enzyme_mlir.backends.cpu.llvm.control_flow import ControlFlow, Loop
from enzyme_mlir.backends.cpu.llvm.provenance import BOUNDLESS, Bounds, Provenance
from enzyme_mlir.backends.cpu.llvm.recurrences import Recurrences
from enzyme_mlir.backends.cpu.llvm.recursion import stack_limit
from enzyme_mlir.backends.cpu.llvm.words import (
    binary,
    element_of,
    icmp,
    refuse,
    select,
    widened,
    word,
)
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import build, llvm, offsets, rewrite, types, walk
from enzyme_mlir.ir.footprints import OBJECT_END, OBJECT_START
from enzyme_mlir.runtime.signature import BFLOAT, FLOAT, UNTYPED

_OWN = "enzyme.check_bounds"
"""Marks an op of the program's own, unlike those that lowering makes. It says if bounds count."""
_ACCESSED_AS = "enzyme.accessed_as"
"""The type that such an op had before lowering, unless it only moves bits."""

_MASKED, _PACKED, _SCATTERED = (
    tuple(f"llvm.intr.masked.{name}" for name in pair)
    for pair in (("load", "store"), ("expandload", "compressstore"), ("gather", "scatter"))
)
_UNMASKED = ("llvm.load", "llvm.store", "llvm.atomicrmw", "llvm.cmpxchg")
_TYPED = (*_UNMASKED, *_MASKED, *_PACKED, *_SCATTERED)
_ACCESSES = (*_TYPED, *behaviour.BYTE_COPIES, *behaviour.BYTE_FILLS)
_BITCASTS = ("arith.bitcast", "llvm.bitcast")
_SMALL_BYTES = 16 << 10
"""A variable of up to this size fits in what the runtime keeps free of the stack."""


def mark_pointer_accesses(module: ir.Operation, check_bounds: bool) -> None:
    """Note, before lowering adds ops of the same kinds, which ones `check_pointers` checks."""
    for op in walk.named(module, *_ACCESSES, "llvm.alloca"):
        op.attributes[_OWN] = ir.BoolAttr.get(check_bounds)
        if op.name in _TYPED and not _is_only_bits(moved := _typed_access(op)[1]):
            op.attributes[_ACCESSED_AS] = ir.TypeAttr.get(moved.type)


def check_pointers(module: ir.Operation) -> None:
    """Build the checks in a module of the LLVM dialect, and give `Footprint` its bounds.

    llvm.load %p {enzyme.check_bounds}   =>   cf.assert (%p - start <= size - 8), "…"
                                              llvm.load %p
    """
    own, edges = _marked(module)
    if any(op.name == "llvm.load" and types.is_pointer(op.result.type) for op in own):
        # Only the bounds of the call's arrays can be found again after a passage through memory.
        run_passes(module, "sroa", "mem2reg")
        own, edges = _marked(module)
    if not own and not edges:
        return
    guard, library = _Guard(module), Library(module)
    for op in own:
        if op.name != "llvm.alloca":
            guard.access(op)
        elif not _is_small_variable(op):
            with build.before(op):
                _guard_allocation(op, stack_limit(library))
    for op in edges:
        with build.before(op):
            op.result.replace_all_uses_with(_edge(op, guard.provenance.bounds(op.operands[0])))
    guard.provenance.finish()
    for op in walk.named(module, "llvm.func", "llvm.call"):
        if op.name == "llvm.call" or walk.has_body(op):
            # A check may end a function early, and bounds may leave it through memory.
            rewrite.discard(op, "will_return", "memory_effects")
    for function in dict.fromkeys(map(function_of, own)):
        _gather_variables(function)


def _marked(module: ir.Operation) -> tuple[list[ir.Operation], list[ir.Operation]]:
    """Return the program's own ops, and those that stand for a bound of an object."""
    ops = walk.named(module, *_ACCESSES, "llvm.alloca", "llvm.ptrtoint")
    edges = [op for op in ops if OBJECT_START in op.attributes or OBJECT_END in op.attributes]
    return [op for op in ops if _OWN in op.attributes], edges


def _edge(op: ir.Operation, bounds: Bounds) -> ir.Value:
    """An unknown object counts as one byte, so that it overlaps only itself."""
    if OBJECT_START in op.attributes:
        return bounds.start
    size = select(icmp("eq", bounds.size, word(BOUNDLESS)), word(1), bounds.size)
    return binary("add", bounds.start, size)


class _Reach(NamedTuple):
    """What an op touches through one pointer. It may be nothing."""

    pointer: ir.Value
    start: ir.Value
    size: ir.Value

    @staticmethod
    def of(pointer: ir.Value, type_: ir.Type) -> _Reach:
        return _Reach(pointer, llvm.address(pointer), word(offsets.stored_size(type_)))


def _typed_access(op: ir.Operation) -> tuple[ir.Value, ir.Value]:
    """Return the pointer, and the value that is moved."""
    if not len(op.results):
        return op.operands[1], op.operands[0]
    return op.operands[0], op.operands[1] if op.name == "llvm.cmpxchg" else op.result


def _reaches(op: ir.Operation) -> Iterator[_Reach]:
    if op.name not in _TYPED:
        known = offsets.static_length(op)
        size = widened(op.operands[2]) if known is None else word(known)
        yield from (_Reach(x, llvm.address(x), size) for x in behaviour.handles(op.operands))
        return
    pointer, moved = _typed_access(op)
    if op.name in _UNMASKED:
        yield _Reach.of(pointer, moved.type)
        return
    mask, vector = op.operands[2 - len(op.results)], ir.VectorType(moved.type)
    if vector.scalable:
        raise build.error(f"'{op.name}' of a scalable vector cannot be checked")
    count, size = vector.shape[0], word(offsets.size_of(vector.element_type))
    if op.name in _SCATTERED:
        for k in range(count):
            one = element_of(pointer, k)
            yield _Reach(one, llvm.address(one), select(element_of(mask, k), size, word(0)))
        return
    first, end = _enabled_range(mask, count, is_packed=op.name in _PACKED)
    start = binary("add", llvm.address(pointer), binary("mul", first, size))
    yield _Reach(pointer, start, binary("mul", binary("intr.usub.sat", end, first), size))


def _enabled_range(mask: ir.Value, count: int, is_packed: bool) -> tuple[ir.Value, ir.Value]:
    """Build the position in memory of the first element that is moved, and that after the last."""
    bits = build.value("llvm.bitcast", [mask], types.integer(count))

    def counted(name: str, attributes: build.Attributes) -> ir.Value:
        number = build.value(f"llvm.intr.{name}", [bits], bits.type, attributes)
        return build.value("llvm.trunc", [number], word(0).type) if count > 64 else widened(number)

    if is_packed:
        return word(0), counted("ctpop", {})
    defined = {"is_zero_poison": ir.BoolAttr.get(False)}
    return counted("cttz", defined), binary("sub", word(count), counted("ctlz", defined))


class _Guard:
    """Checks an access where it is, or once for all the iterations of a counted loop."""

    def __init__(self, module: ir.Operation) -> None:
        self._flow_of = cache(ControlFlow)
        self.provenance = Provenance(module, self._flow_of)
        self._recurrences: dict[Loop, Recurrences] = {}

    def access(self, op: ir.Operation) -> None:
        loop = self._flow_of(function_of(op)).repeating(op.block)
        if loop is not None and op.name in _UNMASKED:
            with ir.InsertionPoint(walk.terminator(loop.preheader)), op.location:
                if self._hoist(op, loop):
                    return
        with build.before(op):
            for reach in _reaches(op):
                bounds = self.provenance.bounds(reach.pointer)
                is_outside = icmp("ule", *_room(reach, bounds))
                self._refuse(op, bounds, is_outside, icmp("ne", reach.size, word(0)))

    def _hoist(self, op: ir.Operation, loop: Loop) -> bool:
        if loop not in self._recurrences:
            self._recurrences[loop] = Recurrences(self._flow_of(function_of(op)), loop)
        recurrences, (pointer, moved) = self._recurrences[loop], _typed_access(op)
        if (runs := recurrences.runs(op.block)) is None or not (address := recurrences.of(pointer)):
            return False
        bounds, last = self.provenance.bounds(address.first), binary("sub", runs, word(1))
        places, offset = _room(_Reach.of(address.first, moved.type), bounds)
        fits = reduce(
            partial(binary, "and"), address.holds(last), address.stays_below(offset, places, last)
        )
        self._refuse(op, bounds, icmp("eq", widened(fits), word(0)), icmp("ne", runs, word(0)))
        return True

    def _refuse(
        self, op: ir.Operation, bounds: Bounds, is_outside: ir.Value, happens: ir.Value
    ) -> None:
        problems = [_type_problem(op, bounds.element)] if op.name in _TYPED else []
        if ir.BoolAttr(op.attributes[_OWN]).value:
            problems.append((is_outside, "is out of bounds"))
        for is_wrong, problem in problems:
            # Where nothing is accessed, the pointer may be poison.
            refuse(select(happens, is_wrong, happens), f"'{op.name}' {problem}")


def _room(reach: _Reach, bounds: Bounds) -> tuple[ir.Value, ir.Value]:
    """Build at how many offsets the access would fit in its object, and the one that it has."""
    places = binary("intr.usub.sat", binary("add", bounds.size, word(1)), reach.size)
    return places, binary("sub", reach.start, bounds.start)


def _type_problem(op: ir.Operation, element: ir.Value) -> tuple[ir.Value, str]:
    if _ACCESSED_AS in op.attributes:
        type_ = ir.TypeAttr(op.attributes[_ACCESSED_AS]).value
        is_wrong, codes, what = icmp("ne", element, word(UNTYPED)), _codes(type_), str(type_)
        if len(codes) == 1:
            is_wrong = binary("and", is_wrong, icmp("ne", element, word(codes.pop())))
    else:
        length = offsets.stored_size(_typed_access(op)[1].type)
        is_wrong = icmp("ult", word(length), binary("and", element, word(FLOAT - 1)))
        what = f"{length} bytes"
    return is_wrong, f"of {what} reaches an array of another dtype"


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
    if not isinstance(types.element_or_self(moved.type), ir.IntegerType):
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


def _guard_allocation(op: ir.Operation, limit: ir.Value) -> None:
    top = llvm.address(build.value("llvm.intr.stacksave", [], llvm.pointer()))
    room = binary("intr.usub.sat", top, limit)
    size = max(offsets.size_of(ir.TypeAttr(op.attributes["elem_type"]).value), 1)
    is_large = icmp("ult", binary("udiv", room, word(size)), widened(op.operands[0]))
    refuse(is_large, "'llvm.alloca' needs more than is left of the stack")


def _gather_variables(function: ir.Operation) -> None:
    """Move small variables ahead of all checks: LLVM keeps only those in registers."""
    for op in walk.ops(walk.body(function)):
        if op.name == "llvm.alloca" and _is_small_variable(op):
            with build.at_start(walk.body(function)):
                op.operands[0] = word(offsets.constant_of(op.operands[0]) or 0)
            op.move_after(op.operands[0].owner)
