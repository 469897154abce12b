"""Readies loops for reverse mode, before any analysis looks at them."""

from __future__ import annotations

from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, rewrite, types, walk
from enzyme_mlir.transforms import registry
from enzyme_mlir.transforms.prepare.normalize import mark_distinct
from enzyme_mlir.transforms.reverse.lifetimes import REPLAY_MARK
from enzyme_mlir.transforms.workspace import Workspace

TRIP_COUNT = "enzyme.trip_count"
"""On an `scf.while`: the position of the result that counts how often its second region ran."""

ENABLE = "enzyme.enable_checkpointing"
PERIOD = "enzyme.checkpoint_period"
MAX_CHECKPOINTS = 2**31 - 1
BINOMIAL = "enzyme.binomial_checkpointing"


class Replay(NamedTuple):
    """A checkpointed loop, as a call of `(first trip, end trip, carries, captured) -> carries`."""

    checkpoints: int
    """How many to keep, or 0 for the square root of the number of trips."""
    binomial: int
    carries: int
    arguments: int

    @staticmethod
    def of(call: ir.Operation) -> Replay:
        return Replay(*walk.integers(call, REPLAY_MARK))


def prepare_for_reverse(workspace: Workspace, root: ir.Operation) -> None:
    """Make each `scf.while` count its trips, and outline each loop that asks for checkpoints."""
    functions = workspace.closure(root)
    for function in functions:
        for op in walk.named(function, *registry.before_reverse):
            with build.before(op):
                registry.before_reverse[op.name](op)
        for loop in walk.named(function, "scf.while"):
            _count_trips(loop)
    while functions:
        function = functions.pop(0)
        # Outer loops come last, and go first: each segment then knows what its arguments alias.
        while found := list(filter(_is_checkpointed, walk.named(function, "scf.for"))):
            functions.append(_outline(workspace, workspace.aliasing.of(function), found[-1]))


def _count_trips(loop: ir.Operation) -> None:
    first, second = walk.blocks(loop)
    counts = [block.add_argument(types.index(), loop.location) for block in (first, second)]
    test, end = walk.terminator(first), walk.terminator(second)
    rewrite.rebuild(test, [*test.operands, counts[0]])
    with build.before(end):
        following = build.arith("addi", counts[1], 1)
    rewrite.rebuild(end, [*end.operands, following])
    with build.before(loop):
        zero = build.index(0)
    loop = rewrite.rebuild(loop, [*loop.operands, zero], [types.index()])
    loop.attributes[TRIP_COUNT] = build.i64(len(loop.results) - 1)


def _is_checkpointed(loop: ir.Operation) -> bool:
    enabled = loop.attributes.get(ENABLE)
    return isinstance(enabled, ir.BoolAttr) and enabled.value


def _checkpoints(loop: ir.Operation) -> int:
    period, least = loop.attributes.get(PERIOD), 2 if BINOMIAL in loop.attributes else 1
    if period is None and least == 1:
        return 0
    if not isinstance(period, ir.IntegerAttr) or period.value < least:
        problem = f"{PERIOD} must give a number of checkpoints, at least {least}"
        raise error_at(loop, problem)
    if period.value > MAX_CHECKPOINTS:
        raise error_at(loop, f"{PERIOD} may be at most {MAX_CHECKPOINTS}")
    return period.value


def _outline(workspace: Workspace, aliasing: Aliasing, loop: ir.Operation) -> ir.Operation:
    trips, inits, checkpoints = Range.of(loop), list(loop.operands)[3:], _checkpoints(loop)
    used = list(dict.fromkeys([trips.lower, trips.step, *walk.captured(loop)]))
    constants = [x for x in used if (op := walk.definer(x)) and op.name == "arith.constant"]
    captured = [value for value in used if value not in constants]
    with build.before(loop):
        operands = [build.index(0), build.index(trips.count()), *inits, *captured]
        kinds = [operand.type for operand in operands]
        segment = workspace.function(aliasing.function, "segment", kinds, loop.results.types)
        call = build.call(segment, operands)
    replay = Replay(checkpoints, BINOMIAL in loop.attributes, len(inits), len(operands))
    call.attributes[REPLAY_MARK] = build.i64s(replay)
    mark_distinct(segment, aliasing.distinct(operands))

    start, end, *rest = walk.body(segment).arguments
    values: rewrite.ValueMap = dict(zip(captured, rest[len(inits) :], strict=True))
    with ir.InsertionPoint(walk.body(segment)), loop.location:
        for constant in constants:
            rewrite.clone(constant.owner.operation, values)
        inner = Range(values[trips.lower], values[trips.lower], values[trips.step])

        def body(trip: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
            return rewrite.clone_block(walk.body(loop), [inner.counter(trip), *carries], values)

        build.op("func.return", list(build.for_loop(start, end, rest[: len(inits)], body).results))
    rewrite.replace(loop, list(call.results))
    return segment
