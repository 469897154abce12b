"""Memory behind `!llvm.ptr`, whose shadow has the same layout.

Where the primal holds a pointer, the shadow holds that pointer's shadow. Forward mode moves shadow
bytes as the primal moves its own. Reverse mode has to add, so it needs to know their type.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis import behaviour, pointees
from enzyme_mlir.analysis.calls import INACTIVE_MARK, Symbols
from enzyme_mlir.analysis.joins import PARALLEL_MARK
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.algebra import zero_like
from enzyme_mlir.autodiff.differentiator import Differentiator
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.errors import error_at
from enzyme_mlir.frontends.llvm.llvm_functions import FRAME_MARK
from enzyme_mlir.ir import build, llvm, rewrite, types, walk


def _member_pointers(base: ir.Value, type_: ir.Type) -> list[ir.Value]:
    count = len(types.members(type_))
    return [llvm.element_pointer(base, type_, [0, position]) for position in range(count)]


def _member_attributes(op: ir.Operation) -> dict[str, ir.Attribute]:
    """A member of a packed struct may lie anywhere."""
    return {**walk.attributes(op), "alignment": build.i64(1)}


@registry.replacement("llvm.load")
def _load_members(op: ir.Operation) -> list[ir.Value] | None:
    """Most aggregates then fold away. For the rest, a shadow is an aggregate too."""
    type_ = op.result.type
    if not types.is_aggregate(type_):
        return None
    pairs = zip(_member_pointers(op.operands[0], type_), types.members(type_), strict=True)
    members = [llvm.load(source, kind, _member_attributes(op)) for source, kind in pairs]
    return [llvm.aggregate(members, type_)]


@registry.replacement("llvm.store")
def _store_members(op: ir.Operation) -> list[ir.Value] | None:
    stored, base = op.operands
    if not types.is_aggregate(stored.type):
        return None
    for position, target in enumerate(_member_pointers(base, stored.type)):
        llvm.store(llvm.member(stored, position), target, _member_attributes(op))
    return []


@registry.expansion("llvm.alloca")
def _hoist(_: Symbols, op: ir.Operation) -> bool:
    """Give the variables of an inlined function one place in the frame, for all iterations."""
    if FRAME_MARK not in op.attributes:
        return False
    rewrite.discard(op, FRAME_MARK)
    outer = list(walk.ancestors(op))
    *around, function = outer[: [x.name for x in outer].index("func.func") + 1]
    if around:
        with build.at_start(walk.body(function)):
            op.operands[0] = op.operands[0].owner.clone().operation.result
            rewrite.move_here(op)
    for loop in around:
        rewrite.discard(loop, PARALLEL_MARK)
    return True


def _is_in_frame(op: ir.Operation) -> bool:
    return op.name == "llvm.alloca" and op.block.owner.operation.name == "func.func"


def _byte_count(op: ir.Operation) -> ir.Value:
    counts = list(map(llvm.as_i64, op.operands))
    if op.name == "llvm.alloca":
        return llvm.size_of(ir.TypeAttr(op.attributes["elem_type"]).value, counts[0])
    return counts[0] if len(counts) == 1 else build.arith("muli", *counts)


def _on_heap(op: ir.Operation) -> ir.Value:
    return llvm.call_c("calloc", [_byte_count(op), build.constant(1, types.integer(64))]).result


def _beside(op: ir.Operation) -> ir.Value:
    """Allocate as `op` does, and clear."""
    shadow = op.clone().operation.result
    llvm.clear(shadow, _byte_count(op))
    return shadow


@registry.shadow_allocation("llvm.alloca", "llvm.call")
def _shadow_allocation(op: ir.Operation) -> ir.Value:
    """A loop of the reverse sweep restores no stack pointer, so its shadows go on the heap."""
    return _on_heap(op) if _allocates(op) and not _is_in_frame(op) else _beside(op)


def _allocates(op: ir.Operation, driver: Differentiator | None = None) -> bool:
    """Tell an allocation from a `free`, and refuse any other call."""
    if (role := behaviour.role(op)) in behaviour.ALLOCATIONS or role == behaviour.FREE:
        return role != behaviour.FREE
    problem = "it is indirect or variadic"
    if "callee" in op.attributes and "var_callee_type" not in op.attributes:
        problem = f"{op.attributes['callee']} has no body, no rule and no {INACTIVE_MARK} mark"
    refuse = error_at if driver is None else driver.refusal
    raise refuse(op, f"cannot differentiate this call: {problem}")


@Forward.rules("llvm.alloca", "llvm.call")
def _allocation_forward(f: Forward, op: ir.Operation) -> None:
    if not _allocates(op, f):
        if not f.mode.handles_only:
            f.repeat(op, [0])
    elif f.mode.handles_only:
        # This shadow must last until the reverse sweep, which frees it.
        f.set_shadow(op.result, shadow := _on_heap(op))
        shadow.owner.attributes[behaviour.SHADOW_MARK] = ir.UnitAttr.get()
    else:
        f.set_shadow(op.result, _beside(op))


@Reverse.rules("llvm.alloca", "llvm.call")
def _allocation_reverse(r: Reverse, op: ir.Operation) -> None:
    shadow = r.made_shadow(op.result) if _allocates(op, r) else None
    if shadow is not None and not _is_in_frame(op):
        llvm.call_c("free", [shadow])


def _alignment(op: ir.Operation, type_: ir.Type) -> dict[str, ir.Attribute]:
    """A shadow may be aligned for single numbers only, however well its primal is."""
    natural = types.byte_size(types.element_or_self(type_)) or 8
    given = ir.IntegerAttr(walk.attributes(op).get("alignment", build.i64(natural))).value
    return {"alignment": build.i64(min(given, natural & -natural))}


def _refuse_clash(driver: Differentiator, op: ir.Operation) -> None:
    if pointees.CLASH in op.attributes:
        problem = f"its memory is used as {walk.text(op, pointees.CLASH)}"
        raise driver.refusal(op, f"cannot differentiate '{op.name}': {problem}")


@Forward.rules("llvm.load")
def _load_forward(f: Forward, op: ir.Operation) -> None:
    _refuse_clash(f, op)
    type_ = op.result.type
    f.set_shadow(op.result, llvm.load(f.dense(op.operands[0]), type_, _alignment(op, type_)))


@Forward.rules("llvm.store")
def _store_forward(f: Forward, op: ir.Operation) -> None:
    _refuse_clash(f, op)
    stored, target = op.operands
    llvm.store(f.dense(stored), f.dense(target), _alignment(op, stored.type))


def _refuse_integers(r: Reverse, op: ir.Operation, moved: ir.Value) -> None:
    if r.is_active(moved) and not isinstance(types.element_or_self(moved.type), ir.FloatType):
        problem = f"cannot differentiate '{op.name}' of {moved.type}"
        raise r.refusal(op, f"{problem}, which may be the bits of a float")


def _accumulate(
    r: Reverse, op: ir.Operation, primal: ir.Value, shadow: ir.Value, term: ir.Value
) -> None:
    aligned = _alignment(op, term.type)
    if r.is_atomic(primal):
        fadd, monotonic = build.i64(11), build.i64(2)
        attributes = {"bin_op": fadd, "ordering": monotonic}
        build.op("llvm.atomicrmw", [shadow, term], [term.type], attributes)
    else:
        llvm.store(r.algebra.plus(llvm.load(shadow, term.type, aligned), term), shadow, aligned)


def _take(op: ir.Operation, shadow: ir.Value, type_: ir.Type) -> ir.Value:
    """Read a shadow, then clear it: what was there before a write did not reach the output."""
    seed = llvm.load(shadow, type_, _alignment(op, type_))
    llvm.store(zero_like(seed), shadow, _alignment(op, type_))
    return seed


@Reverse.rules("llvm.load")
def _load_reverse(r: Reverse, op: ir.Operation) -> None:
    _refuse_clash(r, op)
    _refuse_integers(r, op, op.result)
    source = op.operands[0]
    _accumulate(r, op, source, r.shadow(source), r.take_dense(op.result))


@Reverse.rules("llvm.store")
def _store_reverse(r: Reverse, op: ir.Operation) -> None:
    _refuse_clash(r, op)
    stored, target = op.operands
    if not types.is_handle(stored.type):
        _refuse_integers(r, op, stored)
        r.add(stored, _take(op, r.shadow(target), stored.type))


def _length(op: ir.Operation) -> ir.Value:
    if "len" in op.attributes:
        return build.constant(ir.IntegerAttr(op.attributes["len"]).value, types.integer(64))
    return llvm.as_i64(op.operands[2])


def _refuse_active_byte(driver: Differentiator, op: ir.Operation) -> None:
    if op.name in behaviour.BYTE_FILLS and driver.is_active(op.operands[1]):
        raise error_at(op, f"cannot differentiate '{op.name}' of a byte of an active value")


@Forward.rules(*behaviour.BYTE_COPIES, *behaviour.BYTE_FILLS)
def _bytes_forward(f: Forward, op: ir.Operation) -> None:
    _refuse_active_byte(f, op)
    if f.mode.handles_only:
        return
    if f.shadow(op.operands[1]) is None:
        llvm.clear(f.dense(op.operands[0]), _length(op))
    else:
        rewrite.discard(f.repeat(op, [0, 1]), "arg_attrs")


@Reverse.rules(*behaviour.BYTE_COPIES, *behaviour.BYTE_FILLS)
def _bytes_reverse(r: Reverse, op: ir.Operation) -> None:
    _refuse_active_byte(r, op)
    target, source = list(op.operands)[:2]
    if not r.is_active(source):
        llvm.clear(r.shadow(target), _length(op))
        return
    element, length = _copied_type(r, op), _length(op)
    to, from_, size = r.shadow(target), r.shadow(source), types.byte_size(element) or 1
    is_whole = build.cmpi("eq", build.arith("remui", length, size), zero_like(length))
    build.require(is_whole, f"a copy of active memory ends in the middle of an {element}")
    count = build.cast_integer(build.arith("divui", length, size), types.index())
    # Where the two overlap, undo the copy in the opposite order to that in which it is safe.
    descends = build.cmpi("ult", llvm.address(to), llvm.address(from_))

    def body(iteration: ir.Value) -> None:
        mirrored = build.arith("subi", build.arith("subi", count, 1), iteration)
        at = [build.cast_integer(build.select(descends, mirrored, iteration), length.type)]
        seed = _take(op, llvm.element_pointer(to, element, at), element)
        _accumulate(r, op, source, llvm.element_pointer(from_, element, at), seed)

    build.each(0, count, 1, body)


def _copied_type(r: Reverse, copy: ir.Operation) -> ir.Type:
    mark = copy.attributes[pointees.COPIED]
    if isinstance(mark, ir.StringAttr):
        raise r.refusal(copy, f"cannot tell what '{copy.name}' copies: {mark.value}")
    return ir.TypeAttr(mark).value
