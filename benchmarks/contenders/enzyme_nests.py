"""Enzyme's LLVM engine on a loop nest."""

from benchmarks import nests
from benchmarks.cells import Job, Shapes, Variants
from benchmarks.contenders.enzyme_llvm import builds
from benchmarks.nests import to_c


def variants(job: Job, shapes: Shapes) -> Variants:
    source, bind = to_c.for_enzyme(nests.NESTS[job.case]), nests.runner(job)
    return builds(source, "gradient", lambda x: bind(to_c.from_python(x)), {"": ()})
