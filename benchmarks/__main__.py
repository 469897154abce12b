"""The command line of tools/benchmark."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import machine, nests, plan, report, straight_line
from benchmarks.cells import measure
from benchmarks.nests import to_mlir
from benchmarks.problems import EVERY_CASE
from benchmarks.results import Results


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tools/benchmark",
        description="Time derivatives beside JAX, Enzyme's LLVM engine and C++. The exit status is"
        " 1 if a cell of enzyme-mlir fails; a missed target or a failed peer is only reported.",
    )
    add = parser.add_argument
    parts = ", ".join(plan.PARTS)
    add("parts", nargs="*", metavar="PART", help=f"run only these of: {parts}; or a nest, by name")
    add("--size", choices=plan.SIZES, help="run the cases at only this size")
    add("--ours", action="store_true", help="run no peers")
    add("--rounds", type=int, default=10, metavar="N", help="bursts of each cell (default: 10)")
    add("--timeout", type=float, default=120, metavar="S", help="for each cell (default: 120)")
    add("--markdown", action="store_true", help="print the tables as Markdown")
    add("--json", type=Path, metavar="FILE", help="write every figure to FILE")
    add("--chart", type=Path, metavar="FILE", help="draw the suite in FILE, .svg or .png")
    add("--load", type=Path, metavar="FILE", help="report what --json wrote, and run nothing")
    add(
        "--print",
        choices=[*EVERY_CASE, straight_line.CASE, *nests.NESTS],
        metavar="CASE",
        help="print the MLIR of a case or a nest, with its requests, and run nothing",
    )
    return parser


def _source(case: str, size: str) -> str:
    if case == straight_line.CASE:
        return straight_line.source(straight_line.SIZES[size])
    if case in nests.NESTS:
        return to_mlir.source(nests.NESTS[case])
    return EVERY_CASE[case].derivative.source()


def _run(options: argparse.Namespace) -> Results:
    sizes = [options.size] if options.size else plan.SIZES
    groups = plan.groups(options.parts or plan.PARTS, sizes, peers=not options.ours)
    results = Results(machine.describe())
    for number, (title, jobs) in enumerate(groups.items(), 1):
        print(f"[{number}/{len(groups)}] {title}", end=" ", file=sys.stderr, flush=True)
        start = time.perf_counter()
        results.groups[title] = dict(measure(jobs, plan.expected, options.rounds, options.timeout))
        print(f"({time.perf_counter() - start:.0f} s)", file=sys.stderr)
    return results


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if unknown := [part for part in options.parts if part not in plan.NAMES]:
        parser.error(f"no part is called '{unknown[0]}'; choose from {', '.join(plan.PARTS)}")
    if options.chart and options.chart.suffix not in (".svg", ".png"):
        parser.error("the chart's name must end in .svg or .png")
    for output in filter(None, (options.json, options.chart)):
        if not output.parent.is_dir():
            parser.error(f"there is no folder '{output.parent}'")
    if options.print:
        print(_source(options.print, options.size or "small"), end="")
        return 0

    if options.load:
        try:
            results = Results.from_json(options.load.read_text())
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"cannot load '{options.load}': {error}")
    else:
        results = _run(options)
    print(report.render(results, options.markdown), end="")
    if options.json:
        options.json.write_text(results.to_json())
    if options.chart:
        from benchmarks import chart

        chart.draw(results, options.chart)
    return int(any(job.contender in plan.OURS for job in results.failures()))


if __name__ == "__main__":
    sys.exit(main())
