"""A case's reference in NumPy, for those that are nothing but calls of its BLAS."""

from functools import partial

from benchmarks.cells import Job, Shapes, Variants
from benchmarks.problems import EVERY_CASE


def variants(job: Job, shapes: Shapes) -> Variants:
    case = EVERY_CASE[job.case]
    inputs = case.inputs(**case.sizes[job.size])
    return {"": lambda: partial(case.task(job.role).reference, *inputs)}
