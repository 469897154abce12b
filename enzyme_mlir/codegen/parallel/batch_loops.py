"""Loops that fill tensors slice by slice, as parallel loops that write buffers.

These are `scf.forall` and the loop over the elements of an `enzyme.batch`.

    %r = scf.for %i iter_args(%t = %empty)          %m = memref.alloc
      %u = tensor.insert_slice %x into %t[%i]  =>   scf.for %i {independent}
      scf.yield %u                                    enzyme.write %x, %m[%i]
                                                    %r = enzyme.read %m {moved}

A long batch then takes several elements in an iteration, if that pays.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.aliasing import Aliasing, ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.joins import PARALLEL_MARK, Range
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.batch.batch_mode import LANE_LOOP
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.parallel import carries, work
from enzyme_mlir.codegen.parallel.batch_vectorization import is_element_access, vectorize_batch
from enzyme_mlir.codegen.parallel.tasks import INDEPENDENT
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.codegen.tensors.copies import MOVED
from enzyme_mlir.ir import buffers, build, rewrite, walk

_MIN_ELEMENTS = 65


def parallelize_batches(module: ir.Operation, target: Target) -> None:
    """Rewrite the loops of `module`, whose stacks are not lowered yet."""
    aliasing = ModuleAliasing(Symbols(module))
    found = [loop for op in walk.named(module, "scf.forall") for loop in _as_loops(op, aliasing)]
    for function in walk.ops(walk.body(module)):
        loops = [x for x in walk.named(function, "scf.for") if LANE_LOOP in x.attributes]
        if loops and function.name == "func.func":
            facts = aliasing.of(function)
            found += [loop for loop in loops if _is_batch(loop, facts) and _is_large(loop, facts)]
    moves = [carries.move_to_buffers(loop, _as_tensor) for loop in found]
    for loop in (moved.loop for moved in moves if moved is not None):
        loop.attributes[INDEPENDENT] = ir.UnitAttr.get()
        if LANE_LOOP in loop.attributes and not _is_short(loop):
            vectorize_batch(loop, module, target)


def _as_loops(op: ir.Operation, aliasing: ModuleAliasing) -> list[ir.Operation]:
    """Replace an `scf.forall` by a nest of loops, and return them from the outside in."""
    import enzyme_mlir.autodiff.expansions  # noqa: F401 (slow to import, and seldom needed)

    block, inits = walk.body(op), walk.segments(op)[-1]
    inserts, rank = walk.ops(walk.body(walk.terminator(block))), len(block.arguments) - len(inits)
    # An iteration may read only what no other writes, and that is still as it began.
    for shared, init in zip(list(block.arguments)[rank:], inits, strict=True):
        for use in list(shared.uses):
            if use.operand_number != 1 or use.owner.operation not in inserts:
                use.owner.operands[use.operand_number] = init
    with build.before(op):
        anchor = build.index(0).owner.operation
        registry.expansion[op.name](aliasing.symbols, op)
    outer = next(x for x in walk.following(anchor) if x.name == "scf.for") if rank else anchor
    loops = [x for x in reversed(walk.named(outer, "scf.for")) if PARALLEL_MARK in x.attributes]
    for loop in loops:
        rewrite.discard(loop, PARALLEL_MARK)
    return loops


def _as_tensor(buffer: ir.Value, _: ir.Type) -> ir.Value:
    """Give up a buffer for its contents. A large tensor takes it over."""
    tensor = buffers.read(buffer)
    if simd.fits(buffer.type):
        buffers.free(buffer)
    else:
        tensor.owner.attributes[MOVED] = buffer.owner.attributes[MOVED] = ir.UnitAttr.get()
    return tensor


def _is_batch(loop: ir.Operation, facts: Aliasing) -> bool:
    """Whether all that an iteration of `loop` does is to give its own element of each result."""
    effects, (iv, *carried) = facts.effects(loop), walk.body(loop).arguments
    users = [walk.users(carry) for carry in carried]
    return (
        not (effects.opaque or effects.writes or effects.frees)
        and bool(carried)
        and all(len(x) == 1 and x[0].name.startswith("tensor.insert") for x in users)
        and all(is_element_access(x, iv) and x.parent == loop for (x,) in users)
        and all([y.name for y in walk.users(x.result)] == ["scf.yield"] for (x,) in users)
    )


def _is_short(loop: ir.Operation) -> bool:
    return Range.of(loop).static_count() in range(_MIN_ELEMENTS)


def _is_large(loop: ir.Operation, facts: Aliasing) -> bool:
    if not _is_short(loop):
        return True
    with build.before(loop):
        each = work.work_of(loop, facts.module.symbols)
        return not work.is_small(work.product([Range.of(loop).count(), each]))
