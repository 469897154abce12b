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

T = TypeVar("T")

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


def compile_native(
    source: str, exports: Sequence[str], imports: Mapping[str, int] | None = None
) -> dict[str, int]:
    """Compile a part of the runtime, and return the addresses of the functions in `exports`."""
    stores = "".join(
        f"""
      %{name} = llvm.mlir.addressof @{name} : !llvm.ptr
      %{name}_at = llvm.getelementptr %table[{position}] : (!llvm.ptr) -> !llvm.ptr, i64
      llvm.store %{name}, %{name}_at : !llvm.ptr, !llvm.ptr"""
        for position, name in enumerate(exports)
    )
    with new_context():
        listing = f"llvm.func @list(%table: !llvm.ptr) {{ {stores} llvm.return }}"
        module = ir.Module.parse(source + listing)
        PassManager.parse("builtin.module(convert-to-llvm)").run(module.operation)
        engine = engine_for(module, opt_level=1)
    # It is kept for good, since it may run while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    for name, address in (imports or {}).items():
        link(engine, name, address)
    table = (ctypes.c_void_p * len(exports))()
    packed = ctypes.pointer(ctypes.c_void_p(ctypes.addressof(table)))
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.raw_lookup("list"))(ctypes.byref(packed))
    return dict(zip(exports, table, strict=True))


def once(make: Callable[[], T]) -> Callable[[], T]:
    """Like `functools.cache`, but two threads never both call `make`."""
    return cache(compiling()(cache(make)))
