"""A module as optimised LLVM IR, assembly or an object file for this CPU."""

from __future__ import annotations

import re

from mlir import ir

from enzyme_mlir.codegen.llvm_tools import run_tool

CPU = "native"


def optimize(module: ir.Operation, *flags: str) -> bytes:
    """Run LLVM's optimizer on a module of the LLVM dialect, and return what it prints."""
    from mlir.dialects.llvm import translate_module_to_llvmir  # type: ignore[attr-defined]

    return run_tool("opt", *_flags(), *flags, source=translate_module_to_llvmir(module).encode())


def emit(module: ir.Operation, form: str) -> bytes:
    """Return a module of the LLVM dialect as "llvm" IR, as "asm" or as an "object"."""
    text = optimize(module, "-S")
    if form == "llvm":
        return text
    flags = "-relocation-model=pic", f"-filetype={'asm' if form == 'asm' else 'obj'}"
    return run_tool("llc", *_flags(), *flags, *_in_line(text), source=text)


def _flags() -> list[str]:
    triple = run_tool("llvm-config", "--host-target").decode().strip()
    return ["-O3", f"-mtriple={triple}", f"-mcpu={CPU}"]


def _in_line(text: bytes) -> list[str]:
    """Return flags that expand what LLVM would call a support library for, on wide integers."""
    # LLVM aborts when it expands a conversion of those to a float of over 64 bits.
    aborts = re.search(rb"[su]itofp .*\bi(6[5-9]|[7-9]\d|\d{3,})\b.* to .*(x86_fp80|fp128)", text)
    return ["-expand-div-rem-bits=64", *["-expand-fp-convert-bits=64"] * (not aborts)]
