"""Finding how much scratch each thread of a kernel needs, before it is launched.

    call @k(%n, 0, %steps)                     %bytes = 8 * %steps + 16, rounded up
    func.func @k(..., %steps) {        ==>     call @k(%n, %bytes, %steps)
      memref.alloc(%steps)

Where a size depends on the data, the kernel gets a dry run: a copy with only what decides its
allocations, which the launcher runs first.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.backends.cuda import host, scratch
from enzyme_mlir.backends.cuda.kernels import DRY_RUN, Kernel, launches
from enzyme_mlir.codegen.grids.dry_run import DryRun
from enzyme_mlir.codegen.placement import release_of
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, rewrite, types, walk

_HEADER_ROOM = 256
"""The bytes that a dry run has at first, for the headers of the blocks of each allocation."""


def size_scratch(module: ir.Operation) -> None:
    for call, kernel in launches(module).items():
        values: rewrite.ValueMap = dict(zip(kernel.arguments, call.operands[2:], strict=True))
        made, is_complete = scratch.allocations(kernel.function), True
        with build.before(call):
            for op in made:
                is_known = all(_on_host(size, values) for size in op.operands)
                if is_known:
                    size = scratch.block_bytes(op, [values[x] for x in op.operands])
                    call.operands[1] = build.arith("addi", call.operands[1], size)
                is_once = op.block == walk.body(kernel.grid) or bool(release_of(op))
                is_complete &= is_known and is_once
            if not is_complete:
                call.operands[1] = build.arith("addi", call.operands[1], _HEADER_ROOM * len(made))
                _add_dry_run(kernel, made)


def _on_host(value: ir.Value, values: rewrite.ValueMap) -> bool:
    """Compute here, into `values`, a value of a kernel, if the host can from its arguments."""
    op = walk.definer(value)
    if value in values or op is None or not (host.can_run(op) and behaviour.is_pure(op)):
        return value in values
    if op.name == "memref.get_global" or not all(_on_host(x, values) for x in op.operands):
        return False
    rewrite.clone(op, values)
    return True


def _add_dry_run(kernel: Kernel, allocations: list[ir.Operation]) -> None:
    dry_run = DryRun(kernel.facts(), kernel.grid, allocations)
    for op in allocations:
        if not dry_run.reads(op.result):
            op.attributes[scratch.SIZE_ONLY] = ir.UnitAttr.get()
    updated = dry_run.updated(kernel.arguments)
    if any(types.holds_handles(x.type) for x in updated):
        problem = "a GPU cannot give this loop's threads buffers of sizes that depend on data"
        raise error_at(kernel.grid, f"{problem}, as they also update a buffer of buffers")
    with build.before(kernel.function):
        copy = dry_run.copy(kernel.function)[kernel.function]
    copy.attributes["sym_name"] = ir.StringAttr.get(kernel.dry_run_name)
    copy.attributes[DRY_RUN] = build.i64s([*map(kernel.arguments.index, updated)])
    kernel.remark(kernel.grid, ", after a dry run that finds the sizes of its buffers")
