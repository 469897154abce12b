"""From a module with requests to kernels and the host's steps."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from enzyme_mlir.analysis.aliasing import Aliasing, ModuleAliasing
from enzyme_mlir.analysis.attributes import Stage, refuse_attributes_in
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.joins import BLOCKS_MARK
from enzyme_mlir.backends.cuda import (
    coalescing,
    entries,
    grids,
    host,
    linalg_grids,
    movable_checks,
    nvvm,
    outline,
    private_stacks,
    status,
    warp_copies,
)
from enzyme_mlir.backends.cuda.entries import Entry
from enzyme_mlir.backends.cuda.grids import GRID, THREADS
from enzyme_mlir.backends.cuda.kernels import Kernel
from enzyme_mlir.backends.cuda.partition import partition
from enzyme_mlir.codegen import generics, llvm_accesses, placement
from enzyme_mlir.codegen.legalize import normalize
from enzyme_mlir.codegen.loops.linalg_loops import TRANSFERS
from enzyme_mlir.codegen.registers.convert import keep_in_registers
from enzyme_mlir.codegen.symbols import copy_of
from enzyme_mlir.codegen.tensors import bufferize
from enzyme_mlir.dialect.diagnostics import mlir_errors
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.frontends.llvm.c_interface import refuse_c_interface
from enzyme_mlir.ir import hlo, rewrite, walk
from enzyme_mlir.launcher import archive
from enzyme_mlir.launcher.plan import Plan, Routine
from enzyme_mlir.passes.manager import run_pipeline
from enzyme_mlir.passes.pipelines import PREPARE

_FRAME_BYTES = 4 << 10
"""For a thread's small static buffers, which LLVM keeps in registers where indices allow."""


@dataclass(frozen=True)
class Lowered:
    device: ir.Module
    """Holds one `gpu.module`."""
    routines: Sequence[Routine]
    checks: Sequence[Error]

    @property
    def kernels(self) -> ir.Operation:
        return walk.ops(self.device.body)[0]

    def plan(self) -> Plan:
        with self.device.context, self.device.operation.location:
            return Plan(nvvm.to_ptx(self.kernels), self.routines, self.checks)


def compile_module(module: ir.Operation, check_bounds: bool = True) -> Lowered:
    """Compile the public functions of a valid module, which is not changed."""
    while [op.name for op in walk.ops(walk.body(module))] == ["builtin.module"]:
        (module,) = walk.ops(walk.body(module))
    for op in walk.named(module, "builtin.module")[:-1]:
        raise error_at(op, "a CUDA program is one module, with none nested in it")
    for op in filter(hlo.is_hlo, walk.nested(module)):
        raise error_at(op, f"'{op.name}' can be compiled only by XLA, with the target 'xla'")
    refuse_c_interface(module)
    refuse_attributes_in(module, Stage.CUDA)
    with module.context, module.location, mlir_errors():
        copy = copy_of(walk.ops(walk.body(module)), module.location)
        run_pipeline(copy.operation, PREPARE + ["enzyme-check-bounds"] * check_bounds)
        made = entries.make_entries(copy.operation)
        _lower_to_grids(copy.operation, made, check_bounds)
        return _lower_grids(copy.operation, made)


def lower_to_nvvm(module: ir.Operation) -> None:
    """Replace the contents of `module` by a `gpu.module`, and the host's steps as JSON."""
    lowered = compile_module(module, check_bounds=False)
    for op in reversed(walk.ops(walk.body(module))):
        op.erase()
    with ir.InsertionPoint(walk.body(module)), module.context:
        lowered.kernels.clone()
        steps = archive.host_side(Plan("", lowered.routines, lowered.checks))
        module.attributes["enzyme.launch_plan"] = ir.StringAttr.get(json.dumps(steps))


def _lower_to_grids(module: ir.Operation, made: Sequence[Entry], is_checked: bool) -> None:
    """Leave entries of buffers, vectors and scalars, whose parallel work is in grid loops."""
    movable_checks.guard_divisions(module)
    aliasing = ModuleAliasing(Symbols(module))
    changed = [private_stacks.split_stacks(aliasing.of(entry.function)) for entry in made]
    if any(changed):
        run_passes(module, "canonicalize", "cse")
    for entry in made:
        movable_checks.hoist_checks(entry.function)
        grids.choose_grids(entry.function, aliasing)
        entries.return_buffers(entry.function)
        outline.pass_buffers(entry.function)
        coalescing.copy_elements(aliasing.of(entry.function), is_checked)
        outline.isolate(module, entry.function)
    normalize(module)
    keep_in_registers(module)
    if bufferize.has_tensors(module):
        bufferize.bufferize(module)
    run_passes(module, "canonicalize", "convert-vector-to-scf{full-unroll}")
    rewrite.apply(module, _ON_BUFFERS)
    run_passes(module, "linalg-generalize-named-ops")
    table = Symbols(module)
    for entry in made:
        _spread_linalg(entry.function)
    for function in walk.named(module, "func.func"):
        if BLOCKS_MARK in function.attributes:
            for loop in _spread_linalg(function):
                loop.attributes[THREADS] = loop.attributes[GRID]
                del loop.attributes[GRID]
    run_passes(module, "convert-linalg-to-loops", "expand-strided-metadata", "lower-affine", "cse")
    aliasing = ModuleAliasing(table)
    for entry in made:
        coalescing.copy_elements(aliasing.of(entry.function), is_checked)
        while calls := walk.named(entry.function, "func.call"):
            for call in calls:
                outline.rejoin(call, table[walk.text(call, "callee")])
        movable_checks.hoist_checks(entry.function)


def _copy(op: ir.Operation) -> list[ir.Value] | None:
    if warp_copies.is_marked(op):
        return None
    generics.elementwise([op.operands[0]], op.operands[1], lambda elements: elements[0])
    return []


_ON_BUFFERS: dict[str, rewrite.Rewrite] = {
    "memref.copy": _copy,
    "memref.expand_shape": llvm_accesses.expand_shape,
    **TRANSFERS,
}


def _spread_linalg(function: ir.Operation) -> list[ir.Operation]:
    """Return the grid loops made of the linalg ops that are not one thread's work already."""
    for op in walk.named(function, "linalg.generic"):
        outer = list(walk.ancestors(op))
        if not any(THREADS in x.attributes or x.name == "linalg.generic" for x in outer):
            linalg_grids.spread(op)
    return grids.grid_loops(function)


def _lower_grids(module: ir.Operation, made: Sequence[Entry]) -> Lowered:
    device, kernels = ir.Module.create(module.location), list[Kernel]()
    _move_globals(module, device)
    status.declare_jumps(device.operation)
    for entry in made:
        # PTX names are plainer than MLIR's. The number keeps them apart.
        stem = re.sub(r"[^A-Za-z0-9]+", "_", entry.signature.name)[:40]
        for loop in partition(entry.function):
            kernels.append(Kernel(f"k{len(kernels)}_{stem}", loop, device.operation))

    def analyse(function: ir.Operation) -> Aliasing:
        return ModuleAliasing(Symbols(device.operation)).of(function)

    for kernel in kernels:
        kernel.spread(analyse)
    placement.place_buffers(device.operation, _FRAME_BYTES)
    failures: list[Error] = []
    for kernel in kernels:
        kernel.finish(analyse, failures)
    launches = {kernel.launch: kernel.translate for kernel in kernels}
    routines = [_routine(entry, host.Translator(failures, launches)) for entry in made]
    nvvm.convert_to_nvvm(device.operation)
    return Lowered(device, routines, failures)


def _move_globals(module: ir.Operation, device: ir.Module) -> None:
    """Give the device the globals, under names that PTX allows and the driver can look up."""
    names: dict[str, str] = {}
    for op in walk.ops(walk.body(module)):
        if op.name == "llvm.mlir.global" or (
            op.name == "memref.global" and "initial_value" not in op.attributes
        ):
            raise error_at(op, "a GPU can have only a 'memref.global' that this module defines")
        if op.name == "memref.global":
            name = names[walk.symbol_name(op)] = f"global{len(names)}"
            with ir.InsertionPoint(device.body):
                copy = op.clone().operation
            copy.attributes["sym_name"] = ir.StringAttr.get(name)
            rewrite.discard(copy, "sym_visibility")
    for op in walk.named(module, "memref.get_global"):
        op.attributes["name"] = ir.FlatSymbolRefAttr.get(names[walk.text(op, "name")])


def _routine(entry: Entry, translator: host.Translator) -> Routine:
    block = walk.body(entry.function)
    inputs = [translator.take(argument) for argument in block.arguments]
    translator.block(block)
    results = map(translator.buffer, walk.terminator(block).operands)
    outputs = [[buffer.base, *buffer.extents] for buffer in results]
    return Routine(entry.signature, entry.written, inputs, translator.steps, outputs)
