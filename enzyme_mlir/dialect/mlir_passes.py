"""Running MLIR's own passes."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from mlir import ir
from mlir.passmanager import PassManager

from enzyme_mlir.dialect.diagnostics import mlir_errors

_MANAGERS: WeakKeyDictionary[ir.Context, dict[str, PassManager]] = WeakKeyDictionary()
"""Kept because setting `canonicalize` up costs more than running it on a small function."""
_REUSABLE = frozenset({"canonicalize", "cse"})
"""Others may remember ops of their last run, as `convert-math-to-funcs` does."""
CANONICALIZE = (
    "canonicalize{disable-patterns={'{anonymous}::ForOpTensorCastFolder',"
    "'(anonymous namespace)::ForOpTensorCastFolder'}}"
)
"""That pattern, as GCC and Clang name it, assumes that a carry keeps its first shape."""


def run_passes(op: ir.Operation, *passes: str) -> None:
    """Run upstream passes on a function or module. They may abort on invalid IR, so verify it."""
    pipeline = ",".join(passes)
    is_reusable = _REUSABLE.issuperset(pipeline.split(","))
    managers = _MANAGERS.setdefault(op.context, {}) if is_reusable else {}
    text = f"{op.name}({pipeline.replace('canonicalize', CANONICALIZE)})"
    if text not in managers:
        managers[text] = PassManager.parse(text, op.context)
        managers[text].enable_verifier(False)
    with mlir_errors():
        op.verify()
        managers[text].run(op)
