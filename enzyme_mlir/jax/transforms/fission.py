"""Distributes loops and branches, so that each computes only known values or only for unknown ones.

                                        %y = for %i iter(%x) {
%y, %dy = for %i iter(%x, %dx) {          %tape[%i] = %e = exp %x
  %e = exp %x                    ==>      yield %e }
  yield %e, %dx * %e }                  %dy = for %i iter(%dx) {
                                          yield %dx * %tape[%i] }

XLA has no tape for a loop whose length is not static, so its second copy repeats what it needs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from math import prod

from mlir import ir

from enzyme_mlir.analysis import flow, joins
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.autodiff.reverse.mincut import INFINITE
from enzyme_mlir.autodiff.tidy.prune import simplify_and_prune
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.dialect.checkpoints import Schedule
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.jax.transforms import saving
from enzyme_mlir.jax.transforms.saving import Price

Unknown = set[flow.Node]
"""The values that are not known yet, and the ops that cannot run at all without them."""


def find_unknown(
    function: ir.Operation,
    arguments: Sequence[int],
    divisible: Collection[ir.Operation] = (),
    spread: Callable[[ir.Operation, tuple[int, ...]], Sequence[int]] = lambda *_: (),
) -> Unknown:
    """Return all that depends on these arguments of a normalized function that makes no calls.

    For a `divisible` op, `spread` says which results depend on the operands at some positions.
    """
    entry, edges = walk.body(function), dict[flow.Node, list[flow.Node]]()

    def connect(sources: Sequence[flow.Node], targets: Sequence[flow.Node]) -> None:
        for source in sources:
            edges.setdefault(source, []).extend(targets)

    for op in _statements(function):
        connect([op.parent, *([] if op in divisible else _needs(op))], [op])
        connect([op], walk.defined(op))
        for join in joins.joins(op) if op.name in joins.STRUCTURED else ():
            connect([use.value for use in join.sources], join.targets)
    found, count = flow.reachable(edges, [entry.arguments[i] for i in arguments]), 0
    while count < len(found):
        count = len(found)
        for op in divisible:
            if op not in found and (given := flow.positions(op.operands, found)):
                flow.reachable(edges, [op.results[i] for i in spread(op, given)], found)
    return found


def distribute(workspace: Workspace, function: ir.Operation, unknown: Unknown) -> None:
    """Leave no op in the function's own block that needs unknown values and gives known ones."""
    entry = walk.body(function)
    *ops, end = walk.ops(entry)
    later = [x for x in ops if x in unknown or not unknown.isdisjoint(walk.inputs(x))]
    for op in later:
        if op not in unknown:
            _distribute(op, unknown)
    # Canonicalization would merge two branches on one condition that follow each other.
    with build.before(end):
        barrier = build.op("enzyme.barrier")
        rewrite.move_here(*later)
    simplify_and_prune(workspace, [function])
    barrier.erase()


def _statements(owner: ir.Operation) -> Iterator[ir.Operation]:
    """Yield the ops in `owner` and in its control flow, outer ones first, but no terminators."""
    for block in walk.blocks(owner):
        for op in walk.ops(block)[:-1]:
            yield op
            if op.name in joins.STRUCTURED:
                yield from _statements(op)


def _needs(op: ir.Operation) -> list[ir.Value]:
    """Return the values without which no part of `op` can run."""
    return joins.controls(op) if op.name in joins.STRUCTURED else walk.inputs(op)


def _distribute(root: ir.Operation, unknown: Unknown) -> None:
    """Put a known copy of `root` before it, and leave it only what the unknown values need."""
    with build.before(root):
        copy = root.clone().operation
    twins = dict(zip([root, *_statements(root)], [copy, *_statements(copy)], strict=True))
    values = {
        x: y for op in twins for x, y in zip(walk.defined(op), walk.defined(twins[op]), strict=True)
    }
    for value in _to_tape(root, unknown):
        _tape(value, values[value], root, twins)
    for result in root.results:
        if result not in unknown:
            result.replace_all_uses_with(values[result])
    with build.before(copy):
        given = [values.get(x, x) for x in [*walk.inputs(root), *values] if x in unknown]
        rewrite.substitute(copy, {x: build.value("ub.poison", [], x.type) for x in given})
    for op, twin in reversed(twins.items()):
        if op in unknown:
            twin.erase()
        elif op.name == "stablehlo.custom_call" and not len(op.results):
            op.erase()
        else:
            rewrite.discard(op, "has_side_effect")  # Its twin acts, so pruning may remove it.


def _loops_around(block: ir.Block) -> list[ir.Operation] | None:
    """Return the loops around `block`, outer ones first, if a tape can have an axis for each."""
    owner = block.owner.operation
    loops = [x for x in [owner, *walk.ancestors(owner)] if x.name in joins.LOOPS]
    return loops[::-1] if all(map(_count, loops)) else None


def _count(loop: ir.Operation) -> int:
    """Return the trip count of a loop that may have a tape, or else 0."""
    return 0 if Schedule.of(loop) else joins.static_count(loop) or 0


def _to_tape(root: ir.Operation, unknown: Unknown) -> list[ir.Value]:
    """Return the known values in `root` from which those that unknown ops use are best had."""
    ops = [root, *_statements(root)]
    sources: dict[ir.Value, list[ir.Value]] = {}
    for op in ops:
        sources.update(dict.fromkeys(walk.defined(op), _needs(op)))
        for join in joins.joins(op) if op.name in joins.STRUCTURED else ():
            flowing = [*_needs(op), *(use.value for use in join.sources)]
            sources.update(dict.fromkeys(join.targets, flowing))

    def price(value: ir.Value) -> Price:
        block = walk.block_of(value)
        if block == root.block:
            return Price(0)
        loops = _loops_around(block)
        if loops is None or (loops and value == walk.body(loops[-1]).arguments[0]):
            return Price(INFINITE, 0, sources[value])
        return saving.price(value, prod(map(_count, loops)))

    running = dict.fromkeys(x for op in ops if op in unknown for x in [op, *walk.around(op, root)])
    wanted = [x for op in running for x in _needs(op)]
    wanted += [x for value in sources if value in unknown for x in sources[value]]
    saved, _ = saving.choose((x for x in wanted if x not in unknown), price)
    return [x for x in saved if walk.block_of(x) != root.block]


def _tape(
    value: ir.Value, twin: ir.Value, root: ir.Operation, twins: dict[ir.Operation, ir.Operation]
) -> None:
    """Have the known copy write the `twin` of `value` to a tape, and `root` read it there."""
    loops = _loops_around(walk.block_of(value)) or []

    def place(nest: Sequence[ir.Operation]) -> list[ir.Value]:
        return [Range.of(x).iteration(walk.body(x).arguments[0]) for x in nest]

    with build.before(twins[root]):
        extents = types.shape(value.type), list(map(_count, loops))
        tape = buffers.allocate_lanes(*extents, types.element(value.type))
    with build.after_definition(twin):
        buffers.write(twin, tape, place([twins[x] for x in loops]))
    with build.after_definition(value):
        value.replace_all_uses_with(buffers.fetch(tape, place(loops), value.type))
