"""Clean-up: MLIR's own passes, and what they cannot do for enzyme ops, which they don't know."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.dialect.checkpoints import keeping_checkpoints
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import hlo, rewrite, types, walk

_UNKNOWN = ("enzyme.", *hlo.PREFIXES)
_REMOVABLE = behaviour.PURE_ENZYME_OPS | {"enzyme.read", "enzyme.init", "enzyme.get"}


def simplify(op: ir.Operation) -> None:
    """Fold, merge and remove ops in a function or module until nothing more is dead."""
    with keeping_checkpoints(op):
        run_passes(op, "canonicalize,cse")
        while tidy_unknown_ops(op):
            run_passes(op, "canonicalize,cse")
    _separate_poisons(op)


def _separate_poisons(root: ir.Operation) -> None:
    """Give each use of a poison handle its own, or a primal and its shadow would seem to alias."""
    for op in walk.named(root, "ub.poison"):
        if types.is_handle(op.result.type):
            for user, position in [(x.owner, x.operand_number) for x in op.result.uses][1:]:
                with ir.InsertionPoint(op):
                    user.operands[position] = op.clone().operation.result


def tidy_unknown_ops(root: ir.Operation) -> bool:
    """Merge equal ops within a block, and erase dead ones. Return whether anything changed.

    That is for enzyme ops, StableHLO, the ops that have a user's rules, and what holds any of them.
    """
    prefixes = (*_UNKNOWN, *behaviour.DESCRIBED, *joins.STRUCTURED)
    ops = [op for op in walk.prefixed(root, *prefixes) if op != root]
    changed, seen, gone = False, dict[tuple[object, ...], ir.Operation](), set[ir.Operation]()
    for op in ops:
        if op.name in ("enzyme.read", "enzyme.write"):
            changed |= _bypass_cast(op, op.name == "enzyme.write")
        elif _is_mergeable(op):
            key = (op.block, op.name, *op.results.types, *op.operands, *op.attributes.items())
            if (first := seen.setdefault(key, op)) != op:
                rewrite.redirect(rewrite.uses_of(op), list(first.results))
    for op in reversed(ops):
        if op not in gone and _is_dead(op):
            gone.update(walk.nested(op)[1:])
            op.erase()
            changed = True
    return changed


def _is_mergeable(op: ir.Operation) -> bool:
    if not hlo.is_hlo(op):
        return op.name in behaviour.PURE_ENZYME_OPS
    # The reverse rule of a custom call may be nonlinear, as one that clips its seed is.
    return not (len(op.regions) or hlo.has_effects(op) or op.name == "stablehlo.custom_call")


def _is_dead(op: ir.Operation) -> bool:
    if not len(op.results) or any(map(walk.is_used, op.results)):
        return False
    ours = (inner.name for inner in walk.prefixed(op, "enzyme."))
    return op.name in _REMOVABLE or (behaviour.is_pure(op) and _REMOVABLE.issuperset(ours))


def _bypass_cast(op: ir.Operation, position: int) -> bool:
    """Have `op` use a buffer as it was before a cast that only forgot its strides."""
    cast = walk.definer(op.operands[position])
    if cast is None or cast.name != "memref.cast" or not types.is_memref(cast.operands[0].type):
        return False
    if types.shape(cast.operands[0].type) != types.shape(cast.result.type):
        return False
    op.operands[position] = cast.operands[0]
    return True
