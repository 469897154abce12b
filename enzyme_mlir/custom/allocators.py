"""A user's allocator and deallocator. Shadows come from the one and go back to the other."""

from __future__ import annotations

from functools import partial

from mlir import ir

import enzyme_mlir.autodiff.rules  # noqa: F401 (a user's rules come after ours)
from enzyme_mlir.analysis import behaviour
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.custom.handlers import check_function_name
from enzyme_mlir.dialect.custom_rules import HANDLED
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.ir import buffers, build, llvm, types
from enzyme_mlir.pickling import remember


def allocator(allocate: str, free: str) -> None:
    """Name a function that returns new memory, and the function that frees it.

    `allocate` takes the dynamic extents of the memref that it returns, or the number of bytes
    behind the `!llvm.ptr` that it returns. `free` takes that memref or pointer alone.
    """
    check_function_name("allocate", allocate)
    check_function_name("free", free)
    if allocate == free:
        raise Error(f"'{allocate}' cannot be both an allocator and its deallocator")
    behaviour.DEALLOCATORS[allocate] = free
    for names in HANDLED.values():
        names.update([allocate, free])
    registry.shadow_allocation[f"@{allocate}"] = _shadow
    Forward.rules.update({f"@{allocate}": _allocate_forward, f"@{free}": _free_forward})
    Reverse.rules.update({f"@{allocate}": _allocate_reverse, f"@{free}": _free_reverse})
    Batch.rules.update({f"@{allocate}": _batch_allocate, f"@{free}": _batch_free})
    remember(partial(allocator, allocate, free))


def _check(op: ir.Operation) -> None:
    """Refuse an allocator whose operands don't say how much it allocates."""
    kinds, sizes = list(op.results.types), [operand.type for operand in op.operands]
    if len(kinds) == 1 and all(isinstance(x, (ir.IndexType, ir.IntegerType)) for x in sizes):
        if types.is_pointer(kinds[0]) and len(sizes) == 1:
            return
        plain = types.is_memref(kinds[0]) and not types.holds_handles(kinds[0])
        if plain and len(sizes) == types.shape(kinds[0]).count(types.DYNAMIC):
            return
    rule = "takes the dynamic extents of a memref of numbers, or the bytes behind a pointer"
    raise error_at(
        op, f"{op.attributes['callee']} is not an allocator: one {rule}, and returns that"
    )


def _shadow(op: ir.Operation) -> ir.Value:
    _check(op)
    shadow = op.clone().operation.result
    if types.is_pointer(shadow.type):
        llvm.clear(shadow, llvm.as_i64(op.operands[0]))
    else:
        buffers.clear(shadow)
    return shadow


def _allocate_forward(f: Forward, op: ir.Operation) -> None:
    if f.has_shadow(op.result):
        f.set_shadow(op.result, shadow := _shadow(op))
        if f.mode.handles_only:
            shadow.owner.attributes[behaviour.SHADOW_MARK] = ir.UnitAttr.get()


def _free_forward(f: Forward, op: ir.Operation) -> None:
    """In reverse mode, a shadow is freed where the reverse sweep passes its allocation."""
    if not f.mode.handles_only:
        f.repeat(op, [0])


def _allocate_reverse(r: Reverse, op: ir.Operation) -> None:
    if (shadow := r.made_shadow(op.result)) is not None:
        r.free(op, shadow)


def _free_reverse(r: Reverse, op: ir.Operation) -> None:
    """Nothing flows back through a release."""


def _batch_allocate(b: Batch, op: ir.Operation) -> None:
    """A buffer with lanes has a rank that the allocator lacks, so `memref.alloc` makes it."""
    _check(op)
    sizes = [build.cast_integer(size, types.index()) for size in op.operands]
    extents = build.join_extents(types.shape(op.result.type), sizes)
    made = buffers.allocate_lanes([b.size], extents, types.element(op.result.type))
    b.replace(op, [buffers.cast(made, b.batched_type(op.result.type))])


def _batch_free(b: Batch, op: ir.Operation) -> None:
    buffers.free(op.operands[0])
    b.replace(op, [])
