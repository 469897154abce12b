"""Which cells a run measures, and which of them are timed in turn."""

from collections.abc import Collection, Iterator
from functools import lru_cache

from benchmarks import nests, operators, straight_line
from benchmarks.case import Arrays, as_arrays
from benchmarks.cells import Job
from benchmarks.problems import CASES, EVERY_CASE, lorenz96

SIZES = ("small", "large")
WIDTHS, CALLS = "widths", "calls"
PARTS = (*CASES, WIDTHS, CALLS, operators.CASE, straight_line.CASE, *nests.PARTS)
NAMES = (*PARTS, *nests.NESTS)
"""What a run can be narrowed to: a part, or one nest."""

# A call's overhead is the time of a case with almost nothing to do.
CALL_CASES = {"tensors": "lse", "memrefs": "llsq"}

OURS = ("ours", "our_nests", "our_operators", "our_passes")


def _row(case: str, size: str) -> list[Job]:
    jobs = [Job(case, size, contender, "primal") for contender in ("ours", "cpp")]
    return jobs + [Job(case, size, contender) for contender in ("ours", "xla", "enzyme_llvm")]


def width_job(mode: str, width: int) -> Job:
    case = f"lorenz96-{mode}" if width == 8 else lorenz96.AT_WIDTH[mode, width].name
    return Job(case, "large", "ours")


BY_HAND_JOB = Job(lorenz96.BY_HAND.name, "large", "ours")


def _groups(part: str, sizes: Collection[str]) -> Iterator[tuple[str, list[Job]]]:
    if part == WIDTHS:
        jobs = [width_job(mode, n) for mode in lorenz96.MODES for n in (8, *lorenz96.WIDTHS)]
        yield part, [BY_HAND_JOB, *jobs]
    elif part == CALLS:
        yield part, [Job(case, "tiny", x) for case in CALL_CASES.values() for x in ("ours", "xla")]
    elif part == operators.CASE:
        yield part, [job for size in operators.ROWS for job in operators.jobs(size)]
    elif part == straight_line.CASE:
        jobs = [Job(part, size, "our_passes") for size in sizes]
        yield part, jobs + [Job(part, "small", "upstream_passes")] * ("small" in sizes)
    elif part in nests.PARTS:
        yield from ((nest.name, nests.jobs(nest.name)) for nest in nests.PARTS[part])
    elif part in nests.NESTS:
        yield part, nests.jobs(part)
    else:
        yield from ((f"{part} {size}", _row(part, size)) for size in sizes)


def groups(parts: Collection[str], sizes: Collection[str], peers: bool) -> dict[str, list[Job]]:
    """Return the jobs to time in turn, under a title for each group."""
    return {
        title: [job for job in jobs if peers or job.contender in OURS]
        for part in NAMES
        if part in parts
        for title, jobs in _groups(part, sizes)
    }


@lru_cache(maxsize=1)
def _reference(name: str, size: str, role: str) -> Arrays:
    case = EVERY_CASE[name]
    return as_arrays(case.task(role).reference(*case.inputs(**case.sizes[size])))


def expected(job: Job) -> Arrays | None:
    """Return the right results of a job, unless it is a compilation."""
    if job.case in nests.NESTS:
        return nests.expected(job)
    if job.case == operators.CASE:
        return operators.expected(job)
    return None if job.case == straight_line.CASE else _reference(job.case, job.size, job.role)
