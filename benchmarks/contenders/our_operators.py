"""enzyme-mlir's operators, and the plain calls that they are held to."""

from benchmarks import operators
from benchmarks.cells import Job, Shapes, Variants


def variants(job: Job, shapes: Shapes) -> Variants:
    row = operators.ROWS[job.size]
    return {"": lambda: row.sides[job.role].build(row.length)}
