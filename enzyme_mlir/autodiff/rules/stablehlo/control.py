"""StableHLO's control flow as that of `scf`, and loops in a form that XLA can run backwards.

XLA allocates nothing at run time. So a loop whose length is not static is first run to count its
iterations, and then reversed from a fixed number of checkpoints on the binomial schedule. Only
that first run prints and checks.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from math import prod

from mlir import ir

from enzyme_mlir.analysis.counters import Counter, counter_of
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.expansions.scf_expansions import choose
from enzyme_mlir.autodiff.reverse import costs
from enzyme_mlir.autodiff.rules.stablehlo import replays
from enzyme_mlir.autodiff.stablehlo.hoisting import hoist_from
from enzyme_mlir.dialect.checkpoints import (
    BINOMIAL,
    MEMORY_BUDGET,
    PERIOD,
    SPELLINGS,
    STRETCH,
    UNROLL,
    Schedule,
    attributes_of,
)
from enzyme_mlir.dialect.marks import ADDITIVE, RECOMPUTE
from enzyme_mlir.ir import build, hlo, rewrite, types, walk

CHECKPOINTS = 64
"""How many states are kept of a loop whose length is not static, unless it says otherwise."""
_STRETCH_BYTES = 1 << 19
"""A step of the schedule costs microseconds, so it tapes as many small iterations as fit here."""


def _scalar(tensor: ir.Value) -> ir.Value:
    return build.value("tensor.extract", [tensor], hlo.element_type(tensor))


def _index(tensor: ir.Value) -> ir.Value:
    if (number := hlo.number_in(tensor)) is not None:
        return build.index(int(number))
    return build.cast_integer(_scalar(tensor), types.index())


def _tensor(index: ir.Value, type_: ir.Type) -> ir.Value:
    number = build.cast_integer(index, types.element(type_))
    return build.value("tensor.from_elements", [number], type_)


def _mark(op: ir.Operation, marks: build.Attributes) -> None:
    for name, attribute in marks.items():
        op.attributes[name] = attribute


@registry.replacement("stablehlo.if", "stablehlo.case")
def _branches(op: ir.Operation) -> list[ir.Value]:
    """A case whose index is out of range takes the last branch."""
    selector = op.operands[0]
    tests = (
        selector if op.name == "stablehlo.if" else hlo.compare("EQ", selector, n) for n in count()
    )
    return choose(map(_scalar, tests), walk.blocks(op))


@registry.replacement("stablehlo.while")
def _loop(op: ir.Operation) -> list[ir.Value]:
    (test, body), inits, counter = walk.blocks(op), list(op.operands), counter_of(op)
    if counter is not None:
        is_signless = ir.IntegerType(hlo.element_type(counter.first)).is_signless
        if is_signless and counter.direction == "LT" and counter.step > 0:
            bounds = _index(counter.first), _index(counter.limit), counter.step
            return _counted(op, counter, *bounds, lambda x: _tensor(x, counter.first.type))
        if (span := counter.values()) is not None:

            def value(index: ir.Value) -> ir.Value:
                count = _tensor(index, types.tensor([], types.integer(64)))
                count = hlo.convert(count, hlo.element_type(counter.first))
                moved = hlo.apply("multiply", count, abs(span.step))
                return hlo.apply("add" if span.step > 0 else "subtract", counter.first, moved)

            return _counted(op, counter, 0, len(span), 1, value)

    def check(carries: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        return _scalar(rewrite.move_block(test, carries)[0]), carries

    loop = build.while_loop(inits, check, lambda carries: rewrite.move_block(body, carries))
    return list(loop.results)


def _counted(
    op: ir.Operation,
    counter: Counter,
    lower: build.Extent,
    upper: build.Extent,
    step: int,
    value: Callable[[ir.Value], ir.Value],
) -> list[ir.Value]:
    """Build an `scf.for`, from whose induction variable `value` builds the counter."""
    body, position = walk.body(op, 1), counter.position

    def iteration(index: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
        carries.insert(position, value(index))
        return [x for i, x in enumerate(rewrite.move_block(body, carries)) if i != position]

    inits = [x for i, x in enumerate(op.operands) if i != position]
    loop = build.for_loop(lower, upper, inits, iteration, step)
    if UNROLL in op.attributes:
        loop.attributes[UNROLL] = op.attributes[UNROLL]
    iterations, results = Range.of(loop), list(loop.results)
    results.insert(position, value(iterations.iv(build.index(iterations.count()))))
    return results


def _is_for_xla(loop: ir.Operation) -> bool:
    """All the StableHLO of a function may be in the calls that are to be computed again."""
    function = walk.function_of(loop) or loop
    calls = walk.named(function, "func.call")
    return hlo.holds_hlo(function) or any(RECOMPUTE in x.attributes for x in calls)


@registry.before_reverse("scf.for")
def _prepare(loop: ir.Operation) -> None:
    hoist_from(loop)
    if Range.of(loop).static_count() is None and _is_for_xla(loop) and replays.prepare(loop):
        if replays.acts(loop):
            rewrite.discard(rewrite.clone(loop, {}), *SPELLINGS)
            replays.silence(loop)
        _fix_the_memory(loop)


def _most_taped(loop: ir.Operation) -> int:
    """Bound the bytes that one iteration may tape. A call may keep what we cannot see."""
    total = 0
    for op in walk.nested(loop):
        is_foreign = op.name == "stablehlo.custom_call" and ADDITIVE not in op.attributes
        if op.name == "func.call" or (is_foreign and len(op.results)):
            return _STRETCH_BYTES
        inner = (x for x in [op, *walk.around(op, loop)] if x.name == "scf.for" and op != loop)
        counts = (Range.of(x).static_count() or 1 for x in inner)
        total += prod(counts) * sum(costs.size_in_bytes(x.type) for x in walk.defined(op))
    return total


def _fix_the_memory(loop: ir.Operation) -> None:
    if PERIOD not in attributes_of(loop):
        fitting = _STRETCH_BYTES // max(_most_taped(loop), 1)
        _mark(loop, {STRETCH: build.i64(max(min(fitting, CHECKPOINTS), 1))})
    period = attributes_of(loop).get(PERIOD, build.i64(CHECKPOINTS))
    if isinstance(period, ir.IntegerAttr) and period.value == 1:
        period = build.i64(2)
    rewrite.discard(loop, *SPELLINGS)
    _mark(loop, {BINOMIAL: ir.UnitAttr.get(), PERIOD: period})


@registry.before_reverse("scf.while")
def _count_first(loop: ir.Operation) -> None:
    """Without effects, a checkpointed loop does better too as an `scf.for`, whose tape is fixed."""
    if not (Schedule.of(loop) or _is_for_xla(loop)) or not replays.prepare(loop):
        return
    (test, body), inits = walk.blocks(loop), list(loop.operands)

    def check(state: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        condition, *passed = rewrite.clone_block(test, state[1:])
        return condition, [state[0], *passed]

    def advance(state: list[ir.Value]) -> list[ir.Value]:
        return [build.arith("addi", state[0], 1), *rewrite.clone_block(body, state[1:])]

    def iteration(_: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
        return rewrite.clone_block(body, rewrite.clone_block(test, carries)[1:])

    iterations = build.while_loop([build.index(0), *inits], check, advance).results[0]
    replays.silence(loop)
    counted = build.for_loop(0, iterations, inits, iteration)
    _mark(counted, attributes_of(loop))
    if MEMORY_BUDGET in loop.attributes:
        counted.attributes[MEMORY_BUDGET] = loop.attributes[MEMORY_BUDGET]
    if _is_for_xla(counted):
        _fix_the_memory(counted)
    rewrite.replace(loop, rewrite.clone_block(test, list(counted.results))[1:])
