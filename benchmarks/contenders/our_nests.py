"""enzyme-mlir on a loop nest, on one core."""

import enzyme_mlir
from benchmarks import nests
from benchmarks.cells import Job, Shapes, Variants
from benchmarks.contenders.ours import _warm_up
from benchmarks.nests import to_mlir


def variants(job: Job, shapes: Shapes) -> Variants:
    nests.use_one_core()
    source, bind = to_mlir.source(nests.NESTS[job.case]), nests.runner(job)
    entry = "primal" if job.role == "primal" else "gradient"
    _warm_up()
    return {"": lambda: bind(enzyme_mlir.compile(source)[entry])}
