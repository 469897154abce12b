"""Which cells a run measures, and which of them are timed in turn."""

from collections.abc import Collection, Iterator
from functools import lru_cache

from benchmarks import growth, nests, operators, straight_line
from benchmarks.case import Arrays, as_arrays
from benchmarks.cells import Job
from benchmarks.problems import CASES, EVERY_CASE, convolutions, lorenz96, matmul

SIZES = ("small", "large")
WIDTHS, CALLS, PRODUCTS, CONVOLUTIONS = "widths", "calls", "products", "convolutions"
PARTS = (
    *CASES,
    *(WIDTHS, CALLS, PRODUCTS, CONVOLUTIONS, operators.CASE, straight_line.CASE, growth.CASE),
    *nests.PARTS,
)
NAMES = (*PARTS, *nests.NESTS)
"""What a run can be narrowed to: a part, or one nest."""

# A call's overhead is the time of a case with almost nothing to do.
CALL_CASES = {"tensors": "lse", "memrefs": "llsq"}

OURS = ("ours", "our_growth", "our_nests", "our_operators", "our_passes")


def row_jobs(case: str, size: str) -> dict[str, Job]:
    """Return the jobs of a row of the suite."""
    return {
        "ours": Job(case, size, "ours"),
        "primal": Job(case, size, "ours", "primal"),
        "jax": Job(case, size, "xla"),
        "ours_alone": Job(case, size, "ours", one_core=True),
        "primal_alone": Job(case, size, "ours", "primal", one_core=True),
        "cpp": Job(case, size, "cpp", "primal", one_core=True),
        "enzyme": Job(case, size, "enzyme_llvm", one_core=True),
    }


def _beside(peer: str, case: str, role: str = "derivative", one_core: bool = False) -> list[Job]:
    return [Job(case, "large", contender, role, one_core) for contender in ("ours", peer)]


PAIRS = {
    PRODUCTS: {
        f"{title}, {cores}": _beside("openblas", matmul.CASE.name, role, cores == "one core")
        for cores in ("one core", "all cores")
        for title, role in (("matmul", "primal"), ("matmul's gradient", "derivative"))
    },
    CONVOLUTIONS: {name: _beside("xla", name) for name in convolutions.CASES},
}
"""For the parts that time one op of linalg: our job and its peer's, under a title."""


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
    elif part in PAIRS:
        yield from PAIRS[part].items()
    elif part == operators.CASE:
        yield part, [job for size in operators.ROWS for job in operators.jobs(size)]
    elif part == straight_line.CASE:
        jobs = [Job(part, size, "our_passes") for size in sizes]
        yield part, jobs + [Job(part, "small", "upstream_passes")] * ("small" in sizes)
    elif part == growth.CASE:
        yield part, [growth.COMPILE_JOB, growth.RUN_JOB]
    elif part in nests.PARTS:
        yield from ((nest.name, [*nests.jobs(nest.name)]) for nest in nests.PARTS[part])
    elif part in nests.NESTS:
        yield part, [*nests.jobs(part)]
    else:
        yield from ((f"{part} {size}", [*row_jobs(part, size).values()]) for size in sizes)


def groups(parts: Collection[str], sizes: Collection[str], peers: bool) -> dict[str, list[Job]]:
    """Return the jobs to time in turn, under a title for each group."""
    return {
        title: [job for job in jobs if peers or job.contender in OURS]
        for part in NAMES
        if part in parts
        for title, jobs in _groups(part, sizes)
    }


@lru_cache(maxsize=2)
def _reference(name: str, size: str, role: str) -> Arrays:
    case = EVERY_CASE[name]
    return as_arrays(case.task(role).reference(*case.inputs(**case.sizes[size])))


def expected(job: Job) -> Arrays | None:
    """Return the right results of a job, unless it is only timed."""
    if job.case in nests.NESTS:
        return nests.expected(job)
    if job.case == operators.CASE:
        return operators.expected(job)
    if job.case in (straight_line.CASE, growth.CASE):
        return None
    return _reference(job.case, job.size, job.role)
