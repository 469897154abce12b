"""The tangent, the adjoint and the batched form of a `linalg.generic`. Each is a generic again.

The adjoint has the same loops, reading the seeds and adding to the inputs. That works when the
adjoint of one point of the loops needs no other point's: each output is visited once, or is a sum,
a maximum or a minimum. Any other generic is turned into `scf.for` loops first.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.algebra import zero_like
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.expansions.arith_expansions import EXTREMES
from enzyme_mlir.autodiff.expansions.linalg_expansions import as_loops
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.ir import buffers, build, linalg, rewrite, types, walk
from enzyme_mlir.ir.linalg import Generic, Operand

_ADDENDS = {
    "arith.addf": (0, 1),
    "arith.subf": (0,),
    "complex.add": (0, 1),
    "complex.sub": (0,),
    "math.fma": (2,),
    "vector.fma": (2,),
}
"""The operands that an op passes on with a factor of one."""

_NO_POINT = -1
"""The winner of a maximum or minimum whose initial value was never beaten."""


def _name_elements(elements: list[ir.Value], *groups: Iterable[int]) -> list[dict[int, ir.Value]]:
    """Deal the arguments of a body out to groups of keys, in order."""
    remaining = iter(elements)
    return [{key: next(remaining) for key in group} for group in groups]


def _costly_results(primal: Generic) -> dict[int, Operand]:
    """Return, by position, the results that a derivative had better read than compute again."""
    return {
        position: output.holding(primal.op.results[position])
        for position, output in enumerate(primal.outputs)
        if output.is_visited_once
        and (op := walk.definer(primal.yields[position])) is not None
        and op.block == primal.body
        and behaviour.dialect(op.name) == "math"
    }


@Forward.rules(linalg.GENERIC)
def _forward(f: Forward, op: ir.Operation) -> None:
    """Offer the tangent every primal operand, and trim what it does not use.

    A reduction whose tangent depends on the running value keeps a scratch copy of that output.
    """
    primal = Generic(op)
    first, known = len(primal.inputs), _costly_results(primal)
    carried = [i for i, x in enumerate(primal.outputs, first) if not x.is_visited_once]
    read = [i for i in range(len(primal.operands)) if i not in carried]
    shadows = {i: x for i in read if (x := f.shadow(primal.operands[i].value)) is not None}
    wanted = [
        i
        for i, result in enumerate(op.results, first)
        if f.has_shadow(result) or (i in carried and f.has_shadow(primal.arguments[i]))
    ]
    if not wanted:
        return
    inputs = [primal.operands[i] for i in read]
    inputs += [primal.operands[i].holding(shadow) for i, shadow in shadows.items()]
    inputs += known.values()
    outputs = [
        x.holding(f.dense(x.value)) if i in carried else x.blank()
        for i, x in enumerate(primal.operands)
        if i in wanted
    ]
    outputs += [primal.operands[i] for i in carried]

    def body(arguments: list[ir.Value]) -> list[ir.Value]:
        elements, tangents, results, sums, scratch = _name_elements(
            arguments, read, shadows, known, wanted, carried
        )
        elements.update(scratch)
        tangents.update((i, sums[i]) for i in carried if i in sums)
        order = range(len(primal.operands))
        values, _ = f.inline(primal.body, [elements[i] for i in order], [*map(tangents.get, order)])
        yields = [f.dense(values[i - first]) for i in wanted]
        yields += [values[i - first] for i in carried]
        for position, result in results.items():
            values[position].replace_all_uses_with(result)
        return yields

    draft = linalg.create(inputs, outputs, body)
    f.forget(draft)
    for i, shadow in zip(wanted, linalg.trim(draft, len(wanted), primal.extent), strict=True):
        f.set_shadow(op.results[i - first], shadow)


class _Reductions:
    """How the outputs of a body without regions depend on the running values."""

    def __init__(self, primal: Generic) -> None:
        self.primal = primal
        pairs = zip(primal.outputs, primal.previous, strict=True)
        self.running = {previous for output, previous in pairs if not output.is_visited_once}
        for op in walk.ops(primal.body):
            if not self.running.isdisjoint(op.operands):
                self.running.update(op.results)

    def is_simple(self, position: int) -> bool:
        yielded = self.primal.yields[position]
        if self.primal.outputs[position].is_visited_once:
            return yielded not in self.running
        return self.is_extreme(position) or self._adds_to(self.primal.previous[position], yielded)

    def is_extreme(self, position: int) -> bool:
        op, previous = walk.definer(self.primal.yields[position]), self.primal.previous[position]
        return (
            op is not None
            and op.name in EXTREMES
            and isinstance(previous.type, ir.FloatType)
            and op.operands[0] == previous
            and previous in self.running
            and op.operands[1] not in self.running
        )

    def _adds_to(self, previous: ir.Value, total: ir.Value) -> bool:
        """Whether `total` is `previous` plus something that depends on no running value."""
        op = walk.definer(total)
        if op is None:
            return total == previous
        running = [i for i, operand in enumerate(op.operands) if operand in self.running]
        if op.name == "arith.select":
            fits = running == [1, 2]
        else:
            fits = len(running) == 1 and running[0] in _ADDENDS.get(op.name, ())
        return fits and all(self._adds_to(previous, op.operands[i]) for i in running)


@registry.before_reverse(linalg.GENERIC)
def _prepare(op: ir.Operation) -> None:
    primal = Generic(op)
    real = [i for i, x in enumerate(primal.yields) if types.is_differentiable(x.type)]
    gathers = any(
        types.is_tensor(x.type) and types.is_differentiable(x.type) for x in walk.captured(op)
    )
    branches = any(len(inner.regions) for inner in walk.ops(primal.body))
    if real and (gathers or branches or not all(map(_Reductions(primal).is_simple, real))):
        rewrite.replace(op, as_loops(primal))


class _Target(NamedTuple):
    """A value to whose adjoint the loops add: an operand, or a captured scalar."""

    operand: Operand
    position: int | None


@Reverse.rules(linalg.GENERIC)
def _reverse(r: Reverse, op: ir.Operation) -> None:
    primal = Generic(op)
    first, reductions = len(primal.inputs), _Reductions(primal)
    seeds = {i: seed for i, result in enumerate(op.results) if (seed := r.take(result)) is not None}
    winners = {i: _winners(primal, i) for i in seeds if reductions.is_extreme(i)}
    targets = [
        _Target(operand, i)
        for i, operand in enumerate(primal.operands)
        if r.is_active(primal.arguments[i]) and r.is_active(operand.value)
        if i < first or operand.is_visited_once
    ]
    nowhere = linalg.projection(primal.rank, [])
    targets += [_Target(Operand(x, nowhere), None) for x in walk.captured(op) if r.is_active(x)]
    # Targets that the same loops sum into share a generic, and so what it recomputes.
    groups: dict[object, list[_Target]] = {}
    for target in targets:
        key = frozenset(target.operand.axes) if target.operand.is_covered else target.position
        groups.setdefault(key, []).append(target)
    for group in groups.values():
        _add_to(r, primal, group, seeds, winners)
    for position, seed in seeds.items():
        output = primal.outputs[position]
        if not output.is_visited_once and r.is_active(output.value):
            share = _if_unbeaten(seed, winners[position]) if position in winners else seed
            r.add(output.value, share)


def _add_to(
    r: Reverse,
    primal: Generic,
    targets: Sequence[_Target],
    seeds: dict[int, ir.Value],
    winners: dict[int, ir.Value],
) -> None:
    """Build one generic that adds to the adjoints of `targets`."""
    known = _costly_results(primal)
    inputs = [primal.outputs[i].holding(x) for i, x in (*seeds.items(), *winners.items())]
    inputs += [*primal.operands, *known.values()]
    numbers = {position: _PointNumbers(primal, position) for position in winners}
    # The body sees only its own share of a captured scalar's adjoint.
    outside = {x: r.take(x) for x in walk.captured(primal.op) if r.is_active(x)}
    sums = [_running_sum(r, target) for target in targets]
    outputs = [
        target.operand.blank() if total is None else target.operand.holding(total)
        for target, total in zip(targets, sums, strict=True)
    ]

    def body(arguments: list[ir.Value]) -> list[ir.Value]:
        given, won, elements, results, totals = _name_elements(
            arguments, seeds, winners, range(len(primal.operands)), known, range(len(targets))
        )
        copies, values = r.copy_block(primal.body, list(elements.values()))
        for position, seed in given.items():
            if position in won:
                wins = build.cmpi("eq", won[position], numbers[position].current())
                r.add(values[position].owner.operands[1], build.select(wins, seed, zero_like(seed)))
            else:
                r.add(values[position], seed)
        r.undo(copies)
        shares = {x: r.take(x) for x in outside}
        yields = []
        for (operand, place), total, element in zip(targets, sums, totals.values(), strict=True):
            term = shares[operand.value] if place is None else r.take(elements[place])
            term = r.algebra.total([None if total is None else element, term])
            yields.append(zero_like(element) if term is None else term)
        for position, result in results.items():
            values[position].replace_all_uses_with(result)
        return yields

    draft = linalg.create(inputs, outputs, body)
    r.forget(draft)
    adjoints = linalg.trim(draft, len(targets), primal.extent)
    r.add_all(list(outside), list(outside.values()))
    for ((value, _), place), adjoint in zip(targets, adjoints, strict=True):
        r.add(value, buffers.load(adjoint, []) if place is None else adjoint)


def _running_sum(r: Reverse, target: _Target) -> ir.Value | None:
    """Return the tensor to add to, or None where each element can simply be set."""
    value = target.operand.value
    if target.position is None:
        return build.splat(zero_like(value), [])
    return r.take(value) if target.operand.is_visited_once else r.take_dense(value)


class _PointNumbers:
    """Tells apart the points of the loops that write the same element of one output."""

    def __init__(self, primal: Generic, position: int) -> None:
        fixed = primal.outputs[position].axes
        self._extents = {x: primal.extent(x) for x in range(primal.rank) if x not in fixed}

    def current(self) -> ir.Value:
        number = build.index(0)
        for loop, extent in self._extents.items():
            number = build.arith("addi", build.arith("muli", number, extent), linalg.iv(loop))
        return number


def _winners(primal: Generic, position: int) -> ir.Value:
    """Run a maximum or minimum again, and return the first point that reached it in each element.

    Comparing with the primal's result would not do: a recomputed term may round differently.
    """
    output, numbers = primal.outputs[position], _PointNumbers(primal, position)
    nobody = build.splat(build.index(_NO_POINT), build.dims(output.value))

    def body(arguments: list[ir.Value]) -> list[ir.Value]:
        *elements, winner, best = arguments
        elements[len(primal.inputs) + position] = best
        new = rewrite.clone_block(primal.body, elements)[position]
        was_nan, is_nan = (build.cmpf("uno", x, x) for x in (best, new))
        is_equal = build.cmpf("oeq", new, best)
        stays = build.arith("ori", is_equal, build.arith("andi", was_nan, is_nan))
        return [build.select(stays, winner, numbers.current()), new]

    draft = linalg.create(primal.operands, [output.holding(nobody), output], body)
    return linalg.trim(draft, 1, primal.extent)[0]


def _if_unbeaten(seed: ir.Value, winners: ir.Value) -> ir.Value:
    def body(elements: list[ir.Value]) -> list[ir.Value]:
        unbeaten = build.cmpi("eq", elements[1], _NO_POINT)
        return [build.select(unbeaten, elements[0], zero_like(elements[0]))]

    return linalg.map_elements([seed, winners], [types.element(seed.type)], body)[0]


def _under_lanes(operand: Operand, has_lanes: bool) -> Operand:
    """Return `operand` for loops that have a new first one, over the lanes."""
    count = operand.map.n_dims
    indices: list[ir.AffineExpr] = [ir.AffineExpr.get_dim(0)] * has_lanes
    indices += [index.shift_dims(count, 1) for index in operand.map.results]
    return Operand(operand.value, ir.AffineMap.get(count + 1, 0, indices))


@Batch.rules(linalg.GENERIC)
def _batch(b: Batch, op: ir.Operation) -> None:
    """Add a loop over the lanes. The body still sees one lane, whatever it does with it."""
    old = Generic(op)
    captured = [value for value in walk.captured(op) if b.has_lanes(value)]
    scalars = [value for value in captured if not types.is_tensor(b.single_type(value))]
    inputs = [Operand(value, linalg.projection(old.rank + 1, [0])) for value in scalars]
    inputs += [_under_lanes(x, b.has_lanes(x.value)) for x in old.inputs]
    outputs = [_under_lanes(x.holding(b.widen(x.value)), True) for x in old.outputs]
    for index, loop in linalg.ivs_read(old.body):
        index.attributes["dim"] = build.i64(loop + 1)

    slices: rewrite.ValueMap = {}

    def body(elements: list[ir.Value]) -> list[ir.Value]:
        for tensor in captured:
            if tensor not in scalars:
                slices[tensor] = buffers.lane(tensor, linalg.iv(0), b.single_type(tensor))
        values = slices | dict(zip(scalars, elements, strict=False))
        return rewrite.clone_block(old.body, elements[len(scalars) :], values)

    made = linalg.create(inputs, outputs, body)
    for lane in slices.values():
        _extract_directly(lane)
    b.replace(op, list(made.results))


def _extract_directly(lane: ir.Value) -> None:
    """Have what takes an element from one lane of a tensor take it from the tensor itself."""
    source, position = list(lane.owner.operands)[:2]
    for user in walk.users(lane):
        if user.name == "tensor.extract":
            rewrite.rebuild(user, [source, position, *list(user.operands)[1:]])
