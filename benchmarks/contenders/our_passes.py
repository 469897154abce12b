"""What `enzyme-opt --enzyme-expand` does to straight-line code, from text to text."""

import enzyme_mlir
from benchmarks import straight_line
from benchmarks.cells import Job, Shapes, Variants
from enzyme_mlir.passes import manager
from enzyme_mlir.passes.syntax import parse_pipeline


def expand(text: str) -> None:
    module = enzyme_mlir.parse(text)
    steps = manager.prepare(parse_pipeline("enzyme-expand"), module.context, "builtin.module")
    manager.run_steps(steps, module.operation)
    straight_line.require_expanded(enzyme_mlir.to_text(module))


def variants(job: Job, shapes: Shapes) -> Variants:
    text = straight_line.source(straight_line.SIZES[job.size])
    expand(straight_line.source(10))
    return {"": lambda: lambda: expand(text)}
