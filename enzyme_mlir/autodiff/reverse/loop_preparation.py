"""Readies loops for reverse mode, before any analysis looks at them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.iterations import isolate
from enzyme_mlir.autodiff.prepare.normalize import mark_distinct
from enzyme_mlir.autodiff.reverse.lifetimes import REPLAY_MARK
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.dialect.checkpoints import Schedule
from enzyme_mlir.ir import build, rewrite, types, walk

TRIP_COUNT = "enzyme.trip_count"
"""On an `scf.while`: the position of the result that counts how often its second region ran."""

UNBOUNDED = 2**63 - 1
"""An end iteration that no loop reaches."""


class Replay(NamedTuple):
    """A checkpointed loop, as a call of a function that runs a segment of its iterations.

    That takes the first iteration, the end, the carries and what the loop captures, and returns the
    carries. An `scf.while` is not `counted`: it may stop before the end, and its last carry counts.
    """

    checkpoints: int
    """How many to keep, or 0 for the square root of the number of iterations."""
    binomial: int
    budget: int
    stretch: int
    counted: int
    carries: int
    arguments: int

    @staticmethod
    def of(call: ir.Operation) -> Replay:
        return Replay(*walk.integers(call, REPLAY_MARK))


def prepare_for_reverse(workspace: Workspace, root: ir.Operation) -> None:
    """Make each `scf.while` count its iterations, and outline each checkpointed loop."""
    functions = workspace.closure(root)
    for function in functions:
        for op in walk.named(function, *registry.before_reverse):
            with build.before(op):
                registry.before_reverse[op.name](op)
        for loop in walk.named(function, "scf.while"):
            count_iterations(loop)
    while functions:
        function = functions.pop(0)
        # Outer loops come last, and go first: each segment then knows what its arguments alias.
        while found := list(filter(Schedule.of, walk.named(function, "scf.for", "scf.while"))):
            outline = _outline_for if found[-1].name == "scf.for" else _outline_while
            functions.append(outline(workspace, function, found[-1]))


def count_iterations(loop: ir.Operation) -> ir.Operation:
    """Give an `scf.while` a last carry and result that count its iterations."""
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
    return loop


def _outline_for(workspace: Workspace, function: ir.Operation, loop: ir.Operation) -> ir.Operation:
    iterations = Range.of(loop)

    def body(iteration: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
        return rewrite.clone_block(walk.body(loop), [iterations.iv(iteration), *carries])

    def run(arguments: list[ir.Value]) -> list[ir.Value]:
        start, end, *inits = arguments
        return list(build.for_loop(start, end, inits, body).results)

    with build.before(loop):
        given = [build.index(iterations.count()), *list(loop.operands)[3:]]
        return _outline(workspace, function, loop, given, run)


def _outline_while(
    workspace: Workspace, function: ir.Operation, loop: ir.Operation
) -> ir.Operation:
    """Run the first region once, so that an iteration is the second region and then the first."""
    first, second = walk.blocks(loop)

    def body(state: list[ir.Value]) -> list[ir.Value]:
        return rewrite.clone_block(first, rewrite.clone_block(second, state[1:]))

    def run(arguments: list[ir.Value]) -> list[ir.Value]:
        _, end, *inits = arguments

        def test(state: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
            return build.arith("andi", state[0], build.cmpi("ult", state[-1], end)), state

        return list(count_iterations(build.while_loop(inits, test, body)).results)[:-1]

    with build.before(loop):
        given = [build.index(UNBOUNDED), *rewrite.clone_block(first, list(loop.operands))]
        return _outline(workspace, function, loop, given, run)


def _outline(
    workspace: Workspace,
    function: ir.Operation,
    loop: ir.Operation,
    given: Sequence[ir.Value],
    run: Callable[[list[ir.Value]], list[ir.Value]],
) -> ir.Operation:
    """Replace `loop` by a call of what `run` builds, `given` the end and the first carries."""
    schedule, operands, carries = Schedule.of(loop), [build.index(0), *given], len(given) - 1
    assert schedule is not None
    segment = workspace.define(function, "segment", [x.type for x in operands], run)
    operands += isolate(segment, frozenset({"arith.constant"}))
    mark_distinct(segment, workspace.aliasing.of(function).distinct(operands))
    call = build.call(segment, operands)
    replay = Replay(*schedule, loop.name == "scf.for", carries, len(operands))
    call.attributes[REPLAY_MARK] = build.i64s(replay)
    rewrite.replace(loop, list(call.results)[carries - len(loop.results) :])
    return segment
