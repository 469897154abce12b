"""Deciding which buffers live on the stack and which on the heap.

A small static buffer whose life ends with its block gets one slot in the function's frame, whether
it was an `alloca` or an `alloc` with a `dealloc`. Any other `alloca` moves to the heap. So loops
never grow the stack, and no size overflows it.

    scf.for {                                    %small = memref.alloca()
      %small = memref.alloc()                    scf.for {
      %large = memref.alloca()            =>       %large = memref.alloc()
      …; memref.dealloc %small }                   …; memref.dealloc %large }
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.alloca_lifetimes import BRANCHES, home_of
from enzyme_mlir.analysis.calls import Symbols, recursive_among
from enzyme_mlir.autodiff.tidy.allocas import move_to_heap, repeated_home, restore_stack_after
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.addresses import element_bytes

_SLOT_BYTES = 16 << 10
"""Beside the use of a larger buffer, its allocation costs nothing."""
_RECURSIVE_FRAME_BYTES = 512
_MAX_BYTES = 2.0**56
_PLAIN_ACCESSES = frozenset(
    {
        "linalg.generic",
        *(f"memref.{name}" for name in "copy dealloc dim load store".split()),
        *(f"vector.{name}" for name in "gather load scatter store".split()),
    }
)


def place_buffers(module: ir.Operation, target: Target) -> None:
    functions = [f for f in walk.named(module, "func.func", "llvm.func") if walk.has_body(f)]
    callees = Symbols(module).callees
    recursive = set(recursive_among({function: callees(function) for function in functions}))
    for function in functions:
        room = _RECURSIVE_FRAME_BYTES if function in recursive else target.frame_bytes
        for op in sorted(_allocations(function, target), key=_static_bytes):
            size = _static_bytes(op)
            if size <= min(room, _SLOT_BYTES) and _to_stack(op, function):
                room -= int(size)
            else:
                _to_heap(op)


def _allocations(function: ir.Operation, target: Target) -> list[ir.Operation]:
    """Return the allocations in `function`, having made each row-major and aligned."""
    found, line = [], target.cache_line_bytes
    for op in walk.named(function, "memref.alloc", "memref.alloca"):
        op = op if types.has_identity_layout(op.result.type) else _without_layout(op)
        given = op.attributes.get("alignment")
        wanted = line if _static_bytes(op) >= line else 16
        alignment = max(wanted, 0 if given is None else ir.IntegerAttr(given).value)
        op.attributes["alignment"] = build.i64(alignment)
        found.append(op)
    return found


def _without_layout(op: ir.Operation) -> ir.Operation:
    """Replace a strided allocation by a flat one that spans it, and a view."""
    type_, (sizes, symbols) = op.result.type, walk.segments(op)
    layout, extents = types.layout(type_), build.join_extents(types.shape(type_), sizes)
    offset, *strides = build.join_extents([layout.offset, *layout.strides], symbols)
    with build.before(op):
        span = build.arith("addi", offset, 1)
        for extent, stride in zip(extents, strides, strict=True):
            last = build.arith("maxsi", build.arith("subi", extent, 1), 0)
            span = build.arith("addi", span, build.arith("muli", last, stride))
        flat = buffers.allocate([span], types.element(type_), op.name, like=type_)
        view = buffers.Slice([offset], extents, strides)
        rewrite.replace(op, [view.apply("memref.reinterpret_cast", [flat], type_)])
    return flat.owner.operation


def _static_bytes(op: ir.Operation) -> float:
    type_ = op.result.type
    if types.is_dynamic(type_):
        return math.inf
    return math.prod(types.shape(type_)) * element_bytes(types.element(type_))


def _is_view(op: ir.Operation) -> bool:
    return op.name in behaviour.VIEWS or op.name == "memref.extract_strided_metadata"


def _users(buffer: ir.Value, through_selects: bool) -> Iterator[ir.Operation]:
    """Yield the users of `buffer` and of its views."""
    views = [buffer]
    while views:
        for user in walk.users(views.pop()):
            yield user
            if _is_view(user) and (through_selects or user.name != "arith.select"):
                views.append(user.results[0])


def release_of(op: ir.Operation) -> ir.Operation | None:
    """Return the `dealloc` of the buffer that `op` allocates, if it is in the same block."""
    users = _users(op.result, through_selects=False)
    return next((x for x in users if x.name == "memref.dealloc" and x.block == op.block), None)


def _to_stack(op: ir.Operation, function: ir.Operation) -> bool:
    if op.name == "memref.alloc":
        release = release_of(op)
        if release is None:
            return False
        release.erase()
    elif _may_outlive_iteration(op):
        _restore_stack(op)
        return True
    with build.at_start(walk.body(function)), op.location:
        slot = build.value("memref.alloca", [], op.result.type, walk.attributes(op))
    rewrite.replace(op, [slot])
    return True


def _may_outlive_iteration(op: ir.Operation) -> bool:
    """Whether a `while` loop may carry this `alloca` on: unlike `scf.for`, it is not a scope."""
    outer = walk.ancestors(op)
    scope = next(parent for parent in outer if parent.name not in BRANCHES)
    return scope.name == "scf.while" and home_of(op).owner.operation in outer


def _restore_stack(op: ir.Operation) -> None:
    """Free an `alloca` that stays where it is, if a loop around it would pile up its buffers."""
    if (home := repeated_home(op)) is not None:
        restore_stack_after(home)


def _to_heap(op: ir.Operation) -> None:
    if op.name == "memref.alloca":
        if len(op.block.region.blocks) > 1:
            return
        home = home_of(op)
        if _may_outlive_iteration(op) or (home != op.block and len(op.operands)):
            _restore_stack(op)
            return
        while op.block != home:
            op.move_before(op.block.owner.operation)
        op = move_to_heap(op)
    _release_early(op)
    check_allocation(op)


def _release_early(op: ir.Operation) -> None:
    """Free a buffer after its last use, so that the next allocation finds it still in the cache."""
    if len(op.block.region.blocks) > 1 or (release := release_of(op)) is None:
        return
    last = op
    for user in _users(op.result, through_selects=True):
        holds_handles = any(types.holds_handles(x.type) for x in user.operands)
        if not _is_view(user) and (user.name not in _PLAIN_ACCESSES or holds_handles):
            return
        if (user := walk.holder(user, op.block)) != release and last.is_before_in_block(user):
            last = user
    if last.is_before_in_block(release):
        release.move_after(last)


def check_allocation(op: ir.Operation) -> None:
    """Fail at run time, and not later in the dark, if `op` cannot have its memory."""
    type_, message = op.result.type, "cannot allocate this buffer"
    f64, i64 = ir.F64Type.get(), types.integer(64)
    static = math.prod(n for n in types.shape(type_) if n != types.DYNAMIC)
    with build.before(op):
        # In floating point, neither a huge product nor a negative extent wraps round.
        size = build.constant(static * element_bytes(types.element(type_)), f64)
        for extent in op.operands:
            factor = build.value("arith.uitofp", [build.cast_integer(extent, i64)], f64)
            size = build.value("arith.mulf", [size, factor])
        build.require(build.cmpf("olt", size, build.constant(_MAX_BYTES, f64)), message)
    with build.after(op):
        address = build.value("memref.extract_aligned_pointer_as_index", [op.result], types.index())
        build.require(build.cmpi("ne", address, build.index(0)), message)
