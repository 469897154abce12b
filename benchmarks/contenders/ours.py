"""enzyme-mlir."""

from functools import partial

from mlir import ir
from mlir.passmanager import PassManager

import enzyme_mlir
from benchmarks.case import Task
from benchmarks.cells import Job, Run, Shapes, Variants
from benchmarks.problems import CASES, EVERY_CASE


def module_of(task: Task) -> ir.Module:
    """Return the task's MLIR without the functions that its entry does not need."""
    module = enzyme_mlir.parse(task.source())
    with module.context:
        for op in module.body:
            if ir.StringAttr(op.attributes["sym_name"]).value != task.entry:
                op.attributes["sym_visibility"] = ir.StringAttr.get("private")
        PassManager.parse("builtin.module(symbol-dce)").run(module.operation)
    return module


def _warm_up() -> None:
    """Load the compiler, which imports most of itself on first use."""
    case = CASES["llsq"]
    task = case.derivative
    task.call(enzyme_mlir.compile(task.source())[task.entry], *case.inputs(n=2, m=2))


def variants(job: Job, shapes: Shapes) -> Variants:
    case = EVERY_CASE[job.case]
    task, inputs = case.task(job.role), case.inputs(**case.sizes[job.size])
    module = module_of(task)
    _warm_up()

    def build() -> Run:
        return partial(task.call, enzyme_mlir.compile(module)[task.entry], *inputs)

    return {"": build}
