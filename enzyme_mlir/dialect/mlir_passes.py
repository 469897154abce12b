"""Running MLIR's own passes."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from mlir import ir
from mlir.passmanager import PassManager

from enzyme_mlir.dialect.checkpoints import UNROLL
from enzyme_mlir.dialect.diagnostics import mlir_errors
from enzyme_mlir.ir import hlo, walk

_MANAGERS: WeakKeyDictionary[ir.Context, dict[str, PassManager]] = WeakKeyDictionary()
"""Kept because setting `canonicalize` up costs more than running it on a small function."""
_REUSABLE = frozenset({"canonicalize", "cse"})
"""Others may remember ops of their last run, as `convert-math-to-funcs` does."""
_MAX_COMPARED_RESULTS = 64


def _canonicalize(*disabled: str) -> str:
    """GCC and Clang name a pattern differently."""
    names = (
        f"'{scope}::{x}'" for x in disabled for scope in ("{anonymous}", "(anonymous namespace)")
    )
    return f"canonicalize{{disable-patterns={{{','.join(names)}}}}}"


CANONICALIZE = _canonicalize("ForOpTensorCastFolder")
"""That pattern assumes that a carry keeps its first shape."""


def _canonicalize_for(op: ir.Operation) -> str:
    joins, disabled = walk.named(op, "scf.for", "scf.if", "scf.while"), ["ForOpTensorCastFolder"]
    if any(len(x.results) > _MAX_COMPARED_RESULTS for x in joins):
        # This compares all pairs of an op's results, whenever one of them changes.
        disabled.append("RemoveDuplicateSuccessorInputUses")
    if any(hlo.integer(x, UNROLL) == 1 for x in joins):
        disabled.append("SimplifyTrivialLoops")
    return _canonicalize(*disabled)


def run_passes(op: ir.Operation, *passes: str) -> None:
    """Run upstream passes on a function or module. They may abort on invalid IR, so verify it."""
    pipeline = ",".join(passes)
    is_reusable = _REUSABLE.issuperset(pipeline.split(","))
    managers = _MANAGERS.setdefault(op.context, {}) if is_reusable else {}
    if "canonicalize" in pipeline:
        pipeline = pipeline.replace("canonicalize", _canonicalize_for(op))
    text = f"{op.name}({pipeline})"
    if text not in managers:
        managers[text] = PassManager.parse(text, op.context)
        managers[text].enable_verifier(False)
    with mlir_errors():
        op.verify()
        managers[text].run(op)
