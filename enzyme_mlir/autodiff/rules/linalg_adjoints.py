"""The adjoint of a `linalg.generic`: the same loops, reading the seeds and adding to the inputs.

That works when the adjoint of one point of the loops needs no other point's: each output is visited
once, or is a sum, a maximum or a minimum. Any other generic is turned into `scf.for` loops first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.algebra import zero_like
from enzyme_mlir.autodiff.expansions.linalg_expansions import EXTREMES, as_loops
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.autodiff.rules.linalg_tangents import costly_results, name_elements
from enzyme_mlir.ir import build, linalg, rewrite, types, walk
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
            r.add(
                output.value, _if_unbeaten(seed, winners[position]) if position in winners else seed
            )


def _add_to(
    r: Reverse,
    primal: Generic,
    targets: Sequence[_Target],
    seeds: dict[int, ir.Value],
    winners: dict[int, ir.Value],
) -> None:
    """Build one generic that adds to the adjoints of `targets`."""
    known = costly_results(primal)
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
        given, won, elements, results, totals = name_elements(
            arguments,
            *map(list, (seeds, winners, range(len(primal.operands)), known, range(len(targets)))),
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
        r.add(
            value,
            build.value("tensor.extract", [adjoint], value.type) if place is None else adjoint,
        )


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
        stays = build.arith(
            "ori", build.cmpf("oeq", new, best), build.arith("andi", was_nan, is_nan)
        )
        return [build.select(stays, winner, numbers.current()), new]

    draft = linalg.create(primal.operands, [output.holding(nobody), output], body)
    return linalg.trim(draft, 1, primal.extent)[0]


def _if_unbeaten(seed: ir.Value, winners: ir.Value) -> ir.Value:
    def body(elements: list[ir.Value]) -> list[ir.Value]:
        unbeaten = build.cmpi("eq", elements[1], build.index(_NO_POINT))
        return [build.select(unbeaten, elements[0], zero_like(elements[0]))]

    return linalg.map_elements([seed, winners], [types.element(seed.type)], body)[0]
