"""Running MLIR's passes, and our own rewrites, on a module."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from mlir import ir

from enzyme_mlir.autodiff.tidy.simplify import run_passes
from enzyme_mlir.ir import build, rewrite, walk

Rewrite = Callable[[ir.Operation], Sequence[ir.Value] | None]
"""Builds what replaces an op and returns its results, or returns None to keep the op."""

TO_BRANCHES = (
    "func.func(lower-vector-mask,lower-vector-multi-reduction)",
    "memref-expand",
    "expand-strided-metadata",
    "lower-affine",
    "convert-math-to-funcs",
    "convert-scf-to-cf",
    "convert-vector-to-llvm{force-32bit-vector-indices=false}",
)
"""From loops and vector ops to what each target converts to the LLVM dialect in its own way."""


def apply(module: ir.Operation, rewrites: Mapping[str, Rewrite]) -> None:
    """Rewrite each op that `rewrites` names, inner ops first."""
    for op in walk.named(module, *rewrites):
        with build.before(op):
            values = rewrites[op.name](op)
        if values is not None:
            rewrite.replace(op, values)


def run(module: ir.Operation, *passes: str) -> None:
    run_passes(module, ",".join(passes))
