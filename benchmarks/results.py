"""The measurements of one run, and their form in JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from benchmarks.cells import Cell, Job
from benchmarks.plan import SIZES, row_jobs
from benchmarks.problems import CASES


class Row(NamedTuple):
    """One case at one size. A cell that was not measured has no figures and no failure."""

    case: str
    size: str
    ours: Cell
    primal: Cell
    jax: Cell
    ours_alone: Cell
    """On one core, as are the rest."""
    primal_alone: Cell
    cpp: Cell
    enzyme: Cell

    @property
    def title(self) -> str:
        return f"{self.case} {self.size}"

    @property
    def is_lorenz96(self) -> bool:
        return CASES[self.case].problem == "lorenz96"


@dataclass
class Results:
    machine: dict[str, str]
    groups: dict[str, dict[Job, Cell]] = field(default_factory=dict)
    """The cells that were timed in turn. Ratios are taken only within a group."""

    def cell(self, group: str, job: Job) -> Cell:
        return self.groups.get(group, {}).get(job, Cell())

    def rows(self) -> Iterator[Row]:
        for case in CASES:
            for size in SIZES:
                if (group := f"{case} {size}") in self.groups:
                    jobs = row_jobs(case, size).items()
                    yield Row(case, size, **{name: self.cell(group, job) for name, job in jobs})

    def failures(self) -> dict[Job, str]:
        cells = (item for group in self.groups.values() for item in group.items())
        return {job: cell.failure for job, cell in cells if cell.failure}

    def to_json(self) -> str:
        """A cell has only the figures that were measured, since JSON has no NaN."""
        groups = {
            title: [job._asdict() | _measured(cell) for job, cell in cells.items()]
            for title, cells in self.groups.items()
        }
        return json.dumps({"machine": self.machine, "groups": groups}, indent=2) + "\n"

    @staticmethod
    def from_json(text: str) -> Results:
        data = json.loads(text)
        results = Results(data["machine"])
        for title, records in data["groups"].items():
            jobs = [Job(*map(record.pop, Job._fields)) for record in records]
            results.groups[title] = {job: Cell(**x) for job, x in zip(jobs, records, strict=True)}
        return results


def _measured(cell: Cell) -> dict[str, object]:
    items = asdict(cell).items()
    return {name: x for name, x in items if not (isinstance(x, float) and math.isnan(x))}
