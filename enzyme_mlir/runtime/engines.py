"""Making machine code in this process: a program's, and that of the runtime's own parts."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TypeVar

from mlir import ir
from mlir.execution_engine import ExecutionEngine
from mlir.passmanager import PassManager

from enzyme_mlir.compiling import compiling
from enzyme_mlir.dialect.io import new_context
from enzyme_mlir.files import packaged
from enzyme_mlir.ir import build, llvm, walk
from enzyme_mlir.ir.bindings import plain_ops

T = TypeVar("T")

_PREFIX = "_mlir_"
_LOWERING = "builtin.module(convert-scf-to-cf,convert-to-llvm)"

if sys.platform == "linux":
    # LLVM calls its routines for 128-bit numbers. MLIR has loaded it too, but for its own use only.
    ctypes.CDLL("libgcc_s.so.1", ctypes.RTLD_GLOBAL)


def engine_for(module: ir.Module, opt_level: int) -> ExecutionEngine:
    return ExecutionEngine(module, opt_level, enable_object_dump=False)  # type: ignore[call-arg]


def link(engine: ExecutionEngine, name: str, address: int) -> None:
    engine.raw_register_runtime(name, ctypes.c_void_p(address))


def trim_heap() -> None:
    """Give back the pages that a compilation freed. Otherwise glibc's heap grows with each one."""
    if hasattr(process := ctypes.CDLL(None), "malloc_trim"):
        process.malloc_trim(0)


def look_up(engine: ExecutionEngine, symbol: str) -> int:
    """Return the address of a symbol whose name starts with `_mlir_`, or 0.

    The engine looks only for the wrappers that it gives to functions, which have that prefix.
    """
    return engine.raw_lookup(symbol.removeprefix(_PREFIX)) or 0


def native_source(files: Sequence[str], constants: Mapping[str, str]) -> str:
    """Return these files of `native/` as one module, in which `#NAME` is one of `constants`."""
    aliases = "".join(f"#{name} = {value} " for name, value in constants.items())
    return aliases + "".join(packaged(f"runtime/native/{x}.mlir") for x in ("common", *files))


def compile_native(source: str, imports: Mapping[str, int]) -> dict[str, int]:
    """Compile a part of the runtime, and return the addresses of its `@_mlir_` functions.

    Every process waits for this, and LLVM takes some milliseconds for each function that it keeps.
    So the others are inlined unless they pass attributes to LLVM, and those that run seldom are not
    optimized.
    """
    with plain_ops(), new_context(), ir.Location.unknown():
        module, exports = ir.Module.parse(source), []
        PassManager.parse(_LOWERING).run(module.operation)
        for op in filter(walk.has_body, walk.ops(module.body)):
            name, marks = walk.symbol_name(op), op.attributes
            if name.startswith(_PREFIX):
                marks["no_inline"] = ir.UnitAttr.get()
                exports.append(name)
                _export(op)
            elif "passthrough" not in marks:
                marks["always_inline"] = ir.UnitAttr.get()
            marks["linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
        engine = engine_for(module, opt_level=1)
    # It is kept for good, since it may run while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    for name, address in imports.items():
        link(engine, name, address)
    return {name: look_up(engine, _PREFIX + name) for name in exports}


def _export(function: ir.Operation) -> None:
    """Give a function a public alias, for which the engine compiles no wrapper."""
    name = walk.symbol_name(function)
    attributes = {
        "sym_name": ir.StringAttr.get(_PREFIX + name),
        "alias_type": function.attributes["function_type"],
        "linkage": function.attributes["linkage"],
    }
    with build.after(function):
        alias = build.op("llvm.mlir.alias", attributes=attributes, regions=1)
    with ir.InsertionPoint(build.block(alias)):
        build.op("llvm.return", [llvm.address_of(name)])


def once(make: Callable[[], T]) -> Callable[[], T]:
    """Like `functools.cache`, but two threads never both call `make`."""
    return cache(compiling()(cache(make)))
