"""The project's targets for speed, each judged on the figures of a run."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from benchmarks import nests, operators, plan, straight_line
from benchmarks.cells import Cell, Job
from benchmarks.problems import conv, lorenz96
from benchmarks.results import Results, Row

REGISTER_LANES = 8


@dataclass(frozen=True)
class Ratio:
    """The time of one cell over that of another."""

    over: Cell
    under: Cell
    scale: float = 1.0

    @property
    def value(self) -> float:
        return self.scale * self.over.seconds / self.under.seconds


@dataclass(frozen=True)
class Target:
    """A bound on each of some ratios, or on their geometric mean."""

    claim: str
    ratios: Mapping[str, Ratio]
    bound: float
    is_floor: bool = False
    """Whether the ratios are a peer's time over ours, and must not fall below the bound."""
    is_mean: bool = False

    @property
    def _values(self) -> dict[str, float]:
        return {name: x.value for name, x in self.ratios.items() if not math.isnan(x.value)}

    @property
    def _our_failures(self) -> list[str]:
        """A failure of ours misses the target. One of a peer only leaves a ratio out."""
        ours = {name: x.under if self.is_floor else x.over for name, x in self.ratios.items()}
        return [name for name, cell in ours.items() if cell.failure]

    def _holds(self, value: float) -> bool:
        return value >= self.bound if self.is_floor else value <= self.bound

    @property
    def verdict(self) -> str:
        values = list(self._values.values())
        if self._our_failures:
            return "missed"
        if not values:
            return "not measured"
        judged = [statistics.geometric_mean(values)] if self.is_mean else values
        return "met" if all(map(self._holds, judged)) else "missed"

    @property
    def figure(self) -> str:
        """The mean, or the worst ratio and how many miss."""
        values = self._values
        if self._our_failures:
            return f"failed {', '.join(self._our_failures)}".rstrip()
        if not values:
            return ""
        if self.is_mean:
            return f"{statistics.geometric_mean(values.values()):.2f} over {len(values)} rows"
        worst = (min if self.is_floor else max)(values, key=values.__getitem__)
        misses = sum(not self._holds(value) for value in values.values())
        where = f" at {worst}" if len(self.ratios) > 1 else ""
        count = f"; {misses} of {len(values)} miss" if misses and len(values) > 1 else ""
        return f"{values[worst]:.2f}{where}{count}"


def per_lane(results: Results, mode: str, width: int) -> Ratio:
    """The time for each register of lanes at `width`, over that at width 8."""
    wide, eight = (results.cell(plan.WIDTHS, plan.width_job(mode, n)) for n in (width, 8))
    return Ratio(wide, eight, 1 / math.ceil(width / REGISTER_LANES))


def call_overheads(results: Results) -> dict[str, Ratio]:
    return {
        kind: Ratio(
            results.cell(plan.CALLS, Job(case, "tiny", "ours")),
            results.cell(plan.CALLS, Job(case, "tiny", "xla")),
        )
        for kind, case in plan.CALL_CASES.items()
    }


def operator_cost(results: Results, size: str, allowance: float = 0.0) -> Ratio:
    """The time of an operator, over that of its baseline and `allowance` seconds more."""
    operator, baseline = (results.cell(operators.CASE, job) for job in operators.jobs(size))
    return Ratio(operator, replace(baseline, seconds=baseline.seconds + allowance))


def expansion(results: Results, size: str, contender: str = "our_passes") -> Cell:
    return results.cell(straight_line.CASE, Job(straight_line.CASE, size, contender))


class NestCost(NamedTuple):
    gradient: Ratio
    """Over the C primal, as is `primal`."""
    primal: Ratio
    first_call: Ratio
    """From the source to the first gradient, over one second."""


def nest_costs(results: Results, set_name: str) -> dict[str, NestCost]:
    """Return the costs of those nests of a set that were run."""
    costs = {}
    for name in (nest.name for nest in nests.SETS[set_name] if nest.name in results.groups):
        gradient, primal, c = (results.cell(name, job) for job in nests.jobs(name))
        first_call = replace(gradient, seconds=gradient.compile_seconds + gradient.seconds)
        costs[name] = NestCost(
            Ratio(gradient, c), Ratio(primal, c), Ratio(first_call, Cell(seconds=1.0))
        )
    return costs


def _nest_targets(results: Results, set_name: str) -> Iterator[Target]:
    costs, title = nest_costs(results, set_name).items(), f"Nests, {set_name}"
    gradients = {name: x.gradient for name, x in costs}
    yield Target(f"{title}: gradient / C, geometric mean", gradients, 2.5, is_mean=True)
    yield Target(f"{title}: gradient / C, each", gradients, 5)
    yield Target(f"{title}: primal / C, each", {name: x.primal for name, x in costs}, 1.2)
    yield Target(f"{title}: first call / 1 s, each", {name: x.first_call for name, x in costs}, 2)


def targets(results: Results) -> Iterator[Target]:
    def each(ratio: Callable[[Row], Ratio], case: str | None = None) -> dict[str, Ratio]:
        return {row.title: ratio(row) for row in results.rows() if case in (None, row.case)}

    def against_jax(row: Row) -> Ratio:
        return Ratio(row.jax, row.ours)

    jobs = plan.width_job("forward", 8), plan.BY_HAND_JOB
    generated, by_hand = (results.cell(plan.WIDTHS, job) for job in jobs)
    yield Target("Width 8 forward / the tangent by hand", {"": Ratio(generated, by_hand)}, 1.25)
    forward, reverse = (each(against_jax, x.name) for x in (lorenz96.FORWARD, lorenz96.REVERSE))
    yield Target("jax.jacfwd / width 8 forward", forward, 10, is_floor=True)
    yield Target("jax.jacrev / width 8 reverse", reverse, 5, is_floor=True)
    lanes = {f"{mode} {n}": per_lane(results, mode, n) for mode, n in lorenz96.AT_WIDTH}
    yield Target("Widths 3, 28, 64 / width 8, per padded lane", lanes, 1.1)

    costs = each(lambda row: Ratio(row.ours, row.primal))
    yield Target("Derivative / primal, each", costs, 4)
    yield Target("Derivative / primal, geometric mean", costs, 2.5, is_mean=True)
    yield Target("Primal / C++, each", each(lambda row: Ratio(row.primal, row.cpp)), 1.2)
    yield Target("JAX / ours, geometric mean", each(against_jax), 3, is_floor=True, is_mean=True)
    yield Target("JAX / ours, each", each(against_jax), 0.8, is_floor=True)
    layer = each(against_jax, conv.CASE.name)
    yield Target("JAX / ours, a convolution layer's gradient", layer, 1, is_floor=True)
    engine = each(lambda row: Ratio(row.enzyme, row.ours))
    yield Target("Enzyme LLVM / ours, each", engine, 1, is_floor=True)

    small, large = (expansion(results, size) for size in plan.SIZES)
    upstream = Ratio(expansion(results, "small", "upstream_passes"), small)
    yield Target("Expanding 10,000 ops: upstream / ours", {"": upstream}, 1, is_floor=True)
    yield Target("Expanding 100,000 ops / 10,000 ops", {"": Ratio(large, small)}, 12)
    yield Target("Overhead of a call / that of jax.jit", call_overheads(results), 2)

    for claim, cost, bound in (
        ("gradient of 3 / (a request by hand + 2 µs)", operator_cost(results, "tiny", 2e-6), 1),
        ("gradient of 10,000 / a request by hand", operator_cost(results, "small"), 1.1),
        ("Tridiagonal jacobian of 100,000 / its primal", operator_cost(results, "large"), 10),
    ):
        yield Target(claim, {"": cost}, bound)

    for set_name in nests.SETS:
        yield from _nest_targets(results, set_name)
