"""Replacing the host's code by the steps that the launcher takes.

func.func @main.entry(%x) {                module attributes {enzyme.launch_plan = "{...}"} {
  call @k0_main(%n, 0, %x)         ==>       func.func @k0_main(...) {...}
}                                          }
module @device { func.func @k0_main }
"""

from __future__ import annotations

import json

from mlir import ir

from enzyme_mlir.analysis.joins import BLOCKS_MARK
from enzyme_mlir.backends.cuda import entries, parameters, status
from enzyme_mlir.backends.cuda.host import Translator
from enzyme_mlir.backends.cuda.kernels import DRY_RUN, Kernel, kernels, launches
from enzyme_mlir.errors import Error, position_of
from enzyme_mlir.ir import rewrite, walk
from enzyme_mlir.launcher import archive, plan

LAUNCH_PLAN = "enzyme.launch_plan"


def plan_launches(module: ir.Operation) -> None:
    named, launched = {x.name: x for x in kernels(module)}, launches(module)
    checks = [Error(x.name_str, position_of(x)) for x in status.checks_of(module)]

    def launch(translator: Translator, call: ir.Operation) -> plan.Launch:
        return _launch(translator, call, launched[call], named.get(launched[call].dry_run_name))

    routines = [_routine(entry, Translator(checks, launch)) for entry in entries.entries(module)]
    steps = archive.host_side(plan.Plan("", routines, checks))
    module.attributes[LAUNCH_PLAN] = ir.StringAttr.get(json.dumps(steps))
    rewrite.discard(module, status.CHECKS)
    for op in walk.ops(walk.body(module)):
        for inner in walk.ops(walk.body(op)) if op.name == "builtin.module" else ():
            inner.move_before(op)
        op.erase()


def _routine(entry: ir.Operation, translator: Translator) -> plan.Routine:
    block, (signature, written) = walk.body(entry), entries.interface_of(entry)
    inputs = [translator.take(argument) for argument in block.arguments]
    translator.block(block)
    results = map(translator.buffer, walk.terminator(block).operands)
    outputs = [[buffer.base, *buffer.extents] for buffer in results]
    return plan.Routine(signature, written, inputs, translator.steps, outputs)


def _launch(
    translator: Translator, call: ir.Operation, kernel: Kernel, dry_run: Kernel | None
) -> plan.Launch:
    trip_count, scratch, *given = call.operands
    updated = [given[k] for k in walk.integers(dry_run.function, DRY_RUN)] if dry_run else []
    return plan.Launch(
        kernel=kernel.name,
        trip_count=translator.word(trip_count),
        threads=kernel.block_size,
        iterations_per_block=1 if BLOCKS_MARK in kernel.grid.attributes else kernel.block_size,
        arguments=parameters.give_words(translator, given),
        scratch=translator.word(scratch),
        reports=walk.is_used(kernel.status) or dry_run is not None,
        dry_run=dry_run.name if dry_run else None,
        updated=[[translator.address(x), translator.size(x)] for x in updated],
    )
