"""A loop nest's primal in C."""

from benchmarks import nests
from benchmarks.cells import Job, Shapes, Variants
from benchmarks.nests import to_c


def variants(job: Job, shapes: Shapes) -> Variants:
    bind = nests.runner(job)
    return {"": lambda: bind(to_c.compiled(nests.NESTS[job.case]))}
