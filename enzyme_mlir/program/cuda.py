"""Compiling a module into the plan that the launcher runs."""

from __future__ import annotations

import json

from mlir import ir

from enzyme_mlir.backends.cuda.launch_plan import LAUNCH_PLAN
from enzyme_mlir.backends.cuda.nvvm import to_ptx
from enzyme_mlir.ir import walk
from enzyme_mlir.ir.symbols import copy_of
from enzyme_mlir.launcher import archive
from enzyme_mlir.launcher.plan import Plan
from enzyme_mlir.passes.manager import run_pipeline
from enzyme_mlir.passes.pipelines import to_nvvm


def lowered(module: ir.Module, check_bounds: bool = True) -> ir.Module:
    """Return a copy of a valid module, as `--enzyme-lower-to-nvvm` leaves it but for the checks."""
    with module.context:
        copy = copy_of(walk.ops(module.body), module.operation.location)
    run_pipeline(copy.operation, to_nvvm(check_bounds))
    return copy


def plan_of(module: ir.Module) -> Plan:
    """Return the plan of a `lowered` module."""
    with module.context, module.operation.location:
        ptx = to_ptx(walk.ops(module.body)[0])
    return archive.from_json({"ptx": ptx, **json.loads(walk.text(module.operation, LAUNCH_PLAN))})
