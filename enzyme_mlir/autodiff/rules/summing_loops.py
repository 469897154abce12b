"""The adjoint of a loop that only sums: each iteration is run again and reversed at once.

    for %i: %sum += term(%i)     ==>     for %i: %sum += term(%i); reverse term(%i) with %dsum

Every iteration gets the same seed, so their adjoints may run in any order, and only one tape exists
at a time. The new loop also makes the sums, so the first one goes unless a seed needs them.
"""

from __future__ import annotations

from functools import partial

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.analysis.joins import PARALLEL_MARK, Range, joins
from enzyme_mlir.analysis.reductions import terms_of_sum
from enzyme_mlir.autodiff.iterations import clone_iteration, isolate
from enzyme_mlir.autodiff.prepare.inline import inline_call
from enzyme_mlir.autodiff.reverse.loop_preparation import TRIP_COUNT
from enzyme_mlir.autodiff.reverse.reverse_mode import Ports, Reverse
from enzyme_mlir.ir import build, rewrite, types, walk

_ITERATION = "enzyme.iteration"
"""Marks the function of one iteration, whose sums are taped so that none runs a third time."""
_MIN_ITERATIONS = 32


def reverse_sum(r: Reverse, loop: ir.Operation) -> ir.Operation | None:
    """Build the adjoint of `loop` and return it, if `loop` is a sum that would need a tape."""
    sums = [k for k, join in enumerate(joins(loop)) if any(map(r.is_active, join.targets))]
    if not _is_long_sum(r, loop, sums):
        return None
    scratch = r.scratch.of(loop)
    own = [op.result for op in scratch]
    captured = [value for value in walk.captured(loop) if value not in own]
    if not _can_repeat(r, loop, own, captured):
        return None
    return _adjoint(r, loop, sums, scratch)


def _is_long_sum(r: Reverse, loop: ir.Operation, sums: list[int]) -> bool:
    count = Range.of(loop).static_count()
    return (
        bool(sums)
        and not (r.is_split or r.mode.atomic or _ITERATION in r.function.attributes)
        and (count is None or count >= _MIN_ITERATIONS)
        and all(isinstance(loop.results[k].type, ir.FloatType) for k in sums)
        and all(terms_of_sum(loop, k, ordered=True) is not None for k in sums)
        and len(walk.named(loop, "scf.for", "scf.while")) > 1
        and not walk.named(loop, *behaviour.CALLS)
    )


def _can_repeat(
    r: Reverse, loop: ir.Operation, own: list[ir.Value], captured: list[ir.Value]
) -> bool:
    """Whether the reverse sweep can run the iterations again, and find what they found."""
    effects, memory = r.aliasing.effects(loop), r.aliasing.memory
    made = [result for op in walk.nested(loop) for result in op.results]
    return (
        not (effects.opaque or effects.frees)
        and effects.writes == set(map(memory, own))
        and all(
            types.is_memref(x.type) and not memory(x).travels
            for x in behaviour.handles(captured + made)
        )
        and not any(r.lifetimes.obstacle(x, loop) for x in behaviour.handles(captured))
        # Each iteration would give a tensor a whole adjoint, however little of it is read.
        and not any(r.is_active(x) and types.is_tensor(x.type) for x in captured)
    )


def _adjoint(
    r: Reverse, loop: ir.Operation, sums: list[int], scratch: list[ir.Operation]
) -> ir.Operation:
    block, count = walk.body(loop), len(loop.results)
    iteration = r.workspace.function(r.function, "iteration", block.arguments.types, [])
    iteration.attributes[_ITERATION] = ir.UnitAttr.get()
    with ir.InsertionPoint(entry := walk.body(iteration)):
        build.op("func.return", clone_iteration(loop, list(entry.arguments), scratch))
    captured = isolate(iteration, frozenset({"arith.constant"}))
    for inner in walk.named(loop, "scf.while"):
        rewrite.discard(inner, TRIP_COUNT)
    for handle in behaviour.handles(captured):
        r.lifetimes.keep(handle)

    outside = dict(enumerate(captured, 1 + count))
    active = [1 + k for k in sums] + [i for i, value in outside.items() if r.is_active(value)]
    marks = Marks(tuple(active), tuple(sums))
    ports = Ports.of(iteration, marks)
    gradient = r.mode.combined(iteration, marks, r.discards.highest(loop.results))
    shadows = [r.shadow(outside[i]) for i in ports.shadows]
    seeds = [r.take_dense(loop.results[k]) for k in sums]
    scalars = [outside[i] for i in ports.gradients[len(sums) :]]
    kinds = [*loop.results.types, *(value.type for value in seeds + scalars)]

    def body(iv: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
        operands = [iv, *carries[:count], *captured, *shadows, *seeds]
        results = list(build.call(gradient, operands, kinds).results)
        added = map(r.algebra.plus, carries[count:], results[count + len(sums) :])
        return [*results[:count], *added]

    lower, upper, step, *inits = loop.operands
    adjoint = build.for_loop(lower, upper, inits + list(map(r.take_dense, scalars)), body, step)
    if "unsignedCmp" in loop.attributes:
        adjoint.attributes["unsignedCmp"] = ir.UnitAttr.get()
    r.add_all(scalars, list(adjoint.results)[count:])
    r.add_all([inits[k] for k in sums], seeds)
    r.mode.last_steps.append(partial(_finish, loop, adjoint, gradient))
    return adjoint


def _finish(loop: ir.Operation, adjoint: ir.Operation, gradient: ir.Operation) -> None:
    inline_call(walk.named(adjoint, "func.call")[0], gradient)
    if loop.block == adjoint.block and PARALLEL_MARK not in loop.attributes:
        _take_over(loop, adjoint)


def _take_over(loop: ir.Operation, adjoint: ir.Operation) -> None:
    """Replace `loop` by `adjoint`, if all that uses its results between the two can wait."""
    ops = walk.ops(loop.block)
    results, waiting = set(loop.results), []
    for op in ops[ops.index(loop) + 1 : ops.index(adjoint) + 1]:
        if not results.isdisjoint(walk.inputs(op)):
            if op == adjoint or not behaviour.is_speculatable(op):
                return
            results.update(op.results)
            waiting.append(op)
    for op in reversed(waiting):
        op.move_after(adjoint)
    rewrite.replace(loop, list(adjoint.results)[: len(loop.results)])
