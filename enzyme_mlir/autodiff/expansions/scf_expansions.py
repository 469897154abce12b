"""The other ops of `scf`, in terms of `scf.for` and `scf.if`."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial

from mlir import ir

from enzyme_mlir.analysis.joins import PARALLEL_MARK
from enzyme_mlir.autodiff import registry
from enzyme_mlir.ir import build, rewrite, walk

Bounds = tuple[build.Extent, build.Extent, build.Extent]


def parallel_nest(
    bounds: Sequence[Bounds],
    inits: Sequence[ir.Value],
    body: Callable[[list[ir.Value], list[ir.Value]], Sequence[ir.Value]],
    sequential: Container[int] = (),
    mark: str = PARALLEL_MARK,
) -> list[ir.Value]:
    """Build a nest of loops, marked parallel but for the `sequential` depths.

    `body` gets all the induction variables, and the carries.
    """

    def level(ivs: list[ir.Value], carries: list[ir.Value]) -> list[ir.Value]:
        if len(ivs) == len(bounds):
            return list(body(ivs, carries))
        lower, upper, step = bounds[len(ivs)]
        loop = build.for_loop(lower, upper, carries, lambda iv, x: level([*ivs, iv], x), step)
        if len(ivs) not in sequential:
            loop.attributes[mark] = ir.UnitAttr.get()
        return list(loop.results)

    return level([], list(inits))


def choose(tests: Iterator[ir.Value], blocks: Sequence[ir.Block]) -> list[ir.Value]:
    """Build branches that run the first of `blocks` whose test holds, or else the last."""
    first = partial(rewrite.move_block, blocks[0], [])
    if len(blocks) == 1:
        return first()
    return list(build.if_else(next(tests), first, partial(choose, tests, blocks[1:])).results)


@registry.replacement("scf.execute_region")
def _inline_region(op: ir.Operation) -> list[ir.Value]:
    return rewrite.move_block(walk.body(op), [])


@registry.replacement("scf.index_switch")
def _index_switch(op: ir.Operation) -> list[ir.Value]:
    default, *blocks = walk.blocks(op)
    tests = (build.cmpi("eq", op.operands[0], x) for x in walk.integers(op, "cases"))
    return choose(tests, [*blocks, default])


def parallel_as_for(op: ir.Operation, mark: str = PARALLEL_MARK) -> list[ir.Value]:
    lowers, uppers, steps, inits = walk.segments(op)
    reduce = walk.terminator(walk.body(op))

    def body(ivs: list[ir.Value], carries: list[ir.Value]) -> list[ir.Value]:
        terms = rewrite.move_block(walk.body(op), ivs)
        parts = zip(walk.blocks(reduce), carries, terms, strict=True)
        return [rewrite.move_block(block, [carry, term])[0] for block, carry, term in parts]

    return parallel_nest(list(zip(lowers, uppers, steps, strict=True)), inits, body, mark=mark)


registry.replacement("scf.parallel")(parallel_as_for)


@registry.replacement("scf.forall")
def _forall(op: ir.Operation) -> list[ir.Value]:
    *dynamic, outputs = walk.segments(op)
    names = ("staticLowerBound", "staticUpperBound", "staticStep")
    parts = list(map(build.join_extents, (walk.integers(op, name) for name in names), dynamic))
    block = walk.body(op)
    shared = list(block.arguments)[len(parts[0]) :]
    inserts = walk.ops(walk.body(walk.terminator(block)))
    destinations = [shared.index(insert.operands[1]) for insert in inserts]

    def body(ivs: list[ir.Value], carries: list[ir.Value]) -> list[ir.Value]:
        rewrite.move_block(block, [*ivs, *carries])
        for insert, position in zip(inserts, destinations, strict=True):
            source, _, *rest = insert.operands
            operands, attributes = [source, carries[position], *rest], walk.attributes(insert)
            kind = carries[position].type
            carries[position] = build.value("tensor.insert_slice", operands, kind, attributes)
        return carries

    return parallel_nest(list(zip(*parts, strict=True)), outputs, body)
