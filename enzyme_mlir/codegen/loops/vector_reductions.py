"""The generics on buffers whose innermost loop is a long reduction, on vectors.

                                      for i by 16:  parts = max(parts, x[i : i + 16])
    generic { m = max(m, x[i]) }  =>  m = max(m, vector.reduction parts)
                                      for the i that are left:  m = max(m, x[i])

| The accumulators                          | What becomes of a vector of terms                    |
| take terms in any order, as a maximum     | It is combined with a vector of partial results      |
| are sums of costly terms                  | It is added one term after the other                 |
| only compare and select, as an argmax     | It is skipped if no term would change an accumulator |

The last serves any search whose answer seldom changes: a position, a runner-up, a first match.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import reductions
from enzyme_mlir.analysis.reductions import Step
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.loops.linalg_loops import Access, Ivs, is_vectorizable, static_stride
from enzyme_mlir.codegen.maths import elementary
from enzyme_mlir.codegen.parallel.tasks import INDEPENDENT
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import build, linalg, remarks, rewrite, vectors, walk
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.ir.linalg import Generic
from enzyme_mlir.ir.loops import keep_as_built

_STRIP = 4096
"""How many terms a vector of partial results takes in. Threads can share the strips."""
_MIN_TRIP_COUNT = 32
_SELECTING = reductions.IDEMPOTENT | {"arith.cmpf", "arith.cmpi", "arith.select", "arith.xori"}


class _Plan(NamedTuple):
    carried: list[int]
    """The outputs that accumulate along the loop. The loop only writes the others."""
    steps: list[Step]
    """How each of those takes a term in, or none at all if they select."""

    @property
    def is_ordered(self) -> bool:
        return not all(step.is_reorderable for step in self.steps)


def vectorize(op: Generic, target: Target) -> bool:
    """Replace `op` by loops on vectors if it is of a kind that gains, and return whether it is."""
    if (plan := _plan(op)) is not None:
        with build.before(op.op):
            (reduction := _Reduction(op, plan, target)).build()
        how = ", with the terms taken in order" if plan.is_ordered else ""
        remarks.remark(op.op, f"vectorized {reduction.length} iterations at a time{how}")
        op.op.erase()
    return plan is not None


def _plan(op: Generic) -> _Plan | None:
    if not any(op.reductions[-1:]) or 0 <= op.static_trip_counts[-1] < _MIN_TRIP_COUNT:
        return None
    if not is_vectorizable(op) or any(x.value == y.value for x in op.inputs for y in op.outputs):
        return None
    strides = [static_stride(x, op.rank - 1) for x in op.operands]
    carried = [k for k, stride in enumerate(strides[len(op.inputs) :]) if stride == 0]
    is_read = any(walk.is_used(x) for k, x in enumerate(op.previous) if k not in carried)
    if not carried or is_read or not set(strides) <= {0, 1}:
        return None
    found = [Step.between(op.previous[k], op.yields[k]) for k in carried]
    plan = _Plan(carried, [step for step in found if step is not None])
    if len(plan.steps) < len(carried):
        return _Plan(carried, []) if len(carried) == len(op.outputs) and _only_selects(op) else None
    if any(x.name.removeprefix("math.") in elementary.NAMES for x in walk.ops(op.body)):
        return plan
    # LLVM does as well with the rows of a sum that it may reorder.
    gains = op.rank == 1 or any(step.kind.is_idempotent for step in plan.steps)
    return plan if gains and not plan.is_ordered else None


def _only_selects(op: Generic) -> bool:
    """Whether the body does nothing with what the outputs held but compare and choose."""
    running = set(op.previous)
    for inner in walk.ops(op.body)[:-1]:
        if not running.isdisjoint(inner.operands):
            if inner.name not in _SELECTING:
                return False
            running.update(inner.results)
    return True


def _take_in(step: Step, vector: ir.Value, total: ir.Value) -> ir.Value:
    """Build the reduction of `total` and then each element, in order unless `step` allows any."""
    flags = {name: x for name, x in walk.attributes(step.op).items() if name == "fastmath"}
    return vectors.reduce(step.kind.vector_kind, vector, total, flags)


class _Reduction:
    def __init__(self, op: Generic, plan: _Plan, target: Target) -> None:
        self.op, self.plan, self.inner = op, plan, op.rank - 1
        self.trip_counts = op.trip_counts(build.dim)
        self.inputs, self.outputs = [*map(Access.of, op.inputs)], [*map(Access.of, op.outputs)]
        bits = max(32, *(simd.width(x.value.type) for x in op.operands))
        # A vector is several registers, so that one can start while the others are under way.
        registers = 2 if target.vector_bits >= 8 * target.cache_line_bytes else 4
        self.length = registers * target.lanes(bits // 8)

    def build(self) -> None:
        build.loop_nest(self.trip_counts[:-1], [], lambda ivs, _: self._row(dict(enumerate(ivs))))

    def _row(self, outer: Ivs) -> list[ir.Value]:
        """Build the innermost loop: whole vectors, and then the terms that are left."""
        homes, count = [self.outputs[k] for k in self.plan.carried], self.trip_counts[-1]
        whole = build.arith("andi", count, -self.length)
        combine = self._in_order if self.plan.is_ordered else self._in_strips
        method = combine if self.plan.steps else self._skipping
        totals = method(outer, whole, [home.load(outer) for home in homes])
        for total, home in zip(self._scalars(outer, whole, count, totals), homes, strict=True):
            home.store(total, outer)
        return []

    def _scalars(
        self, outer: Ivs, start: ir.Value, stop: Extent, totals: Sequence[ir.Value]
    ) -> list[ir.Value]:
        def step(iv: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
            at = {**outer, self.inner: iv}
            known = {index.result: at[loop] for index, loop in linalg.ivs_read(self.op.body)}
            given = self._arguments([x.load(at) for x in self.inputs], carries)
            known |= dict(zip(self.op.arguments, given, strict=True))
            for op in walk.ops(self.op.body)[:-1]:
                if op.name != "linalg.index":
                    rewrite.clone(op, known)
            return self._keep([known.get(x, x) for x in self.op.yields], at)

        keep_as_built(loop := build.for_loop(start, stop, totals, step))
        return list(loop.results)

    def _arguments(self, inputs: Sequence[ir.Value], totals: Sequence[ir.Value]) -> list[ir.Value]:
        """Return those of the body. It does not read the outputs that are not carried."""
        carried = dict(zip(self.plan.carried, totals, strict=True))
        return [*inputs, *(carried.get(k, totals[0]) for k in range(len(self.outputs)))]

    def _keep(self, yields: Sequence[ir.Value], at: Ivs) -> list[ir.Value]:
        """Store the outputs that are not carried, and return those that are."""
        for k, (value, place) in enumerate(zip(yields, self.outputs, strict=True)):
            if k not in self.plan.carried:
                place.store(value, at)
        return [yields[k] for k in self.plan.carried]

    def _vectors(self, at: Ivs, totals: Sequence[ir.Value]) -> list[ir.Value]:
        """Run the body on a vector of each input, with these vectors as its accumulators."""
        inputs = [
            simd.splat(x.load(at), self.length)
            if x.has_stride(self.inner, 0)
            else simd.load(x.memory, [x.index(at)], self.length)
            for x in self.inputs
        ]
        *others, first = (at[loop] for loop in range(self.op.rank))
        ivs = [*self._splats(others), simd.ramp(first, self.length)]
        yields = simd.on_vectors(self.op.body, self._arguments(inputs, totals), ivs, self.length)
        return self._keep(yields, at)

    def _splats(self, scalars: Sequence[ir.Value]) -> list[ir.Value]:
        return [simd.splat(x, self.length) for x in scalars]

    def _starts(self, inits: Sequence[ir.Value]) -> list[ir.Value]:
        return [step.kind.partial_start(x) for step, x in zip(self.plan.steps, inits, strict=True)]

    def _in_order(self, outer: Ivs, end: ir.Value, inits: list[ir.Value]) -> list[ir.Value]:
        """Add each vector of terms an iteration late, while the next one is being computed."""
        starts, count = self._splats(self._starts(inits)), len(inits)

        def add(carries: Sequence[ir.Value]) -> list[ir.Value]:
            return list(map(_take_in, self.plan.steps, carries[count:], carries[:count]))

        def step(iv: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
            terms = self._vectors({**outer, self.inner: iv}, starts)
            return [*add(carries), *terms]

        return add(list(build.for_loop(0, end, [*inits, *starts], step, self.length).results))

    def _in_strips(self, outer: Ivs, end: ir.Value, inits: list[ir.Value]) -> list[ir.Value]:
        starts, steps = self._starts(inits), self.plan.steps

        def strip(first: ir.Value, totals: list[ir.Value]) -> list[ir.Value]:
            stop = build.arith("minsi", build.arith("addi", first, _STRIP), end)
            inside = lambda i, parts: self._vectors({**outer, self.inner: i}, parts)  # noqa: E731
            parts = build.for_loop(first, stop, self._splats(starts), inside, self.length).results
            terms = zip(steps, totals, map(_take_in, steps, parts, starts), strict=True)
            return [step.kind.apply(total, term) for step, total, term in terms]

        loop = build.for_loop(0, end, inits, strip, _STRIP)
        if not outer:
            loop.attributes[INDEPENDENT] = ir.UnitAttr.get()
        return list(loop.results)

    def _skipping(self, outer: Ivs, end: ir.Value, inits: list[ir.Value]) -> list[ir.Value]:
        def step(start: ir.Value, totals: list[ir.Value]) -> list[ir.Value]:
            before = self._splats(totals)
            after = self._vectors({**outer, self.inner: start}, before)
            changed = reduce(partial(build.arith, "ori"), map(simd.differ, before, after))
            changes = vectors.reduce("or", changed)
            stop = build.arith("addi", start, self.length)
            replay = lambda: self._scalars(outer, start, stop, totals)  # noqa: E731
            return list(build.if_else(changes, replay, lambda: totals).results)

        return list(build.for_loop(0, end, inits, step, self.length).results)
