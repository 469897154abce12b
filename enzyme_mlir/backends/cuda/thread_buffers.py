"""Placing a thread's own buffers: in its frame, or in scratch that is sized before the launch.

    call @k(%n, 0, %steps)                     %bytes = 8 * %steps + 16, rounded up
    func.func @k(..., %steps) {        ==>     call @k(%n, %bytes, %steps)
      memref.alloc(%steps)

Where a size depends on the data, the kernel gets a dry run: a copy with only what decides its
allocations, which the launcher runs first.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.reductions import of_atomic
from enzyme_mlir.backends.cuda import host, scratch
from enzyme_mlir.backends.cuda.kernels import DRY_RUN, Kernel, kernels, launches
from enzyme_mlir.codegen.grids.dry_run import DryRun
from enzyme_mlir.codegen.placement import place_buffers, release_of
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, rewrite, types, walk

_ATOMICS = ("memref.atomic_rmw", "memref.generic_atomic_rmw")
_HEADER_ROOM = 256
"""The bytes that a dry run has at first, for the headers of the blocks of each allocation."""


def place_thread_buffers(module: ir.Operation, target: Target) -> None:
    for device in walk.named(module, "builtin.module")[:-1]:
        place_buffers(device, target)
    for kernel in kernels(module):
        _drop_private_atomics(kernel)
    for call, kernel in launches(module).items():
        with build.before(call):
            _size_scratch(call, kernel)


def _drop_private_atomics(kernel: Kernel) -> None:
    """A thread's own memory needs no atomics, and its local memory has none."""
    if not (atomics := walk.named(kernel.function, *_ATOMICS)):
        return
    facts = kernel.facts()
    for op in atomics:
        buffer, *indices = list(op.operands)[op.name == "memref.atomic_rmw" :]
        memory = facts.memory(buffer)
        if memory.is_local:
            with build.before(op):
                old = buffers.load(buffer, indices)
                buffers.write(_updated(op, old), buffer, indices)
            rewrite.replace(op, [old])
        elif any(x.name == "memref.alloca" for x in memory.allocations):
            problem = "a buffer that is only sometimes a thread's own"
            raise error_at(op, f"a GPU cannot atomically update {problem}")
        else:
            kernel.remark(op, ", with an atomic update")


def _updated(op: ir.Operation, old: ir.Value) -> ir.Value:
    if op.name == "memref.generic_atomic_rmw":
        return rewrite.move_block(walk.body(op), [old])[0]
    reduction = of_atomic(op)
    return op.operands[0] if reduction is None else reduction.apply(old, op.operands[0])


def _size_scratch(call: ir.Operation, kernel: Kernel) -> None:
    values: rewrite.ValueMap = dict(zip(kernel.arguments, call.operands[2:], strict=True))
    made, is_complete = scratch.allocations(kernel.function), True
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
