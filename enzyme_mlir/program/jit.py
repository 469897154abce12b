"""Compiling the public functions of a module for calls from this process."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from mlir import ir
from mlir.execution_engine import ExecutionEngine

from enzyme_mlir.analysis.aliasing import POINTER_ESCAPES, ModuleAliasing, leaks_address
from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.backends.cpu.entry import entries_of
from enzyme_mlir.backends.cpu.library import errors_of, imports_of
from enzyme_mlir.backends.cpu.llvm.call_graph import uses_in
from enzyme_mlir.caching import cached_property
from enzyme_mlir.codegen.signatures import signature_of
from enzyme_mlir.compiling import compiling
from enzyme_mlir.dialect import io
from enzyme_mlir.dialect.requests import REQUESTS
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import remarks, symbols, walk
from enzyme_mlir.ir.bindings import plain_ops
from enzyme_mlir.passes.manager import run_pipeline, without_optimizations
from enzyme_mlir.passes.pipelines import expand_for_cpu, to_llvm
from enzyme_mlir.runtime import engines, native
from enzyme_mlir.runtime.function import Code, Function

_ADDRESS_TAKERS = ("memref.extract_aligned_pointer_as_index", *POINTER_ESCAPES)
_LOOPS = ("affine.for", "affine.parallel", "scf.for", "scf.parallel")


class Settings(NamedTuple):
    """The options of `compile` that its pipeline takes."""

    check_bounds: bool = True
    memory_budget: str | None = None


class Jit:
    """Lowers a module at once, so that its errors show, and makes machine code on demand.

    The usual code assumes that the buffers of a call are distinct, which spares tapes and lets LLVM
    vectorize. A call that breaks this gets general code, compiled from the source again. So
    does one whose tape would exceed the memory budget, which gets code with checkpoints.

    A public function that is differentiated is often not called itself. If it has loop nests, it is
    lowered apart: at once without optimizations, for its errors, and with them at its first call.
    """

    def __init__(self, source: ir.Module, settings: Settings) -> None:
        self._source, self._settings = source, settings
        self._public = {walk.symbol_name(x): x for x in symbols.public_functions(source.operation)}
        self.names = list(self._public)
        # State in globals must be one for all calls, so such a module is compiled only once.
        self._has_state = any(map(is_variable, walk.ops(source.body)))
        self._usual = self._has_state, self._has_state
        self._deferred = [] if self._has_state else _differentiated_nests(source.operation)
        self._lowered = {(*self._usual, False): self._lower(*self._usual, False)}
        if self._deferred:
            passes = without_optimizations(self._passes(*self._usual))
            run_pipeline(self._part(is_deferred=True).operation, passes)

    def function(self, name: str) -> Function:
        with compiling(), self._source.context:
            return Function(signature_of(self._public[name]), self)

    def source_text(self) -> str:
        """Return the module as it was given, with its requests and locations."""
        with compiling():
            return io.to_text(self._source, generic=True, debug_info=True)

    def collect_remarks(self) -> list[remarks.Remark]:
        """Lower the usual code again, and return what the passes say of it."""
        with compiling(), self._source.context, remarks.collecting() as found:
            run_on_copy(self._source.operation, self._passes(*self._usual))
        return found

    def code(self, name: str, general: bool, over_budget: bool = False) -> Code:
        with compiling(), plain_ops(), self._source.context:
            version = self._usual if self._has_state else (general, over_budget)
            if (key := (*version, self._public[name] in self._deferred)) not in self._lowered:
                self._lowered[key] = self._lower(*key)
            return self._lowered[key].code(name, alone=not self._has_state)

    def written(self, name: str) -> Collection[int]:
        with compiling(), self._source.context:
            return self._written[name]

    @cached_property
    def _written(self) -> dict[str, set[int]]:
        passes = expand_for_cpu(True, self._settings.check_bounds, memory_budget="inf")
        module = run_on_copy(self._source.operation, passes)
        aliasing, written = ModuleAliasing(Symbols(module.operation)), {}
        # An op of unknown effects can reach a buffer that it is not given only by its address.
        leaks = any(map(leaks_address, walk.named(module.operation, *_ADDRESS_TAKERS)))
        for name, function in entries_of(module.operation).items():
            summary = aliasing.summaries[function]
            changed = [
                x
                for x in summary.memories
                if x.written or (summary.opaque and (leaks or x.travels))
            ]
            written[name] = {position for memory in changed for position in memory.arguments}
        return written

    def _passes(self, general: bool, over_budget: bool) -> list[str]:
        check_bounds, memory_budget = self._settings
        return to_llvm(True, check_bounds, general, memory_budget, over_budget)

    def _lower(self, general: bool, over_budget: bool, is_deferred: bool) -> _Lowered:
        module = self._part(is_deferred)
        run_pipeline(module.operation, self._passes(general, over_budget))
        return _Lowered(module)

    def _part(self, is_deferred: bool) -> ir.Module:
        """Copy the source, with only the deferred functions public, or only the others."""
        source, deferred = self._source.operation, set(self._deferred)
        ops = walk.ops(walk.body(source))
        if is_deferred:
            needed = set(post_order(deferred, _uses(source)))
            ops = [x for x in ops if x in needed or x.name != "func.func"]
        part = symbols.copy_of(ops, source.location)
        for op, copy in zip(ops, walk.ops(part.body), strict=True):
            if op.name == "func.func" and (op in deferred) != is_deferred:
                copy.attributes["sym_visibility"] = ir.StringAttr.get("private")
        return part


def _differentiated_nests(module: ir.Operation) -> list[ir.Operation]:
    """Return the public functions that requests name, and that run loop nests but no requests."""
    ops, public = walk.ops(walk.body(module)), symbols.public_functions(module)
    if len(public) < 2 or any(x.name not in ("func.func", "memref.global") for x in ops):
        return []
    named = {walk.text(x, "fn") for x in walk.named(module, *REQUESTS)}
    nests = {walk.function_of(x) for x in walk.named(module, *_LOOPS) if _is_in_loop(x)}
    if not nests or not (subjects := [x for x in public if walk.symbol_name(x) in named]):
        return []
    uses, asking = _uses(module), set(map(walk.function_of, walk.prefixed(module, "enzyme.")))
    reached = {x: set(post_order([x], uses)) for x in subjects}
    return [x for x in subjects if reached[x] & nests and not reached[x] & asking]


def _is_in_loop(op: ir.Operation) -> bool:
    return any(x.name in _LOOPS for x in walk.ancestors(op))


def _uses(module: ir.Operation) -> Callable[[ir.Operation], Iterable[ir.Operation]]:
    """Return what finds the symbols that a function names, in its body or as its rules."""
    table, used = Symbols(module), dict[ir.Operation, list[ir.Operation]]()
    for name, users in symbols.references(module).items():
        for user in users if name in table else ():
            used.setdefault(walk.function_of(user) or user, []).append(table[name])
    return lambda function: used.get(function, ())


def run_on_copy(module: ir.Operation, passes: list[str]) -> ir.Module:
    with module.context:
        copy = symbols.copy_of(walk.ops(walk.body(module)), module.location)
    run_pipeline(copy.operation, passes)
    return copy


class _Lowered:
    """A hosted module in the LLVM dialect, and the engines made from it."""

    def __init__(self, module: ir.Module) -> None:
        self._module, self._entries = module, entries_of(module.operation)
        self._imports, self._errors = imports_of(module.operation), errors_of(module.operation)
        self._used_by = uses_in(module.operation)
        self._roots = list(filter(_is_needed_unnamed, walk.ops(module.body)))
        self._engines: dict[str | None, ExecutionEngine] = {}

    def code(self, name: str, alone: bool) -> Code:
        """Compile the entry for `name`: `alone`, or in one engine with all the others."""
        key, entry = name if alone else None, self._entries[name]
        if key not in self._engines:
            module = self._module
            if alone and len(self._entries) > 1:
                needed = post_order([entry, *self._roots], self._used_by)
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
            engines.link(engine, name, native.address_of(name))
        return engine


def _is_needed_unnamed(op: ir.Operation) -> bool:
    """A list of constructors is, and so is a weak function, which LLVM itself may come to call."""
    is_weak = "<weak>" in str(op.attributes.get("linkage"))
    return is_weak or op.name not in ("llvm.func", "llvm.mlir.global")


def is_variable(op: ir.Operation) -> bool:
    return op.name in ("memref.global", "llvm.mlir.global") and "constant" not in op.attributes
