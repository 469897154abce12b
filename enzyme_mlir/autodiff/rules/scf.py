"""The control flow that is left once it is structured: `scf.for`, `while`, `if` and assertions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.joins import (
    BLOCKS_MARK,
    PARALLEL_MARK,
    STRUCTURED,
    Join,
    Range,
    adjoint_mark,
    is_independent,
    joins,
    unproved_mark,
)
from enzyme_mlir.autodiff import guards
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.loop_preparation import TRIP_COUNT
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.autodiff.rules.summing_loops import reverse_sum
from enzyme_mlir.dialect.checkpoints import UNROLL
from enzyme_mlir.ir import buffers, build, linalg, rewrite, walk


@Forward.rules(*STRUCTURED)
def _forward(f: Forward, op: ir.Operation) -> None:
    """Give each active join a twin for its shadow."""
    active = [join for join in joins(op) if any(map(f.has_shadow, join.targets))]
    results = []
    for join in active:
        for target in join.targets:
            if walk.definer(target) is None:
                twin = walk.block_of(target).add_argument(target.type, target.location)
                f.set_shadow(target, twin)
            else:
                results.append(ir.OpResult(target).result_number)
    for block in walk.blocks(op):
        f.visit(walk.ops(block))
    more: dict[ir.Operation, list[ir.Value]] = {op: []}
    for join in active:
        for use in join.sources:
            with build.before(use.op):
                more.setdefault(use.op, []).append(f.dense(use.value))
    inits = more.pop(op)
    for end, shadows in more.items():
        rewrite.rebuild(end, [*end.operands, *shadows])
    f.extend(op, inits, results)


def _active(r: Reverse, op: ir.Operation) -> tuple[list[Join], list[ir.Value]]:
    """Return the joins that have adjoints, and the values from outside `op` that it adds to."""
    active = [join for join in joins(op) if any(map(r.has_adjoint, join.targets))]
    if op.name == "scf.if" and op not in r.captures:
        r.captures |= {x: used for x, used in walk.captures(op).items() if x.name == "scf.if"}
    captured = r.captures.pop(op) if op.name == "scf.if" else walk.captured(op)
    return active, list(filter(r.has_adjoint, captured))


def _take(r: Reverse, values: Sequence[ir.Value]) -> list[ir.Value]:
    return [r.take_dense(value) for value in values]


def _sources(group: Sequence[Join], which: int) -> list[ir.Value]:
    return [join.sources[which].value for join in group]


def _targets(group: Sequence[Join], which: int) -> list[ir.Value]:
    return [join.targets[which] for join in group]


@Reverse.rules("scf.for")
def _for_reverse(r: Reverse, op: ir.Operation) -> None:
    loop = reverse_sum(r, op)
    loop = _backwards(r, op) if loop is None else loop
    if PARALLEL_MARK in op.attributes:
        loop.attributes[PARALLEL_MARK] = adjoint_mark() if is_independent(op) else unproved_mark()
    for mark in (BLOCKS_MARK, UNROLL):
        if mark in op.attributes:
            loop.attributes[mark] = op.attributes[mark]


def _backwards(r: Reverse, op: ir.Operation) -> ir.Operation:
    carried, outer = _active(r, op)
    iterations, block = Range.of(op), walk.body(op)
    count = iterations.count()
    last = build.arith("subi", count, 1)

    def body(undone: ir.Value, adjoints: list[ir.Value]) -> list[ir.Value]:
        iteration = build.arith("subi", last, undone)
        iv = iterations.iv(iteration)
        r.add_all(outer + _sources(carried, 1), adjoints)
        r.sweep(block, {block.arguments[0]: iv}, iteration)
        return _take(r, outer + _targets(carried, 0))

    loop = build.for_loop(0, count, _take(r, outer + _targets(carried, 1)), body)
    r.add_all(outer + _sources(carried, 0), list(loop.results))
    return loop


@Reverse.rules("scf.while")
def _while_reverse(r: Reverse, op: ir.Operation) -> None:
    """The first region ran once more than the second, and so do their adjoints."""
    active, outer = _active(r, op)
    entering = [join for join in active if len(join.sources) == 2]
    leaving = [join for join in active if len(join.sources) == 1]
    first, second = walk.blocks(op)

    def test(state: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        r.add_all(outer + _sources(leaving, 0), state[1:])
        r.sweep(first)
        more = build.cmpi("ugt", state[0], 0)
        return more, [state[0], *_take(r, outer + _targets(entering, 0))]

    def body(state: list[ir.Value]) -> list[ir.Value]:
        r.add_all(outer + _sources(entering, 1), state[1:])
        r.sweep(second)
        return [build.arith("subi", state[0], 1), *_take(r, outer + _targets(leaving, 0))]

    count = op.results[ir.IntegerAttr(op.attributes[TRIP_COUNT]).value]
    del op.attributes[TRIP_COUNT]
    loop = build.while_loop([count, *_take(r, outer + _targets(leaving, 1))], test, body)
    r.add_all(outer + _sources(entering, 0), list(loop.results)[1:])


@Reverse.rules("scf.if")
def _if_reverse(r: Reverse, op: ir.Operation) -> None:
    active, outer = _active(r, op)
    blocks = walk.blocks(op)
    seeds = [(r.kept_when(x) == (), r.take(x)) for x in _targets(active, 0)]
    before = [r.take(value) for value in outer]
    kept: dict[ir.Value, list[guards.Conditions | None]] = {value: [] for value in outer}

    def branch(which: int) -> list[ir.Value]:
        r.add_all(outer, before)
        if which < len(blocks):
            for source, (is_kept, seed) in zip(_sources(active, which), seeds, strict=True):
                r.add(source, seed, () if is_kept else None)
            r.sweep(blocks[which])
        for value in filter(r.is_pending, outer):
            is_kept = r.kept_when(value) == ()
            kept[value].append(((op.operands[0], which == 0),) if is_kept else None)
        return _take(r, outer)

    made = build.if_else(op.operands[0], lambda: branch(0), lambda: branch(1))
    for value, adjoint in zip(outer, made.results, strict=True):
        r.add(value, adjoint, reduce(guards.either, kept[value]) if kept[value] else None)


@Batch.rules(*STRUCTURED)
def _batch(b: Batch, op: ir.Operation) -> None:
    if b.diverges(op):
        if op.name == "scf.if" and len(op.results) and behaviour.is_speculatable(op):
            _run_both_branches(b, op)
        else:
            b.lane_by_lane(op)
        return
    widened = [join for join in joins(op) if b.has_lanes(join.targets[0])]
    for join in widened:
        b.retype(join.targets)
    for block in walk.blocks(op):
        b.visit(walk.ops(block)[:-1])
    for join in widened:
        for use in join.sources:
            b.widen_operands(use.op, [use.position])


def _run_both_branches(b: Batch, op: ir.Operation) -> None:
    """Neither branch has an effect or can fault, so compute both and select."""
    ends = [walk.terminator(block) for block in walk.blocks(op)]
    moved = [inner for block in walk.blocks(op) for inner in walk.ops(block)[:-1]]
    for inner in moved:
        inner.move_before(op)
    pairs = zip(ends[0].operands, ends[1].operands, op.results.types, strict=True)
    selects = [build.op("arith.select", [op.operands[0], x, y], [kind]) for x, y, kind in pairs]
    b.replace(op, [select.result for select in selects], pending=True)
    b.visit(moved + selects)


@Batch.rules("cf.assert")
def _batch_assert(_: Batch, op: ir.Operation) -> None:
    """One test for all lanes keeps the code around it in one block."""
    holds = build.splat(build.truth(True), [])
    maps = [linalg.projection(1, [0]), linalg.projection(1, [])]
    every = linalg.generic(op.operands, [holds], maps, [True], lambda x: [build.arith("andi", *x)])
    op.operands[0] = buffers.load(every.result, [])
