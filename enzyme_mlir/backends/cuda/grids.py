"""Choosing the loops whose iterations become threads.

Afterwards such a loop is an `scf.for` from 0 by 1, without carries, that has the mark `GRID`.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing, ModuleAliasing
from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.indices import is_inside, is_invariant
from enzyme_mlir.analysis.joins import BLOCKS_MARK, PARALLEL_MARK, STRUCTURED, Range, controls
from enzyme_mlir.autodiff.iterations import hoisted
from enzyme_mlir.backends.cuda import atomics, carries, movable_checks
from enzyme_mlir.backends.cuda.sizes import product, unravel
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.build import Extent

GRID = "enzyme.grid"
THREADS = "enzyme.threads"
"""Marks a loop in a grid of `BLOCKS_MARK` whose iterations the threads of a block share."""
SERIAL_ITERATIONS = 64
"""Work of no more iterations than this is not worth a launch of its own, unless it asks for one."""


def each(
    first: Extent, end: Extent, step: Extent, body: Callable[[ir.Value], object]
) -> ir.Operation:
    """Build a loop without carries."""

    def iteration(iv: ir.Value, _: list[ir.Value]) -> list[ir.Value]:
        body(iv)
        return []

    return build.for_loop(first, end, [], iteration, step)


def grid_loop(count: Extent, body: Callable[[ir.Value], object]) -> ir.Operation:
    loop = each(0, count, 1, body)
    loop.attributes[GRID] = ir.UnitAttr.get()
    return loop


def grid_loops(op: ir.Operation) -> list[ir.Operation]:
    return [loop for loop in walk.named(op, "scf.for") if GRID in loop.attributes]


def choose_grids(function: ir.Operation, aliasing: ModuleAliasing) -> None:
    """Make a grid of each outermost parallel loop, with the loops that nest perfectly in it."""
    for op in walk.ops(walk.body(function)):
        if op.name == "scf.for" and _only_fills_own_buffers(op):
            for fill in walk.named(op, "linalg.fill"):
                _spell_out(fill)
    _Chooser(function, aliasing).visit(walk.body(function), GRID)
    for loop in walk.named(function, "scf.for"):
        rewrite.discard(loop, PARALLEL_MARK)


def _only_fills_own_buffers(loop: ir.Operation) -> bool:
    """Whether the only parallel work in a nest clears private buffers: too little to launch."""
    inner = walk.named(loop, "scf.for")
    ops = [op for op in walk.prefixed(loop, "linalg.") if op.name != "linalg.yield"]
    sources = (walk.definer(op.operands[-1]) if op.name == "linalg.fill" else None for op in ops)
    return (
        len(inner) > 1
        and not any(PARALLEL_MARK in op.attributes for op in inner)
        and all(x and x.name == "memref.alloc" and is_inside(x.result, loop) for x in sources)
        and all(op.operands[0].type == types.element(op.operands[1].type) for op in ops)
    )


def _spell_out(fill: ir.Operation) -> None:
    element, buffer = fill.operands

    def store(indices: list[ir.Value], _: list[ir.Value]) -> list[ir.Value]:
        buffers.write(element, buffer, indices)
        return []

    with build.before(fill):
        build.loop_nest(build.dims(buffer), [], store)
    fill.erase()


class _Chooser:
    def __init__(self, function: ir.Operation, aliasing: ModuleAliasing) -> None:
        self._function, self._aliasing = function, aliasing

    def visit(self, block: ir.Block, mark: str) -> None:
        for op in [op for op in walk.ops(block) if op.name in STRUCTURED]:
            is_concurrent = False
            if PARALLEL_MARK in op.attributes:
                op, is_concurrent = self._prepare(op)
            elif op.parent == self._function and _is_long_and_plain(op):
                op, is_concurrent = self._prepare(op)
                if not is_concurrent and (turned := self._interchange(op)) is not None:
                    op, is_concurrent = turned, True
            if not is_concurrent:
                for inner in walk.blocks(op):
                    self.visit(inner, mark)
            elif mark == GRID and BLOCKS_MARK in op.attributes:
                self.visit(walk.body(op), THREADS)
                _collapse([op], mark).attributes[BLOCKS_MARK] = ir.UnitAttr.get()
            else:
                _collapse(self._nest(op), mark)

    def _facts(self) -> Aliasing:
        return self._aliasing.of(self._function)

    def _prepare(self, loop: ir.Operation) -> tuple[ir.Operation, bool]:
        moved = carries.move_to_buffers(loop)
        if moved is None:
            return loop, False
        return moved.loop, atomics.make_concurrent(self._facts(), moved.loop, moved.combined)

    def _interchange(self, outer: ir.Operation) -> ir.Operation | None:
        """Replace a nest by one whose outer loop is its inner one, if that is then concurrent.

        So threads take the columns of a scatter, and each meets the rows in their order.
        """
        inner = self._sole_loop([outer])
        if inner is None:
            return None

        def column(iv: ir.Value, _: list[ir.Value]) -> list[ir.Value]:
            copy = outer.clone().operation
            (loop,) = _control_flow(walk.body(copy))
            with build.before(loop):
                rewrite.move_block(walk.body(loop), [iv])
            loop.erase()
            return []

        with build.before(outer):
            lower, upper, step = (hoisted(x, outer) for x in inner.operands)
            turned = build.for_loop(lower, upper, [], column, step)
        if "unsignedCmp" in inner.attributes or not atomics.make_concurrent(
            self._facts(), turned, []
        ):
            turned.erase()
            return None
        outer.erase()
        return turned

    def _nest(self, loop: ir.Operation) -> list[ir.Operation]:
        nest = [loop]
        while inner := self._sole_loop(nest):
            inner, is_concurrent = self._prepare(inner)
            if not is_concurrent or self._sole_loop(nest) is None:
                break
            nest.append(inner)
        return nest

    def _sole_loop(self, nest: list[ir.Operation]) -> ir.Operation | None:
        """Return the parallel loop that is all the work of an iteration, but for storing its
        results.
        """
        ops = walk.ops(walk.body(nest[-1]))[:-1]
        loops = _control_flow(walk.body(nest[-1]))
        if len(loops) != 1 or not (PARALLEL_MARK in loops[0].attributes or _is_plain(loops[0])):
            return None
        (inner,) = loops
        if not all(_can_hoist(bound, nest[0]) for bound in controls(inner)):
            return None
        facts = self._facts()
        written = facts.effects(nest[-1]).writes
        for op in ops:
            if op.name in behaviour.LOADS:
                if any(map(facts.memory(op.operands[0]).may_alias, written)):
                    return None
            elif op.name == "enzyme.write" and op.operands[0] in list(inner.results):
                continue
            elif op != inner and not (_is_cheap(op) or movable_checks.is_check(op)):
                return None
        return inner


def _control_flow(block: ir.Block) -> list[ir.Operation]:
    """Return the ops with regions, but for the checks under a condition, which are rarely run."""
    ops = (op for op in walk.ops(block) if len(op.regions))
    return [op for op in ops if not (op.name == "scf.if" and movable_checks.is_check(op))]


def _can_hoist(value: ir.Value, loop: ir.Operation) -> bool:
    """Whether `value` is invariant, and takes no access that a check in `loop` may guard."""

    def inputs(x: ir.Value) -> list[ir.Value]:
        return list(x.owner.operands) if is_inside(x, loop) else []

    if not is_invariant(value, loop):
        return False
    ops = (x.owner.operation for x in post_order([value], inputs) if is_inside(x, loop))
    reads = any(op.name == "tensor.extract" and behaviour.may_fault(op) for op in ops)
    return not (reads and walk.named(loop, "cf.assert"))


def spread_dry_run(loop: ir.Operation) -> ir.Operation:
    """Return a grid that replaces a loop of nothing but checks, or that loop if it is short."""
    nest = [loop]
    while inner := [*filter(movable_checks.is_check, walk.ops(walk.body(nest[-1])))]:
        is_perfect = [op.name for op in inner] == ["scf.for"]
        if not is_perfect or not all(is_invariant(x, loop) for x in controls(inner[0])):
            break
        nest += inner
    counts = [Range.of(op).static_count() for op in walk.named(loop, "scf.for")]
    is_short = None not in counts and math.prod(x or 1 for x in counts) <= SERIAL_ITERATIONS
    return loop if is_short else _collapse(nest, GRID)


def _is_plain(op: ir.Operation) -> bool:
    """Whether `op` is a loop of scalar work whose unmarked iterations may prove independent."""
    return (
        op.name == "scf.for"
        and not len(op.results)
        and not any(
            PARALLEL_MARK in inner.attributes
            or behaviour.dialect(inner.name) == "linalg"
            or any(map(types.is_dynamic, filter(types.is_tensor, inner.results.types)))
            for inner in walk.nested(op)
        )
    )


def _is_long_and_plain(op: ir.Operation) -> bool:
    count = Range.of(op).static_count() if op.name == "scf.for" else 0
    return (count is None or count > SERIAL_ITERATIONS) and _is_plain(op)


def _is_cheap(op: ir.Operation) -> bool:
    """Whether every thread may repeat `op`."""
    is_slice = op.name in ("tensor.extract_slice", "tensor.empty")
    return behaviour.is_pure(op) and (is_slice or not any(map(types.is_tensor, op.results.types)))


def hoisted_range(inner: ir.Operation, outer: ir.Operation) -> Range:
    """Compute here, outside `outer`, the bounds of a loop that do not vary in it."""
    lower, upper, step = (hoisted(x, outer) for x in controls(inner))
    return Range(lower, upper, step, Range.of(inner).unsigned)


def _collapse(nest: list[ir.Operation], mark: str) -> ir.Operation:
    """Replace perfectly nested loops by one."""
    with build.before(nest[0]):
        ranges = [hoisted_range(loop, nest[0]) for loop in nest]
        counts = [iterations.count() for iterations in ranges]

        def body(position: ir.Value) -> None:
            ivs = list(map(Range.iv, ranges, unravel(position, counts)))
            for loop, iv in reversed(list(zip(nest, ivs, strict=True))[1:]):
                with build.before(loop):
                    rewrite.move_block(walk.body(loop), [iv])
                loop.erase()
            rewrite.move_block(walk.body(nest[0]), ivs[:1])

        made = grid_loop(product(counts), body)
    nest[0].erase()
    del made.attributes[GRID]
    made.attributes[mark] = ir.UnitAttr.get()
    return made
