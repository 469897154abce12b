"""Machine code that runs in this process, with the runtime's memory, threads and checks."""

from __future__ import annotations

import platform
from collections.abc import Callable
from functools import partial

from mlir import ir
from mlir.execution_engine import ExecutionEngine

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.backends.cpu import conversion, launches
from enzyme_mlir.backends.cpu.failures import Failures
from enzyme_mlir.backends.cpu.llvm import linking
from enzyme_mlir.backends.cpu.llvm.divisions import guard_divisions
from enzyme_mlir.backends.cpu.llvm.pointers import guard_pointers
from enzyme_mlir.backends.cpu.llvm.recursion import guard_recursion
from enzyme_mlir.backends.cpu.llvm.shields import shield_foreign_calls
from enzyme_mlir.codegen import symbols
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, rewrite, vectors, walk
from enzyme_mlir.passes.manager import run_pipeline
from enzyme_mlir.passes.pipelines import TO_LOOPS
from enzyme_mlir.runtime import engines, interrupts, pool, stack, support
from enzyme_mlir.runtime.function import Code


def _from_support(name: str) -> int:
    return support.support().symbols[name]


_RUNTIME: dict[str, Callable[[], int]] = {
    **{
        name: partial(_from_support, name)
        for name in (support.ALLOCATE, support.FREE, support.FAIL, *interrupts.EXPORTS)
    },
    pool.SHARE: lambda: pool.pool().share,
    stack.LIMIT: stack.limit_address,
}
"""How to find each function of the runtime. A part of it is compiled when first asked for."""


class Hosted:
    """A module in the LLVM dialect, linked to the runtime, and the engines made from it."""

    def __init__(self, module: ir.Module, entries: dict[str, str], general: bool) -> None:
        self._module, self._entries = module, entries
        self._engines: dict[str | None, ExecutionEngine] = {}
        _refuse_scalable_vectors(module.operation)
        run_pipeline(module.operation, TO_LOOPS)
        self._failures = Failures(module.operation)
        self._failures.lower_assertions()
        conversion.convert_to_llvm(module.operation, hosted=True)
        guard_pointers(module.operation, self._failures)
        launches.launch_tasks(module.operation)
        guard_divisions(module.operation, self._failures)
        guard_recursion(module.operation, self._failures)
        shield_foreign_calls(module.operation, _RUNTIME)
        self._imports = _link(module.operation)
        if general:
            _allow_negative_strides(module.operation)
        self._references = linking.References(module.operation)
        self._roots = self._references.roots(leaving_out=set(entries.values()))

    def code(self, name: str, alone: bool) -> Code:
        """Compile the entry for `name`: `alone`, or in one engine with all the others."""
        key = name if alone else None
        if key not in self._engines:
            module = self._module
            if alone and len(self._entries) > 1:
                roots = [self._references[self._entries[name]], *self._roots]
                needed = post_order(roots, self._references.used_by)
                module = symbols.copy_of(needed, module.operation.location)
            self._engines[key] = self._engine(module)
        address = self._engines[key].raw_lookup(self._entries[name])
        if not address:
            entry_op = ir.SymbolTable(self._module.operation)[self._entries[name]].operation
            problem = "calls a routine for its number types that no loaded library defines"
            raise error_at(entry_op, f"LLVM's code for @{name} {problem}")
        engines.trim_heap()
        return Code(address, self._failures.errors, self._engines[key])

    def _engine(self, module: ir.Module) -> ExecutionEngine:
        try:
            engine = engines.engine_for(module, opt_level=3)
        except RuntimeError as error:
            raise error_at(module.operation, f"LLVM cannot compile this module: {error}") from None
        for name in self._imports:
            engines.link(engine, name, _RUNTIME[name]())
        return engine


def _refuse_scalable_vectors(module: ir.Operation) -> None:
    """LLVM aborts on them where the CPU has none."""
    if platform.machine() == "x86_64":
        for op in walk.prefixed(module, "vector."):
            if vectors.is_scalable(op):
                raise error_at(op, "this CPU has no scalable vectors")


def _link(module: ir.Operation) -> list[str]:
    """Return the runtime's functions that `module` needs, having refused a missing symbol."""
    imports = []
    for op in walk.ops(walk.body(module)):
        if op.name not in ("llvm.func", "llvm.mlir.global") or symbols.is_defined(op):
            continue
        name = walk.symbol_name(op)
        if name in _RUNTIME:
            imports.append(name)
        elif not (symbols.is_loaded(name) or name.startswith("llvm.")):
            for user in symbols.references(module).get(name, ()):
                raise error_at(user, f"@{name} has no body, and no loaded library defines it")
        if name == support.ALLOCATE:
            op.attributes["res_attrs"] = ir.Attribute.parse("[{llvm.noalias}]")
            op.attributes["no_unwind"] = op.attributes["will_return"] = ir.UnitAttr.get()
    return imports


def _allow_negative_strides(module: ir.Operation) -> None:
    """Take back the promise that MLIR makes for every access: that no index term is negative."""
    for op in walk.named(module, "llvm.getelementptr", "llvm.mul", "llvm.add"):
        with build.before(op):
            kept = walk.attributes(op)
            kept.pop("noWrapFlags" if op.name == "llvm.getelementptr" else "overflowFlags", None)
            rewrite.replace(op, [build.value(op.name, list(op.operands), op.result.type, kept)])
