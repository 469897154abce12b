"""Time tiling: several steps of a stencil run on a part of the grid while that is in the cache.

    for t                            for wave, parallel for block of steps
      for i: b[i] = f(a)     =>        for w in the block's part of the wave, for t in the block
      for i: a[i] = g(b)                 b[w - 2 t] = f(a);  a[w - 2 t - 1] = g(b)

A grid with lanes is many times the size that its author chose for the caches, and each sweep would
fetch all of it from memory. The blocks of a wave work on different parts, so threads can share
them. Accesses to one element keep their order, and so all results keep their bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.dependences import Dependences, by_function
from enzyme_mlir.analysis.indices import Element, is_inside
from enzyme_mlir.analysis.joins import Range, controls
from enzyme_mlir.analysis.reductions import accesses_in
from enzyme_mlir.autodiff.iterations import hoisted
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.loops.skewing import Skew, height, loop_of, skews_of
from enzyme_mlir.codegen.parallel.tasks import INDEPENDENT, VERSIONED
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import build, remarks, rewrite, types, walk
from enzyme_mlir.ir.addresses import element_bytes
from enzyme_mlir.ir.loops import is_minor, restrict

_MAX_OPS = 2000
_MAX_STEPS = 32
_CACHE_SHARE = 0.5
"""How much of the second cache a tile fills."""
_LINE_SHARE = 1 / 32
"""How much of that it fills in one dimension, where the first cache can hold many steps."""
_ROWS = 8
_SLICES = {1: 1, 2: 256, 3: 64 * (_ROWS + 4)}
"""By the number of dimensions: a guess of how many points a tile has at each position."""

_add, _sub, _min, _max = (partial(build.arith, x) for x in ("addi", "subi", "minsi", "maxsi"))


def tile_time_loops(module: ir.Operation, target: Target) -> None:
    has_lanes = bool(walk.named(module, "enzyme.write"))
    candidates = filter(_is_time_loop, walk.named(module, "scf.for") if has_lanes else ())
    for facts, loops in by_function(candidates):
        for tiling in [x for loop in loops if (x := _plan(loop, facts, target))]:
            tiling.install()


def _is_time_loop(loop: ir.Operation) -> bool:
    """It must be outermost, since a loop around it may have better work for threads."""
    return (
        not len(loop.results)
        and Range.of(loop).is_consecutive()
        and all(x.name == "scf.if" for x in walk.around(loop, walk.function_of(loop)))
        and not is_minor(loop)
        and len(ops := walk.nested(loop)) <= _MAX_OPS
        and not any(map(behaviour.may_fault, ops))
    )


def _grids(loop: ir.Operation, depth: int) -> dict[ir.Value, int]:
    """Return the bytes at a point of each buffer of lanes, if each step may sweep over them all."""
    found = {}
    for op in accesses_in(loop):
        if (element := Element.of(op)) is None or is_inside(element.buffer, loop):
            return {}
        if op.name.startswith("enzyme."):
            type_ = [*op.results, *op.operands][0].type
            if not simd.fits(type_) or len(element.indices) > depth:
                return {}
            size = element_bytes(types.element(type_))
            found[element.buffer] = size * math.prod(types.shape(type_))
    return found


def _plan(loop: ir.Operation, facts: Dependences, target: Target) -> _Tiling | None:
    depth = max(map(height, walk.ops(walk.body(loop))))
    if depth not in _SLICES or not (grids := _grids(loop, depth)):
        return None
    # Steps that may run in any order are better spread over threads and jammed.
    if all(x.is_reorderable for x in facts.carried(loop)) or not (skews := skews_of(loop, facts)):
        return None
    cache = int(target.second_level_bytes * _CACHE_SHARE * (1 if depth > 1 else _LINE_SHARE))
    positions = cache // (sum(grids.values()) * _SLICES[depth])
    skew = max(skews[0].per_step, 1)
    steps = max(2, min(positions // skew, _MAX_STEPS))
    stride = 1 if depth > 1 else max(positions, skew * steps)
    width = max(16 * stride, 4 * skew * steps)
    return _Tiling(loop, skews, list(grids), 2 * cache, steps, width, [stride, _ROWS])


@dataclass(frozen=True)
class _Tiling:
    loop: ir.Operation
    skews: Sequence[Skew]
    grids: Sequence[ir.Value]
    cache_bytes: int
    steps: int
    """In a block."""
    width: int
    """The positions that a block advances in one wave."""
    strides: Sequence[int]
    """For each skew: the positions that all steps of a block take before any takes more."""

    def install(self) -> None:
        loop = self.loop
        remarks.on_loop(loop, f"tiled by {self.steps} steps, if its grids exceed the cache")
        with build.before(loop):
            ends = [self._ends(skew) for skew in self.skews]
            pays = self._pays([x for pair in ends for x in pair])
        rewrite.make_conditional(loop, pays, True, lambda: list(loop.clone().results))
        with ir.InsertionPoint.after(loop), remarks.scaffolding(loop):
            self._waves(ends)

    def _ends(self, skew: Skew) -> tuple[ir.Value, ir.Value]:
        """Build the least and the greatest position."""
        loops = filter(None, map(loop_of, skew.sweeps))
        bounds = [hoisted(x, self.loop) for loop in loops for x in controls(loop)[:2]]
        return reduce(_min, bounds), reduce(_max, bounds)

    def _pays(self, positions: Sequence[ir.Value]) -> ir.Value:
        """Positions far outside the grids would make for endless empty tiles."""
        sizes = ([element_bytes(types.element(x.type)), *build.dims(x)] for x in self.grids)
        size = build.index(reduce(build.add, map(build.product, sizes)))
        return build.all_of(
            [
                build.cmpi("sgt", size, self.cache_bytes),
                build.cmpi("sge", Range.of(self.loop).count(), 2 * self.steps),
                *(build.cmpi("ule", build.value("math.absi", [x]), size) for x in positions),
            ]
        )

    def _waves(self, ends: Sequence[tuple[ir.Value, ir.Value]]) -> None:
        lower, upper, _ = controls(self.loop)
        (start, end), *inner = (
            (least, _add(greatest, skew.per_step * self.steps + max(skew.offsets) + 1))
            for (least, greatest), skew in zip(ends, self.skews, strict=True)
        )
        delay = self.width + self.skews[0].per_step * self.steps
        blocks = build.arith("ceildivui", _sub(upper, lower), self.steps)
        length = _sub(end, start)

        def tile(front: ir.Value, block: ir.Value) -> None:
            first = _add(lower, build.arith("muli", block, self.steps))
            restrict(self.loop, first, _min(_add(first, self.steps), upper))
            begin = _add(start, _sub(front, build.arith("muli", block, delay)))
            self._tiles([(begin, _add(begin, self.width)), *inner])

        def wave(front: ir.Value) -> None:
            first = build.arith("divui", _max(_add(_sub(front, length), delay), 0), delay)
            stop = _min(build.arith("ceildivui", _add(front, self.width), delay), blocks)
            parallel = build.each(first, stop, 1, partial(tile, front))
            parallel.attributes[INDEPENDENT] = parallel.attributes[VERSIONED] = ir.UnitAttr.get()

        build.each(0, _add(length, build.arith("muli", blocks, delay)), self.width, wave)

    def _tiles(self, ranges: Sequence[tuple[ir.Value, ir.Value]]) -> None:
        """Build a loop over the tiles in each range, the last outermost, around that over time."""
        if not ranges:
            return rewrite.move_here(self.loop)
        skew, stride = self.skews[len(ranges) - 1], self.strides[len(ranges) - 1]

        def body(position: ir.Value) -> None:
            self._tiles(ranges[:-1])
            self._narrow(skew, position, stride)

        build.each(*ranges[-1], stride, body)

    def _narrow(self, skew: Skew, position: ir.Value, count: int) -> None:
        """Have each sweep do only so many iterations, from a skewed `position` on."""
        for sweep, offset in zip(skew.sweeps, skew.offsets, strict=True):
            loop = loop_of(sweep)
            with build.before(sweep.ops[-1]):
                if loop is None:
                    lower = hoisted(sweep.position, self.loop)
                    upper = _add(lower, 1)
                else:
                    lower, upper, _ = controls(loop)
                step = _sub(walk.body(self.loop).arguments[0], self.loop.operands[0])
                first = _sub(position, _add(build.arith("muli", step, skew.per_step), offset))
                lower, upper = _max(lower, first), _min(upper, _add(first, count))
            if loop is None:
                with build.after(sweep.ops[-1]):
                    loop = build.each(lower, upper, 1, lambda _: None)
                with build.at_start(walk.body(loop)):
                    rewrite.move_here(*sweep.ops)
            restrict(loop, lower, upper)
