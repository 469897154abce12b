"""Run-time checks of what a program does with `!llvm.ptr`s: bounds, element types and stack."""

from __future__ import annotations

from functools import cache, partial, reduce

from mlir import ir

from enzyme_mlir.backends.cpu.library import Library
from enzyme_mlir.backends.cpu.llvm.call_graph import function_of
from enzyme_mlir.backends.cpu.llvm.control_flow import ControlFlow, Loop
from enzyme_mlir.backends.cpu.llvm.provenance import BOUNDLESS, Bounds, Provenance
from enzyme_mlir.backends.cpu.llvm.reaches import (
    ACCESSES,
    TYPED,
    UNMASKED,
    Reach,
    reaches,
    typed_access,
)
from enzyme_mlir.backends.cpu.llvm.recurrences import Recurrences
from enzyme_mlir.backends.cpu.llvm.recursion import stack_limit
from enzyme_mlir.backends.cpu.llvm.words import binary, icmp, refuse, select, widened, word
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import build, llvm, offsets, rewrite, types, walk
from enzyme_mlir.ir.footprints import OBJECT_END, OBJECT_START
from enzyme_mlir.runtime.signature import BFLOAT, FLOAT, UNTYPED

_OWN = "enzyme.check_bounds"
"""Marks an op of the program's own, unlike those that lowering makes. It says if bounds count."""
_ACCESSED_AS = "enzyme.accessed_as"
"""The type that such an op had before lowering, unless it only moves bits."""

_BITCASTS = ("arith.bitcast", "llvm.bitcast")
_SMALL_BYTES = 16 << 10
"""A variable of up to this size fits in what the runtime keeps free of the stack."""


def mark_pointer_accesses(module: ir.Operation, check_bounds: bool) -> None:
    """Note, before lowering adds ops of the same kinds, which ones `check_pointers` checks."""
    for op in walk.named(module, *ACCESSES, "llvm.alloca"):
        op.attributes[_OWN] = ir.BoolAttr.get(check_bounds)
        if op.name in TYPED and not _is_only_bits(moved := typed_access(op)[1]):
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
    ops = walk.named(module, *ACCESSES, "llvm.alloca", "llvm.ptrtoint")
    edges = [op for op in ops if OBJECT_START in op.attributes or OBJECT_END in op.attributes]
    return [op for op in ops if _OWN in op.attributes], edges


def _edge(op: ir.Operation, bounds: Bounds) -> ir.Value:
    """An unknown object counts as one byte, so that it overlaps only itself."""
    if OBJECT_START in op.attributes:
        return bounds.start
    size = select(icmp("eq", bounds.size, word(BOUNDLESS)), word(1), bounds.size)
    return binary("add", bounds.start, size)


class _Guard:
    """Checks an access where it is, or once for all the iterations of a counted loop."""

    def __init__(self, module: ir.Operation) -> None:
        self._flow_of = cache(ControlFlow)
        self.provenance = Provenance(module, self._flow_of)
        self._recurrences: dict[Loop, Recurrences] = {}

    def access(self, op: ir.Operation) -> None:
        loop = self._flow_of(function_of(op)).repeating(op.block)
        if loop is not None and op.name in UNMASKED:
            with ir.InsertionPoint(walk.terminator(loop.preheader)), op.location:
                if self._hoist(op, loop):
                    return
        with build.before(op):
            for reach in reaches(op):
                bounds = self.provenance.bounds(reach.pointer)
                is_outside = icmp("ule", *_room(reach, bounds))
                self._refuse(op, bounds, is_outside, icmp("ne", reach.size, word(0)))

    def _hoist(self, op: ir.Operation, loop: Loop) -> bool:
        if loop not in self._recurrences:
            self._recurrences[loop] = Recurrences(self._flow_of(function_of(op)), loop)
        recurrences, (pointer, moved) = self._recurrences[loop], typed_access(op)
        if (runs := recurrences.runs(op.block)) is None or not (address := recurrences.of(pointer)):
            return False
        bounds, last = self.provenance.bounds(address.first), binary("sub", runs, word(1))
        places, offset = _room(Reach.of(address.first, moved.type), bounds)
        fits = reduce(
            partial(binary, "and"), address.holds(last), address.stays_below(offset, places, last)
        )
        self._refuse(op, bounds, icmp("eq", widened(fits), word(0)), icmp("ne", runs, word(0)))
        return True

    def _refuse(
        self, op: ir.Operation, bounds: Bounds, is_outside: ir.Value, happens: ir.Value
    ) -> None:
        problems = [_type_problem(op, bounds.element)] if op.name in TYPED else []
        if ir.BoolAttr(op.attributes[_OWN]).value:
            problems.append((is_outside, "is out of bounds"))
        for is_wrong, problem in problems:
            # Where nothing is accessed, the pointer may be poison.
            refuse(select(happens, is_wrong, happens), f"'{op.name}' {problem}")


def _room(reach: Reach, bounds: Bounds) -> tuple[ir.Value, ir.Value]:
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
        length = offsets.stored_size(typed_access(op)[1].type)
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
