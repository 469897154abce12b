"""Grid loops: `scf.for` from 0 by 1, without carries, whose iterations each get a thread."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.joins import Range, controls
from enzyme_mlir.autodiff.iterations import hoisted
from enzyme_mlir.ir import build, remarks, rewrite, walk
from enzyme_mlir.ir.build import Extent

GRID = "enzyme.grid"
THREADS = "enzyme.threads"
"""Marks a loop in a grid of `BLOCKS_MARK` whose iterations the threads of a block share."""
SERIAL_ITERATIONS = 64
"""Work of no more iterations than this is not worth a launch of its own, unless it asks for one."""


def grid_loop(count: Extent, body: Callable[[ir.Value], object], *marks: str) -> ir.Operation:
    loop = build.each(0, count, 1, body)
    for mark in marks or [GRID]:
        loop.attributes[mark] = ir.UnitAttr.get()
    return loop


def grid_loops(op: ir.Operation) -> list[ir.Operation]:
    return [loop for loop in walk.named(op, "scf.for") if GRID in loop.attributes]


def functions(module: ir.Operation) -> list[ir.Operation]:
    """Return the functions of `module` whose control flow is structured."""
    found = (op for op in walk.ops(walk.body(module)) if op.name == "func.func")
    return [op for op in found if len(op.regions[0].blocks) == 1]


def sources(
    values: Iterable[ir.Value], is_wanted: Callable[[ir.Operation], bool]
) -> list[ir.Operation]:
    """Return the backward slice of `values` through the wanted ops, each after its inputs."""

    def definers(used: Iterable[ir.Value]) -> list[ir.Operation]:
        return [op for op in map(walk.definer, used) if op is not None and is_wanted(op)]

    return post_order(definers(values), lambda op: definers(op.operands))


def unravel(position: ir.Value, extents: Sequence[Extent]) -> list[ir.Value]:
    """Build the indices of a position in row-major order. Neighbours differ in the last."""
    indices = []
    for extent in reversed(extents[1:]):
        indices.append(build.arith("remui", position, extent))
        position = build.arith("divui", position, extent)
    return [position, *reversed(indices)][: len(extents)]


def hoisted_range(inner: ir.Operation, outer: ir.Operation) -> Range:
    """Compute here, outside `outer`, the bounds of a loop that do not vary in it."""
    lower, upper, step = (hoisted(x, outer) for x in controls(inner))
    return Range(lower, upper, step, Range.of(inner).unsigned)


def inline_body(loop: ir.Operation, iv: ir.Value) -> None:
    """Replace a loop by one iteration."""
    with build.before(loop):
        rewrite.move_block(walk.body(loop), [iv])
    loop.erase()


def collapse(nest: Sequence[ir.Operation], *marks: str) -> ir.Operation:
    """Replace perfectly nested loops by one."""
    with build.before(nest[0]):
        ranges = [hoisted_range(loop, nest[0]) for loop in nest]
        counts = [iterations.count() for iterations in ranges]

        def body(position: ir.Value) -> None:
            ivs = list(map(Range.iv, ranges, unravel(position, counts)))
            rewrite.move_here(nest[0])
            for loop, iv in zip(nest, ivs, strict=True):
                inline_body(loop, iv)

        return grid_loop(build.product(counts), body, *marks)


def remark_serial(op: ir.Operation, reason: str) -> None:
    remarks.remark(op, f"not on a grid: {reason}")
