"""Compiling the public functions of a module for calls from this process."""

from __future__ import annotations

from collections.abc import Callable, Collection

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import NOALIAS, POINTER_ESCAPES, ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.autodiff.requests.regions import outline_regions
from enzyme_mlir.backends.cpu import entry
from enzyme_mlir.backends.cpu.llvm import pointers
from enzyme_mlir.caching import cached_property
from enzyme_mlir.codegen import overlaps, symbols
from enzyme_mlir.codegen.signatures import signature_of
from enzyme_mlir.compiling import compiling
from enzyme_mlir.dialect import io
from enzyme_mlir.errors import Error
from enzyme_mlir.ir import build, types, walk
from enzyme_mlir.program.hosted import Hosted
from enzyme_mlir.runtime.function import Code, Function
from enzyme_mlir.runtime.signature import Signature

Expand = Callable[[ir.Operation], None]
_Functions = dict[str, ir.Operation]

_ADDRESS_TAKERS = ("memref.extract_aligned_pointer_as_index", *POINTER_ESCAPES)


class Jit:
    """Lowers a module at once, so that its errors show, and makes machine code on demand.

    The usual code assumes that the buffers of a call are distinct, which spares tapes and lets LLVM
    vectorize. A call that breaks this gets general code, compiled from the source again.
    """

    def __init__(self, source: ir.Module, expand: Expand, check_bounds: bool) -> None:
        self._source, self._expand, self._check_bounds = source, expand, check_bounds
        self._signatures: dict[str, Signature] = {}
        self._refusals: dict[str, Error] = {}
        self.names: list[str] = []
        for function in symbols.public_functions(source.operation):
            self.names.append(name := walk.symbol_name(function))
            try:
                self._signatures[name] = signature_of(function)
            except Error as refusal:
                self._refusals[name] = refusal
        # State in globals must be one for all calls, so such a module is compiled only once.
        self._has_state = any(map(is_variable, walk.ops(source.body)))
        self._usual = self._lower(general=self._has_state)

    def function(self, name: str) -> Function:
        if name in self._refusals:
            raise Error(self._refusals[name].message, self._refusals[name].position)
        return Function(self._signatures[name], self)

    def source_text(self) -> str:
        """Return the module as it was given, with its requests and locations."""
        with compiling():
            return io.to_text(self._source, generic=True, debug_info=True)

    def code(self, name: str, general: bool) -> Code:
        with compiling(), self._source.context:
            lowered = self._general if general and not self._has_state else self._usual
            return lowered.code(name, alone=not self._has_state)

    def written(self, name: str) -> Collection[int]:
        with compiling(), self._source.context:
            return self._written[name]

    @cached_property
    def _general(self) -> Hosted:
        return self._lower(general=True)

    @cached_property
    def _written(self) -> dict[str, set[int]]:
        module, functions = self._copy(general=False)
        functions = self._expand_in(module, functions)
        aliasing, written = ModuleAliasing(Symbols(module.operation)), {}
        # An op of unknown effects can reach a buffer that it is not given only by its address.
        leaks = not all(map(_is_only_compared, walk.named(module.operation, *_ADDRESS_TAKERS)))
        for name, function in functions.items():
            summary = aliasing.summaries[function]
            changed = [
                x
                for x in summary.memories
                if x.written or (summary.opaque and (leaks or x.travels))
            ]
            written[name] = {position for memory in changed for position in memory.arguments}
        return written

    def _copy(self, general: bool) -> tuple[ir.Module, _Functions]:
        """Return a copy of the source, and the function to call for each name."""
        module = symbols.copy_of(walk.ops(self._source.body), self._source.operation.location)
        table, used = ir.SymbolTable(module.operation), symbols.references(module.operation)
        functions = {}
        for name in self._signatures:
            function = table[name].operation
            if function.name == "func.func" and (marks := _marks(function, general)) is not None:
                if name in used:
                    with build.after(function):
                        function = function.clone().operation
                    table.insert(function)
                function.attributes["arg_attrs"] = marks
            functions[name] = function
        return module, functions

    def _expand_in(self, module: ir.Module, functions: _Functions) -> _Functions:
        """Expand the requests, and find the functions again."""
        names = {name: walk.symbol_name(function) for name, function in functions.items()}
        self._expand(module.operation)
        table = ir.SymbolTable(module.operation)
        return {name: table[symbol].operation for name, symbol in names.items()}

    def _lower(self, general: bool) -> Hosted:
        with self._source.context, self._source.operation.location:
            module, functions = self._copy(general)
            outline_regions(module.operation)
            overlaps.check_overlaps(module.operation, general)
            functions = self._expand_in(module, functions)
            pointers.mark_accesses(module.operation, self._check_bounds)
            for op in walk.ops(module.body):
                if symbols.is_defined(op):
                    op.attributes["sym_visibility"] = ir.StringAttr.get("private")
            table, entries = ir.SymbolTable(module.operation), {}
            for name, function in functions.items():
                with ir.InsertionPoint(module.body), function.location:
                    made = entry.build_entry("enzyme.entry", function, self._signatures[name])
                entries[name] = table.insert(made).value
            return Hosted(module, entries, general)


def _is_only_compared(address: ir.Operation) -> bool:
    def users(op: ir.Operation) -> list[ir.Operation]:
        return [] if op.name == "arith.cmpi" else [x for y in op.results for x in walk.users(y)]

    return all(behaviour.dialect(op.name) == "arith" for op in post_order(users(address), users))


def is_variable(op: ir.Operation) -> bool:
    return op.name in ("memref.global", "llvm.mlir.global") and "constant" not in op.attributes


def _marks(function: ir.Operation, general: bool) -> ir.Attribute | None:
    """Return the argument attributes that the function has as an entry, if they differ."""
    inputs, given = walk.function_type(function).inputs, function.attributes.get("arg_attrs")
    old = [ir.DictAttr.get({})] * len(inputs) if given is None else list(ir.ArrayAttr(given))
    new = []
    for type_, marks in zip(inputs, old, strict=True):
        entries = map(ir.DictAttr(marks).__getitem__, range(len(ir.DictAttr(marks))))
        kept = {mark.name: mark.attr for mark in entries if mark.name != NOALIAS}
        if types.is_memref(type_) and not general:
            kept[NOALIAS] = ir.UnitAttr.get()
        new.append(ir.DictAttr.get(kept))
    return ir.ArrayAttr.get(new) if new != old else None
