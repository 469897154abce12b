"""Upstream's Enzyme-MLIR, with its clean-up, on straight-line code, from text to text."""

from enzyme_ad.jax import enzyme_call

from benchmarks import straight_line
from benchmarks.cells import Job, Shapes, Variants

# Without `dataflow`, upstream's activity analysis is far slower.
PIPELINE = "enzyme{dataflow},canonicalize,remove-unnecessary-enzyme-ops,enzyme-simplify-math"


def expand(text: str) -> None:
    _, expanded = enzyme_call.run_pass_pipeline([], text, PIPELINE)
    straight_line.require_expanded(expanded)


def variants(job: Job, shapes: Shapes) -> Variants:
    text = straight_line.source(straight_line.SIZES[job.size])
    expand(straight_line.source(10))
    return {"": lambda: lambda: expand(text)}
