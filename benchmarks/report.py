"""The results of a run as tables, in plain text or in Markdown."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchmarks import growth, nests, operators, plan, straight_line, targets
from benchmarks.cells import Cell
from benchmarks.problems import CASES, lorenz96
from benchmarks.results import Results, Row
from benchmarks.targets import Ratio

_CONTENDERS = {
    "ours": "enzyme-mlir",
    "our_growth": "enzyme-mlir",
    "our_nests": "enzyme-mlir",
    "our_operators": "enzyme-mlir",
    "our_passes": "enzyme-mlir",
    "c_nests": "C",
    "cpp": "C++",
    "xla": "JAX",
    "enzyme_llvm": "Enzyme LLVM",
    "enzyme_nests": "Enzyme LLVM",
    "openblas": "OpenBLAS",
    "upstream_passes": "upstream",
}


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    words: int = 1
    """How many columns, from the left, hold words. The others hold figures."""


def duration(cell: Cell) -> str:
    if math.isnan(cell.seconds):
        return "failed" if cell.failure else "-"
    unit, scale = next((x for x in (("s", 1), ("ms", 1e-3)) if cell.seconds >= x[1]), ("µs", 1e-6))
    return f"{figure(cell.seconds / scale)} {unit}"


def figure(value: float) -> str:
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def _ratio(ratio: Ratio) -> str:
    if ratio.over.failure or ratio.under.failure:
        return "failed"
    return "-" if math.isnan(ratio.value) else figure(ratio.value)


def _mean(ratios: Sequence[Ratio]) -> str:
    """As in the targets, a ratio that was not measured is left out."""
    values = [x.value for x in ratios if not math.isnan(x.value)]
    if not values or min(values) <= 0:
        return "-"
    count = f" ({len(values)} of {len(ratios)})" if len(values) < len(ratios) else ""
    return figure(statistics.geometric_mean(values)) + count


def _of_each(row: Row, value: Callable[[Cell], float], digits: int) -> str:
    values = map(value, (row.ours, row.jax, row.enzyme))
    return " / ".join("-" if math.isnan(x) else f"{x:.{digits}f}" for x in values)


def _suite_ratios(row: Row) -> tuple[Ratio, ...]:
    return (
        *(Ratio(row.jax, row.ours), Ratio(row.ours, row.primal)),
        *(Ratio(row.enzyme, row.ours_alone), Ratio(row.ours_alone, row.primal_alone)),
        Ratio(row.primal_alone, row.cpp),
    )


def _suite(results: Results) -> Table:
    header = (
        *("Case", "Size", "Derivative", "Derivative¹", "JAX / ours", "Derivative / primal"),
        *("Enzyme / ours¹", "Derivative / primal¹", "Primal / C++¹", "Compile, s", "Peak, MB"),
    )
    rows = list(results.rows())
    lines = [
        (
            row.case,
            " ".join(f"{name}={n:,}" for name, n in CASES[row.case].sizes[row.size].items()),
            duration(row.ours),
            duration(row.ours_alone),
            *map(_ratio, _suite_ratios(row)),
            _of_each(row, lambda cell: cell.compile_seconds, 1),
            _of_each(row, lambda cell: cell.peak_bytes / 1e6, 0),
        )
        for row in rows
    ]
    others = [row for row in rows if not row.is_lorenz96]
    for name, some in (("all rows", rows), ("without Lorenz-96", others if others != rows else [])):
        if len(some) > 1:
            means = map(_mean, zip(*map(_suite_ratios, some), strict=True))
            lines.append(("geometric mean", name, "", "", *means, "", ""))
    title = (
        "The suite, on all cores and on one (¹)."
        " Compile time and peak memory are ours / JAX's / Enzyme LLVM's"
    )
    return Table(title, header, lines, words=2)


def _pairs(results: Results, part: str, title: str, peer: str) -> Table:
    ratios = targets.peer_over_ours(results, part).items()
    rows = [(name, duration(x.under), duration(x.over), _ratio(x)) for name, x in ratios]
    return Table(title, ("Case", "Ours", peer, f"{peer} / ours"), rows)


def _widths(results: Results) -> Table:
    rows = [("forward, by hand", "8", duration(results.cell(plan.WIDTHS, plan.BY_HAND_JOB)), "-")]
    for mode in lorenz96.MODES:
        for width in sorted((8, *lorenz96.WIDTHS)):
            ratio = targets.per_lane(results, mode, width)
            rows.append((mode, str(width), duration(ratio.over), _ratio(ratio)))
    return Table("Lorenz-96 by width", ("Mode", "Width", "Time", "Per padded lane / width 8"), rows)


def _calls(results: Results) -> Table:
    overheads = targets.call_overheads(results).items()
    rows = [(kind, duration(x.over), duration(x.under), _ratio(x)) for kind, x in overheads]
    return Table("The overhead of a call", ("Arguments", "Ours", "jax.jit", "Ours / JAX"), rows)


def _operators(results: Results) -> Table:
    costs = [(row, targets.operator_cost(results, size)) for size, row in operators.ROWS.items()]
    rows = [
        (row.title, f"{row.length:,}", duration(x.over), duration(x.under), _ratio(x))
        for row, x in costs
    ]
    return Table("Operators", ("Call", "Elements", "Operator", "Baseline", "Ratio"), rows)


def _expansions(results: Results) -> Table:
    rows = [
        (
            f"{straight_line.SIZES[size]:,}",
            *(
                duration(targets.expansion(results, size, x))
                for x in ("our_passes", "upstream_passes")
            ),
        )
        for size in plan.SIZES
    ]
    return Table("Expanding a reverse request", ("Ops", "Ours", "Upstream"), rows)


def _growth(results: Results) -> Table:
    rows = []
    for (job, title), columns in growth.PAIRS.items():
        tried = results.cell(growth.CASE, job).tried
        found = (tried.get(growth.variant(title, x), math.nan) for x in columns)
        small, large = (Cell(failure=x) if isinstance(x, str) else Cell(x) for x in found)
        figures = duration(small), duration(large), _ratio(Ratio(large, small))
        rows.append((title, *map(str, columns), *figures))
    header = ("Cost", "A", "B", "Time of A", "Time of B", "B / A")
    return Table("How costs grow, on one core", header, rows, words=3)


def _nests(results: Results, set_name: str) -> Table:
    costs = targets.nest_costs(results, set_name)
    rows = [
        (name, f"{nests.NESTS[name].n:,}", duration(cost.gradient.over), *map(_ratio, cost))
        for name, cost in costs.items()
    ]
    if len(rows) > 1:
        rows.append(("geometric mean", "", "", *map(_mean, zip(*costs.values(), strict=True))))
    header = (
        *("Nest", "n", "Gradient", "Gradient / C", "Primal / C", "Enzyme / ours"),
        *(
            "Forward, 8 lanes / 8 runs",
            "Reverse, 8 lanes / 8 runs",
            "Tape / arrays",
            "First call, s",
        ),
    )
    return Table(f"Loop nests on one core, {set_name}", header, rows)


def _targets(results: Results) -> Table:
    rows = [
        (x.verdict, x.claim, f"{'≥' if x.is_floor else '≤'} {x.bound:g}", x.figure)
        for x in targets.targets(results)
        if x.figure
    ]
    return Table("Targets", ("Verdict", "Ratio", "Target", "Measured"), rows, words=4)


def _failures(results: Results) -> Table:
    rows = [
        (
            f"{job.case} {job.size}",
            f"{_CONTENDERS[job.contender]}, {job.role}" + ", one core" * job.one_core,
            reason,
        )
        for job, reason in results.failures().items()
    ]
    return Table("Failures", ("Case", "Cell", "Reason"), rows, words=3)


def _tables(results: Results) -> Iterator[Table]:
    yield _suite(results)
    parts: dict[str, Callable[[Results], Table]] = {
        plan.WIDTHS: _widths,
        plan.CALLS: _calls,
        straight_line.CASE: _expansions,
        growth.CASE: _growth,
        operators.CASE: _operators,
    }
    yield from (table(results) for part, table in parts.items() if part in results.groups)
    yield _pairs(results, plan.PRODUCTS, "linalg.matmul at n = 512", "OpenBLAS")
    yield _pairs(results, plan.CONVOLUTIONS, "The gradients of linalg's convolutions", "JAX")
    yield from (_nests(results, set_name) for set_name in nests.SETS)
    yield _targets(results)
    yield _failures(results)


def _lines(table: Table, markdown: bool) -> Iterator[str]:
    rows = [table.header, *table.rows]
    if markdown:
        rule = ["---" if i < table.words else "---:" for i in range(len(table.header))]
        for row in (rows[0], rule, *rows[1:]):
            yield "| " + " | ".join(text.replace("|", "\\|") for text in row) + " |"
        return
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        padded = (
            text.ljust(width) if i < table.words else text.rjust(width)
            for i, (text, width) in enumerate(zip(row, widths, strict=True))
        )
        yield "  ".join(padded).rstrip()


def render(results: Results, markdown: bool = False) -> str:
    blocks = ["; ".join(f"{name}: {value}" for name, value in results.machine.items()) + "."]
    for table in _tables(results):
        if table.rows:
            blocks += [f"{table.title}:", "\n".join(_lines(table, markdown))]
    return "\n\n".join(blocks) + "\n"
