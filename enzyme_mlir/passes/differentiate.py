"""Expanding some requests, into functions that a user may read and differentiate again."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from mlir import ir

from enzyme_mlir.analysis.attributes import check_attributes
from enzyme_mlir.autodiff.requests import expander
from enzyme_mlir.autodiff.requests.expand import drop_generated_marks
from enzyme_mlir.autodiff.tidy.allocas import place_allocas
from enzyme_mlir.dialect.generated_ops import BatchOp
from enzyme_mlir.dialect.marks import generated_functions
from enzyme_mlir.dialect.requests import REQUESTS, Derivative, Mode
from enzyme_mlir.passes.manager import prepare, run_pipeline, run_steps
from enzyme_mlir.passes.pipelines import TIDY_DERIVATIVES
from enzyme_mlir.passes.syntax import parse_pipeline


def differentiate(module: ir.Operation, postpasses: str, verify_postpasses: bool) -> None:
    steps = prepare(parse_pipeline(postpasses), module.context, "func.func")
    for function in expand(module, [mode.value for mode in Mode]):
        run_steps(steps, function, verify_postpasses)


def batch(module: ir.Operation) -> None:
    expand(module, [BatchOp.NAME])


def expand(module: ir.Operation, names: Collection[str] = REQUESTS) -> list[ir.Operation]:
    """Expand the requests with these names, and return the functions that they now call."""
    check_attributes(module)
    made = expander.expand(module, names)
    _finish(module)
    return made


def add_halves(
    module: ir.Operation, request: Derivative, names: Mapping[str, str], strided: bool = False
) -> list[ir.Operation]:
    """Add finished halves of split reverse mode. See `expander.add_halves`."""
    check_attributes(module)
    made = expander.add_halves(module, request, names, strided)
    _finish(module)
    return made


def _finish(module: ir.Operation) -> None:
    run_pipeline(module, TIDY_DERIVATIVES)
    with module.context, module.location:
        for function in generated_functions(module):
            place_allocas(function)
        drop_generated_marks(module)
