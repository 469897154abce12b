"""Choosing the loops whose iterations become threads.

scf.for %i = 0 to %m {                     scf.for %k = 0 to %m * %n {
  scf.for %j = 0 to %n {           ==>       %i, %j = %k / %n, %k % %n
    ...                                      ...
  } {enzyme.parallel}                      } {enzyme.grid}
} {enzyme.parallel}
"""

from __future__ import annotations

import math

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing, ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.indices import is_inside, is_invariant
from enzyme_mlir.analysis.joins import (
    BLOCKS_MARK,
    LOOPS,
    PARALLEL_MARK,
    STRUCTURED,
    Range,
    controls,
)
from enzyme_mlir.analysis.privatizable import ScratchBuffers
from enzyme_mlir.autodiff.iterations import hoisted
from enzyme_mlir.codegen.grids import atomics, movable_checks
from enzyme_mlir.codegen.grids.grid_bodies import bufferize_captures
from enzyme_mlir.codegen.grids.grid_loops import (
    GRID,
    SERIAL_ITERATIONS,
    THREADS,
    collapse,
    functions,
    inline_body,
    remark_serial,
    sources,
)
from enzyme_mlir.codegen.parallel import carries
from enzyme_mlir.codegen.parallel.privatize import privatize_scratch
from enzyme_mlir.ir import buffers, build, rewrite, types, walk

_MAX_SCRATCH = 4096
"""The most elements of scratch that a thread gets a copy of."""


def choose_grids(module: ir.Operation) -> None:
    """Make a grid of each outermost parallel loop, with the loops that nest perfectly in it."""
    aliasing = ModuleAliasing(Symbols(module))
    for function in functions(module):
        for op in walk.ops(walk.body(function)):
            if op.name == "scf.for" and _only_fills_own_buffers(op):
                for fill in walk.named(op, "linalg.fill"):
                    _spell_out(fill)
        _Chooser(function, aliasing).visit(walk.body(function), GRID)
        for loop in walk.named(function, "scf.for"):
            rewrite.discard(loop, PARALLEL_MARK)
    bufferize_captures(module)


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
            op, obstacle = self._concurrent_form(op)
            if obstacle is not None:
                loops = [x for x in (op, *walk.ancestors(op)) if x.name in LOOPS]
                if PARALLEL_MARK in op.attributes or loops == [op]:
                    remark_serial(op, obstacle)
                for inner in walk.blocks(op):
                    self.visit(inner, mark)
            elif mark == GRID and BLOCKS_MARK in op.attributes:
                self.visit(walk.body(op), THREADS)
                collapse([op], GRID, BLOCKS_MARK)
            else:
                collapse(self._nest(op), mark)

    def _concurrent_form(self, op: ir.Operation) -> tuple[ir.Operation, str | None]:
        """Return what stands for `op` now, and why its iterations may not run at once, if so."""
        if PARALLEL_MARK in op.attributes:
            return self._prepare(op)
        if (obstacle := self._why_not_tried(op)) is not None:
            return op, obstacle
        op, obstacle = self._prepare(op)
        other = (self._privatize(op) or self._interchange(op)) if obstacle else None
        return (op, obstacle) if other is None else (other, None)

    def _why_not_tried(self, op: ir.Operation) -> str | None:
        """Say why an op that is not marked parallel is not even tested for independence."""
        if op.name != "scf.for":
            return "its trip count is not known when it starts"
        if (obstacle := _why_not_plain(op)) is not None:
            return obstacle
        if (count := Range.of(op).static_count()) is not None and count <= SERIAL_ITERATIONS:
            return f"{count} iterations are too few for a launch"
        return None if op.parent == self._function else "it is a sequential loop under a condition"

    def _facts(self) -> Aliasing:
        return self._aliasing.of(self._function)

    def _prepare(self, loop: ir.Operation) -> tuple[ir.Operation, str | None]:
        """Return a loop without carries whose iterations may run at once, or say why they can't."""
        moved = carries.move_to_buffers(loop)
        if moved is None:
            return loop, "it carries more than reductions and inserted slices"
        return moved.loop, atomics.make_concurrent(self._facts(), moved.loop, moved.combined)

    def _privatize(self, loop: ir.Operation) -> ir.Operation | None:
        """Replace a loop by one with scratch buffers of its own, if that is then concurrent."""
        scratch = ScratchBuffers(self._facts()).of(loop)
        sizes = (math.prod(types.shape(op.result.type)) for op in scratch)
        if not scratch or any(op.operands for op in scratch) or sum(sizes) > _MAX_SCRATCH:
            return None
        with build.before(loop):
            return self._if_concurrent(loop, privatize_scratch(loop, scratch))

    def _if_concurrent(self, old: ir.Operation, new: ir.Operation) -> ir.Operation | None:
        """Keep the `new` form of a loop if its iterations may run at once, and else the `old`."""
        is_concurrent = self._prepare(new)[1] is None
        (old if is_concurrent else new).erase()
        return new if is_concurrent else None

    def _interchange(self, outer: ir.Operation) -> ir.Operation | None:
        """Replace a nest by one whose outer loop is its inner one, if that is then concurrent.

        So threads take the columns of a scatter, and each meets the rows in their order.
        """
        inner = self._sole_loop([outer])
        if inner is None or "unsignedCmp" in inner.attributes:
            return None

        def column(iv: ir.Value) -> None:
            inline_body(_control_flow(walk.body(outer.clone().operation))[0], iv)

        with build.before(outer):
            lower, upper, step = (hoisted(x, outer) for x in inner.operands)
            return self._if_concurrent(outer, build.each(lower, upper, step, column))

    def _nest(self, loop: ir.Operation) -> list[ir.Operation]:
        nest = [loop]
        while inner := self._sole_loop(nest):
            inner, obstacle = self._prepare(inner)
            if obstacle or self._sole_loop(nest) is None:
                break
            nest.append(inner)
        return nest

    def _sole_loop(self, nest: list[ir.Operation]) -> ir.Operation | None:
        """Return the loop that is all the work of an iteration, but for storing its results."""
        ops = walk.ops(walk.body(nest[-1]))[:-1]
        loops = _control_flow(walk.body(nest[-1]))
        if [op.name for op in loops] != ["scf.for"]:
            return None
        (inner,) = loops
        if PARALLEL_MARK not in inner.attributes and _why_not_plain(inner):
            return None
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
    if not is_invariant(value, loop):
        return False
    ops = sources([value], lambda op: loop in walk.ancestors(op))
    reads = any(op.name == "tensor.extract" and behaviour.may_fault(op) for op in ops)
    return not (reads and walk.named(loop, "cf.assert"))


def _why_not_plain(loop: ir.Operation) -> str | None:
    """Say why `loop` is more than scalar work, whose iterations might prove independent."""
    for op in walk.nested(loop):
        is_large = any(map(types.is_dynamic, filter(types.is_tensor, op.results.types)))
        if is_large or PARALLEL_MARK in op.attributes or behaviour.dialect(op.name) == "linalg":
            return "the parallel work inside it comes first"
    return "it is a sequential loop that carries values" if len(loop.results) else None


def _is_cheap(op: ir.Operation) -> bool:
    """Whether every thread may repeat `op`."""
    is_slice = op.name in ("tensor.extract_slice", "tensor.empty")
    return behaviour.is_pure(op) and (is_slice or not any(map(types.is_tensor, op.results.types)))
