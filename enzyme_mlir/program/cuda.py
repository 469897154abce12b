"""Compiling a module into the plan that the launcher runs."""

from __future__ import annotations

import json

from mlir import ir

from enzyme_mlir.backends.cuda.launch_plan import LAUNCH_PLAN
from enzyme_mlir.backends.cuda.nvvm import to_ptx
from enzyme_mlir.compiling import compiling
from enzyme_mlir.dialect.diagnostics import remarks_text
from enzyme_mlir.ir import remarks, walk
from enzyme_mlir.launcher import archive
from enzyme_mlir.launcher.plan import Plan
from enzyme_mlir.passes.pipelines import to_nvvm
from enzyme_mlir.program.jit import run_on_copy


def lowered(module: ir.Module, check_bounds: bool = True) -> ir.Module:
    """Return a copy of a valid module, as `--enzyme-lower-to-nvvm` leaves it but for the checks."""
    return run_on_copy(module.operation, to_nvvm(check_bounds))


@compiling()
def remarks_on(module: ir.Module, check_bounds: bool) -> str:
    with remarks.collecting() as found:
        lowered(module, check_bounds)
    return remarks_text(found)


def plan_of(module: ir.Module) -> Plan:
    """Return the plan of a `lowered` module."""
    with module.context, module.operation.location:
        ptx = to_ptx(walk.ops(module.body)[0])
    return archive.from_json({"ptx": ptx, **json.loads(walk.text(module.operation, LAUNCH_PLAN))})
