"""From MLIR with derivative requests to functions that Python can call."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from numbers import Real
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Literal, overload

from mlir import ir

from enzyme_mlir.backends.cpu import emit
from enzyme_mlir.caching import cached_property
from enzyme_mlir.compiling import compiling
from enzyme_mlir.dialect import io
from enzyme_mlir.dialect.diagnostics import remarks_text
from enzyme_mlir.errors import Error, UnknownFunction, error_at, expect
from enzyme_mlir.files import read_file
from enzyme_mlir.ir import hlo, rewrite, walk
from enzyme_mlir.ir.bindings import plain_ops
from enzyme_mlir.ir.symbols import copy_of
from enzyme_mlir.passes.memory_budget import budget_in_bytes
from enzyme_mlir.passes.pipelines import expand_for_cpu, to_llvm
from enzyme_mlir.pickling import Picklable, Recipe
from enzyme_mlir.plugins import load_installed_plugins
from enzyme_mlir.program.jit import Jit, run_on_copy
from enzyme_mlir.program.jit import Settings as Settings
from enzyme_mlir.runtime.function import Function

if TYPE_CHECKING:
    from enzyme_mlir import launcher
    from enzyme_mlir.program.xla_jit import Xla

Source = str | bytes | os.PathLike[str] | ir.Module | ir.Operation | ir.OpView

TARGETS = ("cpu", "cuda", "xla")
TEXTS = ("mlir", "llvm", "asm", "remarks")
_DEFAULTS = Settings()


class Build(Picklable):
    """A module with its options and back ends, which a program and its functions share."""

    def __init__(self, module: ir.Module, target: str, settings: Settings) -> None:
        self.module, self.target, self.settings = module, target, settings
        self.back_ends: dict[str, Jit | Xla] = {}
        with compiling(), module.context:
            for scope in walk.named(module.operation, "builtin.module"):
                own = [op for op in walk.ops(walk.body(scope)) if op.name != "builtin.module"]
                back_end = self._back_end(copy_of(own, scope.location))
                for name in self.back_ends.keys() & back_end.names:
                    raise error_at(scope, f"two modules have a public function @{name}")
                self.back_ends.update(dict.fromkeys(back_end.names, back_end))

    def _back_end(self, module: ir.Module) -> Jit | Xla:
        if self.target == "xla":
            from enzyme_mlir.program.xla_jit import Xla

            return Xla(module)
        _refuse_stablehlo(module.operation)
        return Jit(module, self.settings)

    @compiling()
    def function(self, name: str) -> Function:
        function = self.back_ends[name].function(name)
        function._build = self
        return function

    def remarks(self) -> str:
        if self.target != "cpu":
            raise Error(f"a program for '{self.target}' has no remarks")
        jits = dict.fromkeys(x for x in self.back_ends.values() if isinstance(x, Jit))
        found = [remark for jit in jits for remark in jit.collect_remarks()]
        return remarks_text(found)

    @cached_property
    def _text(self) -> str:
        with compiling():
            return io.to_text(self.module, generic=True, debug_info=True)

    def _recipe(self) -> Recipe:
        return partial(_build_from_text, self._text, self.target, self.settings)


def _build_from_text(text: str, target: str, settings: Settings) -> Build:
    return Build(load(text), target, settings)


class Program(Picklable, Mapping[str, Function]):
    """The public functions of a module, by name."""

    def __init__(self, build: Build) -> None:
        self._build = build
        self._functions: dict[str, Function] = {}

    def _recipe(self) -> Recipe:
        return partial(Program, self._build)

    def __getitem__(self, name: str) -> Function:
        if name not in self:
            known = ", ".join(f"@{each}" for each in self) or "none"
            raise UnknownFunction(f"there is no public function @{name}; there are: {known}")
        if name not in self._functions:
            self._functions[name] = self._build.function(name)
        return self._functions[name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._build.back_ends

    def __iter__(self) -> Iterator[str]:
        return iter(self._build.back_ends)

    def __len__(self) -> int:
        return len(self._build.back_ends)

    def __repr__(self) -> str:
        return f"<enzyme_mlir program of {', '.join(f'@{name}' for name in self) or 'nothing'}>"

    def text(self, form: str = "mlir") -> str:
        """Return the module as "mlir" with its requests expanded, as "llvm" IR or as "asm".

        The "remarks" say what became of each loop and what is taped, in the code that calls run.
        """
        expect("form", form, str, "a string")
        if form not in TEXTS:
            raise Error(f"a program has no text '{form}'; there are: {', '.join(TEXTS)}")
        if form == "remarks":
            return self._build.remarks()
        return translate(self._build.module, form, self._build.settings).decode()


@overload
def compile(
    source: Source,
    *,
    target: Literal["cpu", "xla"] = "cpu",
    check_bounds: bool = True,
    memory_budget: float | str | None = None,
) -> Program: ...
@overload
def compile(
    source: Source,
    *,
    target: Literal["cuda"],
    check_bounds: bool = True,
    memory_budget: float | str | None = None,
) -> launcher.Program: ...
@overload
def compile(
    source: Source,
    *,
    target: str,
    check_bounds: bool = True,
    memory_budget: float | str | None = None,
) -> Program | launcher.Program: ...
def compile(
    source: Source,
    *,
    target: str = "cpu",
    check_bounds: bool = True,
    memory_budget: float | str | None = None,
) -> Program | launcher.Program:
    """Expand the requests in MLIR text, bytecode, a file or a module, and compile it.

    A module that is given is not changed. Anything wrong with the program raises `Error` here.
    With `check_bounds`, a call raises one for an access outside a buffer or tensor. On the CPU, a
    loop whose tape would exceed `memory_budget` is checkpointed. That is a number of bytes or a
    string such as "2G" or "50%", and by default a quarter of the machine's memory.
    """
    expect("target", target, str, "a string")
    if target not in TARGETS:
        raise Error(f"unknown target '{target}'; there are: {', '.join(TARGETS)}")
    expect("memory_budget", memory_budget, (Real, str, NoneType), "a number or a string")
    budget = None if memory_budget is None else str(memory_budget)
    return for_target(load(source), target, Settings(check_bounds, budget))


@compiling()
@plain_ops()
def for_target(module: ir.Module, target: str, settings: Settings) -> Program | launcher.Program:
    """Compile a module from `load` for one of `TARGETS`."""
    budget_in_bytes(settings.memory_budget)  # Refuses a bad one.
    if settings.memory_budget and target != "cpu":
        raise Error(f"a program for '{target}' has no memory budget")
    if target != "cuda":
        return Program(Build(module, target, settings))
    from enzyme_mlir import launcher
    from enzyme_mlir.program import cuda

    check_bounds = settings.check_bounds
    plan = cuda.plan_of(cuda.lowered(module, check_bounds))
    return launcher.Program(plan, remarks=partial(cuda.remarks_on, module, check_bounds))


@compiling()
def load(source: Source) -> ir.Module:
    """Return `source` as a verified module in a context of its own."""
    load_installed_plugins()
    filename = "<string>"
    if isinstance(source, os.PathLike):
        filename, source = os.fspath(source), read_file(Path(source))
    elif isinstance(source, (ir.Module, ir.Operation, ir.OpView)):
        source = io.to_text(source, generic=True, debug_info=True)
    elif isinstance(source, str) and re.fullmatch(r"[^\n{}]+\.mlir(bc)?", source):
        raise Error(f"a string is MLIR text; for a file, give pathlib.Path({source!r})")
    elif not isinstance(source, (str, bytes)):
        raise Error(f"cannot compile a {type(source).__name__}: give text, a path or a module")
    return read(source, filename)


def read(source: str | bytes, filename: str) -> ir.Module:
    """Parse text or bytecode into a module that is ready to be compiled."""
    module = io.parse(source, filename, allow_unregistered=True)
    rewrite.erase_unreachable_blocks(module.operation)
    return module


@compiling()
def translate(module: ir.Module, form: str, settings: Settings = _DEFAULTS) -> bytes:
    """Return `module`, which is not changed, as "mlir" or in a form that `emit` has."""
    scope = module.operation
    while [op.name for op in walk.ops(walk.body(scope))] == ["builtin.module"]:
        (scope,) = walk.ops(walk.body(scope))
    with module.context, scope.location:
        if form == "mlir":
            expanded = run_on_copy(scope, expand_for_cpu(**settings._asdict()))
            return io.to_text(expanded).encode()
        _refuse_stablehlo(scope)
        lowered = run_on_copy(scope, to_llvm(**settings._asdict()))
        return emit.emit(lowered.operation, form)


def _refuse_stablehlo(module: ir.Operation) -> None:
    for op in filter(hlo.is_hlo, walk.nested(module)):
        raise error_at(op, f"'{op.name}' can be compiled only by XLA, with the target 'xla'")
