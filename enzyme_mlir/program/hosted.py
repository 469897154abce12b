"""Machine code that runs in this process, with the runtime's memory, threads and checks."""

from __future__ import annotations

from mlir import ir
from mlir.execution_engine import ExecutionEngine

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.backends.cpu.exports import entries_of
from enzyme_mlir.backends.cpu.failures import errors_of
from enzyme_mlir.backends.cpu.library import imports_of
from enzyme_mlir.backends.cpu.llvm.linking import References
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import symbols, walk
from enzyme_mlir.runtime import engines, library
from enzyme_mlir.runtime.function import Code


class Hosted:
    """A module in the LLVM dialect, linked to the runtime, and the engines made from it."""

    def __init__(self, module: ir.Module) -> None:
        self._module, self._entries = module, entries_of(module.operation)
        self._imports = imports_of(module.operation)
        self._errors = errors_of(module.operation)
        self._references = References(module.operation)
        self._roots = self._references.roots(leaving_out=set(self._entries.values()))
        self._engines: dict[str | None, ExecutionEngine] = {}

    def code(self, name: str, alone: bool) -> Code:
        """Compile the entry for `name`: `alone`, or in one engine with all the others."""
        key, entry = name if alone else None, self._entries[name]
        if key not in self._engines:
            module = self._module
            if alone and len(self._entries) > 1:
                needed = post_order([entry, *self._roots], self._references.used_by)
                module = symbols.copy_of(needed, module.operation.location)
            self._engines[key] = self._engine(module)
        if not (address := engines.look_up(self._engines[key], walk.symbol_name(entry))):
            problem = "calls a routine for its number types that no loaded library defines"
            raise error_at(entry, f"LLVM's code for @{name} {problem}")
        engines.trim_heap()
        return Code(address, self._errors, self._engines[key])

    def _engine(self, module: ir.Module) -> ExecutionEngine:
        try:
            engine = engines.engine_for(module, opt_level=3)
        except RuntimeError as error:
            raise error_at(module.operation, f"LLVM cannot compile this module: {error}") from None
        for name in self._imports:
            engines.link(engine, name, library.FUNCTIONS[name]())
        return engine
