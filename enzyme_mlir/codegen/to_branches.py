"""The part of the conversion to the LLVM dialect that all targets share."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.codegen.llvm_accesses import mend_accesses
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import walk

_PASSES = (
    "func.func(lower-vector-mask,lower-vector-multi-reduction)",
    "memref-expand",
    "expand-strided-metadata",
    "lower-affine",
    "convert-math-to-funcs",
    # To be able to undo them, the pass would note every move of an op at each split of its block.
    "convert-scf-to-cf{allow-pattern-rollback=false}",
    "convert-vector-to-llvm{force-32bit-vector-indices=false}",
)


def to_branches(module: ir.Operation, *then: str) -> None:
    """Lower loops and vector ops, and `then` run the passes with which a target goes on."""
    mend_accesses(module)
    run_passes(module, *_PASSES, *then)


def refuse_leftovers(module: ir.Operation, prefixes: tuple[str, ...], message: str) -> None:
    """Refuse an op whose name has none of the `prefixes`. It takes the place of `{}`."""
    left = [op for op in walk.nested(module)[1:] if not op.name.startswith(prefixes)]
    # A cast is only the trace of an op that stayed behind.
    for op in sorted(left, key=lambda op: op.name.startswith("builtin.")):
        raise error_at(op, message.format(op.name))
