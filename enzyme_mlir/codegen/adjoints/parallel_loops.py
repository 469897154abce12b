"""Turns the loops that stand for parallel ones back into `scf.parallel`, where that is safe.

The transforms see only sequential loops. A tangent touches memory as its primal does, so it may run
in parallel too. An adjoint adds into the shadows of what its primal read, and iterations may share
those elements, so it needs proof that they don't. A loop that cannot be proved safe stays
sequential.

    scf.for %i { %dx[%i] += %d } {enzyme.parallel = "adjoint"}   ==>   scf.parallel (%i) { ... }
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.dependences import Cause, Dependences, by_function
from enzyme_mlir.analysis.joins import PARALLEL_MARK, is_independent
from enzyme_mlir.analysis.loop_candidates import generated_loops
from enzyme_mlir.analysis.reductions import Step
from enzyme_mlir.ir import build, rewrite, types, walk


def restore_parallel_loops(module: ir.Operation) -> None:
    marked = [loop for loop in generated_loops(module) if PARALLEL_MARK in loop.attributes]
    safe = [x for facts, loops in by_function(marked) for x in loops if _is_safe(facts, x)]
    for loop in marked:
        del loop.attributes[PARALLEL_MARK]
    for loop in safe:
        _rebuild(loop)


def _is_safe(facts: Dependences, loop: ir.Operation) -> bool:
    effects = facts.aliasing.effects(loop)
    if loop.operands[0].type != types.index() or "unsignedCmp" in loop.attributes:
        return False
    if effects.opaque or len(_steps(loop)) != len(loop.results):
        return False
    if any(types.is_stack(x.type) for memory in effects.writes for x in memory.values):
        return False
    return is_independent(loop) or all(x.cause is Cause.LAYOUT for x in facts.carried(loop))


def _steps(loop: ir.Operation) -> list[Step]:
    """Return the step of each carry that an `scf.reduce` can stand for."""
    body = walk.body(loop)
    found = map(Step.between, list(body.arguments)[1:], walk.terminator(body).operands)
    return [x for x in found if x and not (x.subtracts or types.is_tensor(x.total.type))]


def _rebuild(loop: ir.Operation) -> None:
    body, count = walk.body(loop), len(loop.results)
    steps = _steps(loop)
    attributes = {name: x for name, x in loop.attributes.items() if name.startswith("enzyme.")}
    attributes.update(build.segment_sizes(1, 1, 1, count))
    with build.before(loop):
        made = build.op("scf.parallel", list(loop.operands), loop.results.types, attributes, 1)
    build.move_regions(loop, made)
    end = walk.terminator(body)
    with build.before(end):
        reduce = build.op("scf.reduce", [x.term for x in steps], regions=count)
    end.erase()
    for region, combiner in enumerate(x.op for x in steps):
        block = build.block(reduce, [combiner.result.type] * 2, region)
        block.append(combiner)
        for position, argument in enumerate(block.arguments):
            combiner.operands[position] = argument
        with ir.InsertionPoint(block), combiner.location:
            build.op("scf.reduce.return", [combiner.result])
        body.erase_argument(1)
    rewrite.replace(loop, list(made.results))
