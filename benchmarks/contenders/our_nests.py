"""enzyme-mlir on a loop nest."""

from collections.abc import Callable

import enzyme_mlir
from benchmarks import nests
from benchmarks.cells import InPlace, Job, Shapes, Variants
from benchmarks.contenders.ours import _warm_up
from benchmarks.nests import to_mlir


def builder(job: Job) -> Callable[[], InPlace]:
    mode, width = nests.request(job)
    source, bind = to_mlir.source(nests.NESTS[job.case], mode, width), nests.runner(job)
    entry = "primal" if job.role == "primal" else to_mlir.ENTRIES[mode]
    return lambda: bind(enzyme_mlir.compile(source)[entry])


def variants(job: Job, shapes: Shapes) -> Variants:
    _warm_up()
    return {"": builder(job)}
