"""The project's targets for speed, each judged on the figures of a run."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from benchmarks import nests, operators, plan, straight_line
from benchmarks.cells import Cell, Job
from benchmarks.problems import conv, lorenz96
from benchmarks.results import Results, Row

REGISTER_LANES = 8
FACTORIZATIONS = ("elimination", "cholesky")


@dataclass(frozen=True)
class Ratio:
    """The time of one cell over that of another, or some other figure of theirs."""

    over: Cell
    under: Cell
    scale: float = 1.0
    figure: str = "seconds"

    @property
    def value(self) -> float:
        return self.scale * getattr(self.over, self.figure) / getattr(self.under, self.figure)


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


def peer_over_ours(results: Results, part: str) -> dict[str, Ratio]:
    """Return the ratios that were measured in one of `plan.PAIRS`."""
    return {
        title: Ratio(results.cell(title, peer), results.cell(title, ours))
        for title, (ours, peer) in plan.PAIRS[part].items()
        if title in results.groups
    }


class NestCost(NamedTuple):
    gradient: Ratio
    """Over the C primal, as is `primal`."""
    primal: Ratio
    enzyme: Ratio
    """Its gradient over ours."""
    wide_tangent: Ratio
    """Over as many single runs, as is `wide_gradient`."""
    wide_gradient: Ratio
    tape: Ratio
    """The memory that the gradient takes, over that of the nest's arrays of reals."""
    first_call: Ratio
    """From the source to the first gradient, over one second."""


def nest_cost(results: Results, name: str) -> NestCost:
    jobs, cell = nests.jobs(name), partial(results.cell, name)
    gradient = cell(jobs.gradient)
    first_call = replace(gradient, seconds=gradient.compile_seconds + gradient.seconds)
    return NestCost(
        gradient=Ratio(gradient, cell(jobs.c)),
        primal=Ratio(cell(jobs.primal), cell(jobs.c)),
        enzyme=Ratio(cell(jobs.enzyme), gradient),
        wide_tangent=Ratio(cell(jobs.wide_tangent), cell(jobs.tangent), 1 / nests.WIDTH),
        wide_gradient=Ratio(cell(jobs.wide_gradient), gradient, 1 / nests.WIDTH),
        tape=Ratio(gradient, Cell(call_bytes=nests.input_bytes(name)), figure="call_bytes"),
        first_call=Ratio(first_call, Cell(seconds=1.0)),
    )


def nest_costs(results: Results, set_name: str) -> dict[str, NestCost]:
    """Return the costs of those nests of a set that were run."""
    names = (nest.name for nest in nests.SETS[set_name])
    return {name: nest_cost(results, name) for name in names if name in results.groups}


def _nest_targets(results: Results, set_name: str) -> Iterator[Target]:
    costs = nest_costs(results, set_name).items()

    def target(claim: str, column: str, bound: float, is_mean: bool = False) -> Target:
        ratios = {name: getattr(cost, column) for name, cost in costs}
        title = f"Nests, {set_name}: {claim}, {'geometric mean' if is_mean else 'each'}"
        return Target(title, ratios, bound, is_floor=column == "enzyme", is_mean=is_mean)

    yield target("gradient / C", "gradient", 2.5, is_mean=True)
    yield target("gradient / C", "gradient", 5)
    yield target("primal / C", "primal", 1.2)
    yield target("width 8 forward / 8 single runs", "wide_tangent", 0.5, is_mean=True)
    yield target("width 8 reverse / 8 single runs", "wide_gradient", 0.5, is_mean=True)
    yield target("Enzyme LLVM / ours", "enzyme", 2, is_mean=True)
    yield target("Enzyme LLVM / ours", "enzyme", 1)
    yield target("first call / 1 s", "first_call", 2)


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
    primals = each(lambda row: Ratio(row.primal_alone, row.cpp))
    yield Target("Primal / C++ on one core, each", primals, 1.2)
    yield Target("JAX / ours, geometric mean", each(against_jax), 3, is_floor=True, is_mean=True)
    yield Target("JAX / ours, each", each(against_jax), 0.8, is_floor=True)
    layer = each(against_jax, conv.CASE.name)
    yield Target("JAX / ours, a convolution layer's gradient", layer, 1, is_floor=True)
    engine = each(lambda row: Ratio(row.enzyme, row.ours_alone))
    yield Target("Enzyme LLVM / ours on one core, each", engine, 1, is_floor=True)

    products, convolutions = (peer_over_ours(results, part) for part in plan.PAIRS)
    yield Target("OpenBLAS / linalg.matmul and its gradient, each", products, 0.7, is_floor=True)
    yield Target(
        "JAX / the gradients of linalg's convolutions, each", convolutions, 1, is_floor=True
    )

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
    tapes = {name: nest_cost(results, name).tape for name in FACTORIZATIONS}
    yield Target("Tape of a factorization / its matrix, in bytes", tapes, 4)
