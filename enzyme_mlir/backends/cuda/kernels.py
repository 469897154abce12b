"""Kernels: the functions of a nested module, the device's, each of which holds one grid loop.

    func.func @main.entry(%x) {            func.func @main.entry(%x) {
      scf.for %i = 0 to %n {                 call @k0_main(%n, 0, %x)
        ... %x ...                  ==>    }
      } {enzyme.grid}                      func.func private @k0_main(index, index, memref)
    }                                      module @device {
                                             func.func @k0_main(%n, %status, %scratch, %bytes, %x)
                                           }

The host launches one by calling a declaration of the same name, with the trip count, the bytes of
scratch for each thread, and the values that the loop uses. The launcher supplies the two pointers.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing, ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.autodiff.prepare.normalize import mark_distinct
from enzyme_mlir.backends.cuda import chip
from enzyme_mlir.backends.cuda.entries import entries
from enzyme_mlir.backends.cuda.partition import partition
from enzyme_mlir.codegen.grids.grid_loops import functions, grid_loops
from enzyme_mlir.dialect.callees import module_of
from enzyme_mlir.dialect.marks import ENTRY
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, llvm, remarks, rewrite, types, walk

BLOCK_SIZE = "enzyme.block_size"
"""Marks a kernel, with the number of threads in each of its blocks."""
DRY_RUN = "enzyme.dry_run"
"""Marks a kernel that only finds how much scratch another needs, with the arguments it writes."""


def _fixed_types() -> list[ir.Type]:
    return [types.index(), llvm.pointer(), llvm.pointer(), types.index()]


@dataclass(frozen=True)
class Kernel:
    function: ir.Operation
    grid: ir.Operation
    block_size: int
    status: ir.Value
    scratch: ir.Value
    scratch_bytes: ir.Value
    arguments: list[ir.Value]
    """The parameters after those that every kernel has."""

    @staticmethod
    def of(function: ir.Operation) -> Kernel:
        grids, size = grid_loops(function), function.attributes[BLOCK_SIZE]
        has_fixed = walk.function_type(function).inputs[:4] == _fixed_types()
        if len(grids) != 1 or not has_fixed or not isinstance(size, ir.IntegerAttr):
            raise error_at(function, "this is not a kernel as --enzyme-outline-kernels makes them")
        _, status, scratch, scratch_bytes, *arguments = walk.body(function).arguments
        return Kernel(function, grids[0], size.value, status, scratch, scratch_bytes, arguments)

    @property
    def name(self) -> str:
        return walk.symbol_name(self.function)

    @property
    def dry_run_name(self) -> str:
        return f"{self.name}_dry_run"

    def facts(self) -> Aliasing:
        return ModuleAliasing(Symbols(module_of(self.function))).of(self.function)

    def remark(self, op: ir.Operation, detail: str) -> None:
        is_ours = DRY_RUN in self.function.attributes or remarks.is_scaffolding(self.grid.location)
        if self.block_size > 1 and not is_ours:
            remarks.remark(op, f"on a grid{detail}")


def kernels(module: ir.Operation) -> list[Kernel]:
    scopes = [module, *(x for x in walk.ops(walk.body(module)) if x.name == "builtin.module")]
    return [
        Kernel.of(x) for scope in scopes for x in functions(scope) if BLOCK_SIZE in x.attributes
    ]


def launches(module: ir.Operation) -> dict[ir.Operation, Kernel]:
    """Return each call by which an entry launches a kernel."""
    named, found = {kernel.name: kernel for kernel in kernels(module)}, {}
    for call in (op for entry in entries(module) for op in walk.named(entry, "func.call")):
        kernel = named.get(walk.text(call, "callee"))
        if kernel is None or [x.type for x in call.operands] != _launch_types(kernel.arguments):
            raise error_at(call, "the host can call nothing but kernels")
        found[call] = kernel
    return found


def _launch_types(arguments: list[ir.Value]) -> list[ir.Type]:
    return [types.index(), types.index(), *(x.type for x in arguments)]


def outline_kernels(module: ir.Operation) -> None:
    if not entries(module):
        return
    serial = {loop for entry in entries(module) for loop in partition(entry)}
    with ir.InsertionPoint(walk.body(module)):
        name = {"sym_name": ir.StringAttr.get("device")}
        device = build.op("builtin.module", attributes=name, regions=1)
    build.block(device)
    _copy_globals(module, device)
    loops = [(entry, loop) for entry in entries(module) for loop in grid_loops(entry)]
    for number, (entry, loop) in enumerate(loops):
        # PTX names are plainer than MLIR's. The number keeps them apart.
        stem = re.sub(r"[^A-Za-z0-9]+", "_", walk.text(entry, ENTRY))[:40]
        _outline(f"k{number}_{stem}", loop, 1 if loop in serial else chip.BLOCK_THREADS, device)


def _copy_globals(module: ir.Operation, device: ir.Operation) -> None:
    """Give the device the globals, under names that PTX allows and the driver can look up."""
    names: dict[str, str] = {}
    for op in walk.ops(walk.body(module)):
        if op.name == "llvm.mlir.global" or (
            op.name == "memref.global" and "initial_value" not in op.attributes
        ):
            raise error_at(op, "a GPU can have only a 'memref.global' that this module defines")
        if op.name == "memref.global":
            name = names[walk.symbol_name(op)] = f"global{len(names)}"
            op.attributes["sym_name"] = ir.StringAttr.get(name)
            with ir.InsertionPoint(walk.body(device)):
                rewrite.discard(op.clone().operation, "sym_visibility")
            rewrite.discard(op, "initial_value", "constant")
    for op in (x for f in functions(module) for x in walk.named(f, "memref.get_global")):
        op.attributes["name"] = ir.FlatSymbolRefAttr.get(names[walk.text(op, "name")])


def _outline(name: str, loop: ir.Operation, block_size: int, device: ir.Operation) -> None:
    captured = walk.captured(loop)
    with ir.InsertionPoint(device), loop.location:
        declaration = build.prototype(name, _launch_types(captured), [])
    with build.before(loop):
        build.call(declaration, [loop.operands[1], build.index(0), *captured])
    with ir.InsertionPoint(walk.body(device)), loop.location:
        function = build.function(name, [*_fixed_types(), *(x.type for x in captured)], [])
        parameters = list(walk.body(function).arguments)
        with ir.InsertionPoint(walk.body(function)):
            loop.operands[0], loop.operands[2] = build.index(0), build.index(1)
            loop.operands[1] = parameters[0]
            rewrite.move_here(loop)
            build.op("func.return")
    function.attributes[BLOCK_SIZE] = build.i64(block_size)
    rewrite.substitute(loop, dict(zip(captured, Kernel.of(function).arguments, strict=True)))
    rewrite.discard(function, "sym_visibility")
    is_distinct = all(map(_is_root, behaviour.handles(captured)))
    mark_distinct(function, range(len(parameters) if is_distinct else 0))


def _is_root(buffer: ir.Value) -> bool:
    """Whether `buffer` is an argument, allocation or global, which no other such overlaps."""
    op = walk.definer(buffer)
    if op is None:
        return walk.block_of(buffer).owner.operation.name == "func.func"
    is_new = op.name in (*behaviour.ALLOCATIONS, "memref.get_global")
    return is_new and not types.holds_handles(buffer.type)
