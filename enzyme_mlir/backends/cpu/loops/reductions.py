"""The generics on buffers whose innermost loop is a long reduction, on vectors.

| The accumulators                         | What becomes of a vector of terms                     |
| fold in any order, as a maximum does     | It is folded into a vector of partial results         |
| are sums of costly terms                 | It is added one term after the other                  |
| only compare and select, as an argmax    | It is skipped if no term would change an accumulator  |
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.backends.cpu import cells, folds, generic
from enzyme_mlir.backends.cpu.loops import tiles
from enzyme_mlir.backends.cpu.loops.tiles import Counters
from enzyme_mlir.backends.cpu.maths import elementary
from enzyme_mlir.backends.cpu.threads.tasks import INDEPENDENT
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.generic import Generic, counters_read

_VECTOR_BITS = 1024
_STRIP = 4096
"""How many terms a vector of partial results takes in. Threads can share the strips."""
_MIN_TRIPS = 32
_SELECTING = folds.IDEMPOTENT | {"arith.cmpf", "arith.cmpi", "arith.select", "arith.xori"}
_KINDS = {"addf": "add", "addi": "add", "mulf": "mul", "muli": "mul"}
_KINDS |= {"andi": "and", "ori": "or", "xori": "xor"}


@dataclass(frozen=True)
class _Plan:
    carried: list[int]
    """The outputs that accumulate along the loop. The loop only writes the others."""
    combiners: list[ir.Operation]
    """The fold of each of those, or none at all if they select."""


def vectorize(op: ir.Operation) -> list[ir.Value] | None:
    plan = _plan(Generic(op))
    if plan is None:
        return None
    _Reduction(Generic(op), plan).build()
    return []


def _plan(op: Generic) -> _Plan | None:
    body, inner = walk.ops(op.body)[:-1], op.rank - 1
    if (
        not any(op.reductions[-1:])
        or not all(types.is_memref(x.value.type) for x in op.operands)
        or not all(cells.is_packed(x.value.type) for x in op.operands)
        or any("div" in str(x.map) or "mod" in str(x.map) for x in op.operands)
        or not generic.is_scalar_arithmetic(op.body)
        or not all(x.name == "linalg.index" or behaviour.is_speculatable(x) for x in body)
        or any(x.value == y.value for x in op.inputs for y in op.outputs)
        or 0 <= generic.trips(op.op, lambda x, axis: types.shape(x.type)[axis])[inner] < _MIN_TRIPS
    ):
        return None
    steps = [tiles.static_stride(x.value, x.map, inner) for x in op.operands]
    carried = [k for k, step in enumerate(steps[len(op.inputs) :]) if step == 0]
    totals = [op.previous[k] for k in carried]
    is_read = any(walk.is_used(x) for x in op.previous if x not in totals)
    if not carried or is_read or not set(steps) <= {0, 1}:
        return None
    found = [_combiner(op, k) for k in carried]
    combiners = [x for x in found if x is not None]
    if len(combiners) < len(found):
        selects = len(carried) == len(op.outputs) and _only_select(body, totals)
        return _Plan(carried, []) if selects else None
    if any(x.name.removeprefix("math.") in elementary.NAMES for x in body):
        return _Plan(carried, combiners)
    # LLVM does as well with the rows of a sum that it may reorder.
    gains = op.rank == 1 or any(x.name in folds.IDEMPOTENT for x in combiners)
    return _Plan(carried, combiners) if gains and all(map(folds.is_order_free, combiners)) else None


def _combiner(op: Generic, output: int) -> ir.Operation | None:
    """Return the fold that updates an output, if nothing else sees its running value."""
    users = walk.users(op.previous[output])
    if len(users) != 1 or not folds.is_fold(users[0]) or users[0].result != op.yields[output]:
        return None
    return users[0] if len(walk.users(users[0].result)) == 1 else None


def _only_select(body: Sequence[ir.Operation], totals: Sequence[ir.Value]) -> bool:
    running = set(totals)
    for op in body:
        if not running.isdisjoint(op.operands):
            if op.name not in _SELECTING:
                return False
            running.update(op.results)
    return True


def _fold_lanes(fold: ir.Operation, vector: ir.Value, total: ir.Value) -> ir.Value:
    name = fold.name.removeprefix("arith.")
    attributes = {"kind": ir.Attribute.parse(f"#vector.kind<{_KINDS.get(name, name)}>")}
    if "fastmath" in fold.attributes:
        attributes["fastmath"] = fold.attributes["fastmath"]
    return build.value("vector.reduction", [vector, total], total.type, attributes)


def _differs(a: ir.Value, b: ir.Value) -> ir.Value:
    if isinstance(types.element(a.type), ir.FloatType):
        bits = types.with_element(a.type, types.integer(cells.width(a.type)))
        a, b = (build.value("arith.bitcast", [x], bits) for x in (a, b))
    return build.cmpi("ne", a, b)


class _Reduction:
    def __init__(self, op: Generic, plan: _Plan) -> None:
        self.op, self.plan, self.inner = op, plan, op.rank - 1
        self.trips = generic.trips(op.op, build.dim)
        self.places = [tiles.Operand.of(x.value, x.map) for x in op.operands]
        self.inputs, self.outputs = self.places[: len(op.inputs)], self.places[len(op.inputs) :]
        self.length = _VECTOR_BITS // max(32, *(cells.width(x.value.type) for x in op.operands))

    def build(self, counters: Counters | None = None) -> list[ir.Value]:
        outer = counters or {}
        if (loop := len(outer)) < self.inner:
            build.for_loop(0, self.trips[loop], [], lambda i, _: self.build({**outer, loop: i}))
            return []
        homes = [self.outputs[k].at(outer) for k in self.plan.carried]
        totals = [buffers.load(memory, [offset]) for memory, offset in homes]
        count = build.index(self.trips[self.inner])
        whole = build.arith("andi", count, -self.length)
        combiners = self.plan.combiners
        if combiners and all(map(folds.is_order_free, combiners)):
            totals = self._in_strips(outer, whole, totals)
        else:
            step = self._in_order if combiners else self._skipping
            inside = lambda i, carries: step({**outer, self.inner: i}, carries)  # noqa: E731
            totals = list(build.for_loop(0, whole, totals, inside, self.length).results)
        totals = self._scalars(outer, whole, count, totals)
        for total, (memory, offset) in zip(totals, homes, strict=True):
            buffers.write(total, memory, [offset])
        return []

    def _scalars(
        self, outer: Counters, start: ir.Value, stop: ir.Value, totals: Sequence[ir.Value]
    ) -> list[ir.Value]:
        def step(counter: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
            at = {**outer, self.inner: counter}
            given = [buffers.load(*_split(x.at(at))) for x in self.inputs]
            known = {index.result: at[loop] for index, loop in counters_read(self.op.body)}
            known |= dict(zip(self.op.arguments, given, strict=False))
            known |= dict(zip(self._previous, carries, strict=True))
            for op in walk.ops(self.op.body)[:-1]:
                if op.name != "linalg.index":
                    rewrite.clone(op, known)
            return self._keep([known.get(x, x) for x in self.op.yields], at, "memref.store")

        loop = build.for_loop(start, stop, totals, step)
        loop.attributes["loop_annotation"] = ir.Attribute.parse(
            "#llvm.loop_annotation<vectorize = <disable = true>, unroll = <disable = true>>"
        )
        return list(loop.results)

    @property
    def _previous(self) -> list[ir.Value]:
        return [self.op.previous[k] for k in self.plan.carried]

    def _keep(self, yields: Sequence[ir.Value], at: Counters, store: str) -> list[ir.Value]:
        """Store the outputs that are not carried, and return those that are."""
        for k, (value, place) in enumerate(zip(yields, self.outputs, strict=True)):
            if k not in self.plan.carried:
                build.op(store, [value, *place.at(at)])
        return [yields[k] for k in self.plan.carried]

    def _vectors(self, at: Counters, totals: Sequence[ir.Value]) -> list[ir.Value]:
        """Run the body on a vector of each input, with these vectors as its accumulators."""
        given = []
        for place in self.inputs:
            type_ = cells.flat_vector(self.length, types.cell(place.memory.type))
            if place.has_stride(self.inner, 0):
                given.append(cells.splat(buffers.load(*_split(place.at(at))), self.length))
            else:
                given.append(build.value("vector.load", place.at(at), type_))
        carried = dict(zip(self.plan.carried, totals, strict=True))
        given += [carried.get(k, totals[0]) for k in range(len(self.outputs))]
        counters = [cells.splat(at[loop], self.length) for loop in range(self.op.rank)]
        counters[-1] = build.arith("addi", counters[-1], cells.index_vector(np.arange(self.length)))
        yields = generic.on_vectors(self.op.body, given, counters, self.length)
        return self._keep(yields, at, "vector.store")

    def _neutrals(self, totals: Sequence[ir.Value]) -> list[ir.Value]:
        return [folds.neutral(*pair) for pair in zip(self.plan.combiners, totals, strict=True)]

    def _in_order(self, at: Counters, totals: list[ir.Value]) -> list[ir.Value]:
        terms = self._vectors(at, [cells.splat(x, self.length) for x in self._neutrals(totals)])
        return list(map(_fold_lanes, self.plan.combiners, terms, totals))

    def _in_strips(self, outer: Counters, end: ir.Value, inits: list[ir.Value]) -> list[ir.Value]:
        neutrals, combiners = self._neutrals(inits), self.plan.combiners

        def strip(start: ir.Value, totals: list[ir.Value]) -> list[ir.Value]:
            stop = build.arith("minsi", build.arith("addi", start, _STRIP), end)
            starts = [cells.splat(x, self.length) for x in neutrals]
            inside = lambda i, parts: self._vectors({**outer, self.inner: i}, parts)  # noqa: E731
            parts = build.for_loop(start, stop, starts, inside, self.length).results
            terms = zip(
                combiners, totals, map(_fold_lanes, combiners, parts, neutrals), strict=True
            )
            return [build.value(fold.name, [total, term]) for fold, total, term in terms]

        loop = build.for_loop(0, end, inits, strip, _STRIP)
        if not outer:
            loop.attributes[INDEPENDENT] = ir.UnitAttr.get()
        return list(loop.results)

    def _skipping(self, at: Counters, totals: list[ir.Value]) -> list[ir.Value]:
        before = [cells.splat(total, self.length) for total in totals]
        changes, *others = map(_differs, before, self._vectors(at, before))
        for other in others:
            changes = build.arith("ori", changes, other)
        kind = {"kind": ir.Attribute.parse("#vector.kind<or>")}
        any_changes = build.value("vector.reduction", [changes], types.integer(1), kind)
        start = at[self.inner]
        stop = build.arith("addi", start, self.length)
        replay = lambda: self._scalars(at, start, stop, totals)  # noqa: E731
        return list(build.if_else(any_changes, replay, lambda: totals).results)


def _split(place: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
    return place[0], place[1:]
