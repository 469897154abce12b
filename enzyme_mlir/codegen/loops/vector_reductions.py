"""The generics on buffers whose innermost loop is a long reduction, on vectors.

| The accumulators                         | What becomes of a vector of terms                     |
| fold in any order, as a maximum does     | It is folded into a vector of partial results         |
| are sums of costly terms                 | It is added one term after the other                  |
| only compare and select, as an argmax    | It is skipped if no term would change an accumulator  |
| follow a maximum, as its adjoint's does  | So is a whole strip, whose maximum any thread finds   |
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.codegen import folds, generics, simd
from enzyme_mlir.codegen.loops import tiles
from enzyme_mlir.codegen.loops.tiles import Ivs
from enzyme_mlir.codegen.maths import elementary
from enzyme_mlir.codegen.parallel.tasks import INDEPENDENT
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.generic import Generic, ivs_read

_VECTOR_BITS = 1024
_STRIP = 4096
"""How many terms a vector of partial results takes in. Threads can share the strips."""
_MIN_ITERATIONS = 32
_SELECTING = folds.IDEMPOTENT | {"arith.cmpf", "arith.cmpi", "arith.select", "arith.xori"}
_KINDS = {"addf": "add", "addi": "add", "mulf": "mul", "muli": "mul"}
_KINDS |= {"andi": "and", "ori": "or", "xori": "xor"}


@dataclass(frozen=True)
class _Plan:
    carried: list[int]
    """The outputs that accumulate along the loop. The loop only writes the others."""
    combiners: list[ir.Operation]
    """The fold of each of those, or none at all if they select."""


@dataclass(frozen=True)
class _Leader:
    """A maximum or the like, whose old and new values alone decide if the other outputs change."""

    output: int
    fold: ir.Operation
    tests: list[ir.Operation]
    """The ops of the body that need nothing but those two values."""
    conditions: list[tuple[ir.Value, bool]]
    """For each other output, a result of those, and the outcome that leaves it as it is."""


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
        or not all(simd.is_packed(x.value.type) for x in op.operands)
        or any("div" in str(x.map) or "mod" in str(x.map) for x in op.operands)
        or not generics.is_scalar_arithmetic(op.body)
        or not all(x.name == "linalg.index" or behaviour.is_speculatable(x) for x in body)
        or any(x.value == y.value for x in op.inputs for y in op.outputs)
        or 0
        <= generics.iterations(op.op, lambda x, axis: types.shape(x.type)[axis])[inner]
        < _MIN_ITERATIONS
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


def _leader(op: Generic) -> _Leader | None:
    """Find the leader of a generic that only selects, if it has one."""
    body = walk.ops(op.body)[:-1]
    sources = {k: x for k, y in enumerate(op.yields) for x in body if y in list(x.results)}
    found = [k for k, x in sources.items() if x.name in folds.IDEMPOTENT]
    if len(found) != 1:
        return None
    fold, previous = sources[found[0]], op.previous[found[0]]
    running, varying, tests = set(op.previous), set(op.arguments) - {previous}, []
    for inner in body:
        if not running.isdisjoint(inner.operands):
            running.update(inner.results)
        if inner != fold and (inner.name == "linalg.index" or varying & set(inner.operands)):
            varying.update(inner.results)
        elif inner != fold:
            tests.append(inner)
    conditions = []
    for k, choice in sources.items():
        if choice.name == "arith.select":
            condition, *sides = choice.operands
            if condition not in varying and op.previous[k] in sides:
                conditions.append((condition, op.previous[k] == sides[0]))
    is_led = len(conditions) == len(op.yields) - 1 and running & set(fold.operands) == {previous}
    return _Leader(found[0], fold, tests, conditions) if is_led else None


def _fold_lanes(fold: ir.Operation, vector: ir.Value, total: ir.Value) -> ir.Value:
    name = fold.name.removeprefix("arith.")
    attributes = {"kind": ir.Attribute.parse(f"#vector.kind<{_KINDS.get(name, name)}>")}
    if "fastmath" in fold.attributes:
        attributes["fastmath"] = fold.attributes["fastmath"]
    return build.value("vector.reduction", [vector, total], total.type, attributes)


def _differ(olds: Sequence[ir.Value], news: Sequence[ir.Value]) -> ir.Value:
    """Build whether the bits of any pair differ."""
    changes = []
    for a, b in zip(olds, news, strict=True):
        if isinstance(types.element_or_self(a.type), ir.FloatType):
            bits = types.with_element(a.type, types.integer(simd.width(a.type)))
            a, b = (build.value("arith.bitcast", [x], bits) for x in (a, b))
        changes.append(build.cmpi("ne", a, b))
    return reduce(partial(build.arith, "ori"), changes)


class _Reduction:
    def __init__(self, op: Generic, plan: _Plan) -> None:
        self.op, self.plan, self.inner = op, plan, op.rank - 1
        self.iterations = generics.iterations(op.op, build.dim)
        self.places = [tiles.Operand.of(x.value, x.map) for x in op.operands]
        self.inputs, self.outputs = self.places[: len(op.inputs)], self.places[len(op.inputs) :]
        self.length = _VECTOR_BITS // max(32, *(simd.width(x.value.type) for x in op.operands))

    def build(self, ivs: Ivs | None = None) -> list[ir.Value]:
        outer = ivs or {}
        if (loop := len(outer)) < self.inner:
            build.for_loop(
                0, self.iterations[loop], [], lambda i, _: self.build({**outer, loop: i})
            )
            return []
        homes = [self.outputs[k].at(outer) for k in self.plan.carried]
        totals = [buffers.load(memory, [offset]) for memory, offset in homes]
        count = build.index(self.iterations[self.inner])
        whole = build.arith("andi", count, -self.length)
        combiners = self.plan.combiners
        if combiners:
            method = self._in_strips if all(map(folds.is_order_free, combiners)) else self._in_order
            totals = method(outer, whole, totals)
        elif not outer and (leader := _leader(self.op)) is not None:
            totals = self._by_length(leader, whole, totals)
        else:
            totals = self._skipping(outer, build.index(0), whole, totals)
        totals = self._scalars(outer, whole, count, totals)
        for total, (memory, offset) in zip(totals, homes, strict=True):
            buffers.write(total, memory, [offset])
        return []

    def _scalars(
        self, outer: Ivs, start: ir.Value, stop: ir.Value, totals: Sequence[ir.Value]
    ) -> list[ir.Value]:
        def step(iv: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
            at = {**outer, self.inner: iv}
            given = [buffers.load(*_split(x.at(at))) for x in self.inputs]
            known = {index.result: at[loop] for index, loop in ivs_read(self.op.body)}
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

    def _keep(self, yields: Sequence[ir.Value], at: Ivs, store: str) -> list[ir.Value]:
        """Store the outputs that are not carried, and return those that are."""
        for k, (value, place) in enumerate(zip(yields, self.outputs, strict=True)):
            if k not in self.plan.carried:
                build.op(store, [value, *place.at(at)])
        return [yields[k] for k in self.plan.carried]

    def _vectors(self, at: Ivs, totals: Sequence[ir.Value]) -> list[ir.Value]:
        """Run the body on a vector of each input, with these vectors as its accumulators."""
        given = []
        for place in self.inputs:
            type_ = simd.flat_vector(self.length, types.element(place.memory.type))
            if place.has_stride(self.inner, 0):
                given.append(simd.splat(buffers.load(*_split(place.at(at))), self.length))
            else:
                given.append(build.value("vector.load", place.at(at), type_))
        carried = dict(zip(self.plan.carried, totals, strict=True))
        given += [carried.get(k, totals[0]) for k in range(len(self.outputs))]
        ivs = [simd.splat(at[loop], self.length) for loop in range(self.op.rank)]
        ivs[-1] = build.arith("addi", ivs[-1], simd.index_vector(np.arange(self.length)))
        yields = generics.on_vectors(self.op.body, given, ivs, self.length)
        return self._keep(yields, at, "vector.store")

    def _neutrals(self, totals: Sequence[ir.Value]) -> list[ir.Value]:
        return [folds.neutral(*pair) for pair in zip(self.plan.combiners, totals, strict=True)]

    def _in_order(self, outer: Ivs, end: ir.Value, inits: list[ir.Value]) -> list[ir.Value]:
        """Add each vector of terms an iteration late, while the next one is being computed."""
        neutrals, count = [simd.splat(x, self.length) for x in self._neutrals(inits)], len(inits)

        def add(carries: Sequence[ir.Value]) -> list[ir.Value]:
            return list(map(_fold_lanes, self.plan.combiners, carries[count:], carries[:count]))

        def step(iv: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
            terms = self._vectors({**outer, self.inner: iv}, neutrals)
            return [*add(carries), *terms]

        return add(list(build.for_loop(0, end, [*inits, *neutrals], step, self.length).results))

    def _in_strips(self, outer: Ivs, end: ir.Value, inits: list[ir.Value]) -> list[ir.Value]:
        neutrals, combiners = self._neutrals(inits), self.plan.combiners

        def strip(start: ir.Value, totals: list[ir.Value]) -> list[ir.Value]:
            stop = build.arith("minsi", build.arith("addi", start, _STRIP), end)
            starts = [simd.splat(x, self.length) for x in neutrals]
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

    def _skipping(
        self, outer: Ivs, first: ir.Value, end: ir.Value, inits: list[ir.Value]
    ) -> list[ir.Value]:
        def step(start: ir.Value, totals: list[ir.Value]) -> list[ir.Value]:
            before = [simd.splat(total, self.length) for total in totals]
            after = self._vectors({**outer, self.inner: start}, before)
            kind = {"kind": ir.Attribute.parse("#vector.kind<or>")}
            changes = build.value(
                "vector.reduction", [_differ(before, after)], types.integer(1), kind
            )
            stop = build.arith("addi", start, self.length)
            replay = lambda: self._scalars(outer, start, stop, totals)  # noqa: E731
            return list(build.if_else(changes, replay, lambda: totals).results)

        return list(build.for_loop(first, end, inits, step, self.length).results)

    def _by_length(self, leader: _Leader, end: ir.Value, inits: list[ir.Value]) -> list[ir.Value]:
        choice = build.if_else(
            build.cmpi("sgt", end, build.index(_STRIP)),
            lambda: self._by_leader(leader, end, inits),
            lambda: self._skipping({}, build.index(0), end, inits),
        )
        return list(choice.results)

    def _by_leader(self, leader: _Leader, end: ir.Value, inits: list[ir.Value]) -> list[ir.Value]:
        """Fold the leader over each strip, on any thread. Then run the strips that change it."""
        fold, k = leader.fold, leader.output
        folded = buffers.allocate([build.arith("ceildivui", end, _STRIP)], inits[k].type)

        def bounds(strip: ir.Value) -> tuple[ir.Value, ir.Value]:
            start = build.arith("muli", strip, _STRIP)
            return start, build.arith("minsi", build.arith("addi", start, _STRIP), end)

        def survey(strip: ir.Value, _: list[ir.Value]) -> list[ir.Value]:
            starts = [simd.splat(x, self.length) for x in inits]

            def step(iv: ir.Value, part: list[ir.Value]) -> list[ir.Value]:
                return [self._vectors({0: iv}, [*starts[:k], *part, *starts[k + 1 :]])[k]]

            part = build.for_loop(*bounds(strip), [starts[k]], step, self.length).result
            buffers.write(_fold_lanes(fold, part, inits[k]), folded, [strip])
            return []

        def visit(strip: ir.Value, totals: list[ir.Value]) -> list[ir.Value]:
            best = build.value(fold.name, [totals[k], buffers.load(folded, [strip])])
            known = dict.fromkeys([self.op.previous[k], fold.result], totals[k])
            for op in leader.tests:
                rewrite.clone(op, known)
            changes = _differ([totals[k]], [best])
            for condition, keeps in leader.conditions:
                moves = build.arith("xori", known.get(condition, condition), int(keeps))
                changes = build.arith("ori", changes, moves)
            replay = lambda: self._skipping({}, *bounds(strip), totals)  # noqa: E731
            return list(build.if_else(changes, replay, lambda: totals).results)

        count = build.dim(folded, 0)
        build.for_loop(0, count, [], survey).attributes[INDEPENDENT] = ir.UnitAttr.get()
        results = build.for_loop(0, count, inits, visit).results
        buffers.free(folded)
        return list(results)


def _split(place: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
    return place[0], place[1:]
