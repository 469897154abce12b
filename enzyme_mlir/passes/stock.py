"""What MLIR's own passes would do for enzyme ops, if those were registered.

Transforms are imported only once enzyme ops are found, since most runs of a stock pass have none.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from enzyme_mlir.dialect import custom_rules
from enzyme_mlir.dialect.callees import MODULES
from enzyme_mlir.dialect.checkpoints import keeping_checkpoints
from enzyme_mlir.dialect.verifier import enzyme_ops
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import hlo, walk

_Run = Callable[[], None]


def _unregistered(targets: Sequence[ir.Operation]) -> list[ir.Operation]:
    ops = (op for target in targets for op in walk.nested(target))
    return [op for op in ops if not op.context.is_registered_operation(op.name)]


def _holds_our_ops(target: ir.Operation) -> bool:
    return bool(enzyme_ops(target)) or hlo.holds_hlo(target)


def _canonicalize(run: _Run, targets: Sequence[ir.Operation]) -> None:
    run()
    for target in filter(_holds_our_ops, targets):
        from enzyme_mlir.autodiff.tidy.cleanup import drop_unused_primals
        from enzyme_mlir.autodiff.tidy.simplify import simplify

        simplify(target)
        drop_unused_primals(target)


def _cse(run: _Run, targets: Sequence[ir.Operation]) -> None:
    run()
    for target in filter(_holds_our_ops, targets):
        from enzyme_mlir.autodiff.tidy.simplify import simplify

        simplify(target)


def _inline(run: _Run, targets: Sequence[ir.Operation]) -> None:
    for op in _unregistered(targets):
        if len(op.regions) == 1:
            raise error_at(op, f"inline cannot run around '{op.name}', an unknown op with a region")
    for target in filter(_holds_our_ops, targets):
        from enzyme_mlir.autodiff.prepare.inline import inline_around_enzyme_ops

        if target.name in MODULES:
            inline_around_enzyme_ops(target)
    _canonicalize(run, targets)


def _remove_dead_values(run: _Run, targets: Sequence[ir.Operation]) -> None:
    for op in _unregistered(targets):
        if op.name.startswith("enzyme.") and ("fn" in op.attributes or len(op.regions)):
            raise error_at(op, f"remove-dead-values cannot run until '{op.name}' is expanded")
    for op in (op for target in targets for op in walk.named(target, "func.func")):
        if any(name in op.attributes for name in custom_rules.ATTRIBUTES):
            raise error_at(op, "remove-dead-values cannot run on a function that names a rule")
    run()


_COMPLETIONS = {
    "canonicalize": _canonicalize,
    "cse": _cse,
    "inline": _inline,
    "remove-dead-values": _remove_dead_values,
}


def run(name: str, run_stock: _Run, targets: Sequence[ir.Operation]) -> None:
    """Run the stock pass `name`, which `run_stock` applies to each of `targets`."""
    with keeping_checkpoints(*targets):
        if name in _COMPLETIONS:
            _COMPLETIONS[name](run_stock, targets)
        else:
            run_stock()
