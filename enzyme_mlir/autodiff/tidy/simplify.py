"""Clean-up: MLIR's own passes, and what they cannot do for enzyme ops, which they don't know."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.dialect.checkpoints import keeping_checkpoints
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import hlo, rewrite, types, walk

_REMOVABLE = behaviour.PURE_ENZYME_OPS | {"enzyme.read", "enzyme.init", "enzyme.get"}


def simplify(op: ir.Operation) -> None:
    """Fold, merge and remove ops in a function or module until nothing more is dead."""
    with keeping_checkpoints(op):
        run_passes(op, "canonicalize,cse")
        while tidy_stablehlo(op) or _tidy(op):
            run_passes(op, "canonicalize,cse")
    _separate_poisons(op)


def _separate_poisons(root: ir.Operation) -> None:
    """Give each use of a poison handle its own, or a primal and its shadow would seem to alias."""
    for op in walk.named(root, "ub.poison"):
        if types.is_handle(op.result.type):
            for user, position in [(x.owner, x.operand_number) for x in op.result.uses][1:]:
                with ir.InsertionPoint(op):
                    user.operands[position] = op.clone().operation.result


def _tidy(root: ir.Operation) -> bool:
    """Remove unused enzyme ops and merge equal ones within a block. Return whether any went."""
    changed = False
    for op in walk.named(root, "enzyme.read", "enzyme.write"):
        changed |= _bypass_cast(op, op.name == "enzyme.write")
    for op in reversed(walk.named(root, *behaviour.DESCRIBED)):
        is_plain = len(op.results) and not len(op.regions) and behaviour.is_pure(op)
        if is_plain and not any(map(walk.is_used, op.results)):
            op.erase()
            changed = True
    seen: dict[tuple[object, ...], ir.Operation] = {}
    for op in walk.named(root, *_REMOVABLE):
        if not walk.is_used(op.result):
            op.erase()
            changed = True
        elif op.name in behaviour.PURE_ENZYME_OPS:
            key = (op.block, op.name, op.result.type, *op.operands, *op.attributes.values())
            first = seen.setdefault(key, op)
            if first != op:
                rewrite.replace(op, [first.result])
                changed = True
    return changed


def tidy_stablehlo(root: ir.Operation) -> bool:
    """The same for StableHLO ops, and for the loops and branches that hold them."""
    ops = [op for op in walk.prefixed(root, *hlo.PREFIXES) if op != root]
    if not ops:
        return False
    changed = False
    seen: dict[tuple[object, ...], ir.Operation] = {}
    for op in ops:
        # The reverse rule of a custom call may be nonlinear, as one that clips its seed is.
        is_mergeable = not hlo.has_effects(op) and op.name != "stablehlo.custom_call"
        if len(op.results) and not len(op.regions) and is_mergeable:
            key = (op.block, op.name, *op.results.types, *op.operands, *op.attributes.items())
            if (first := seen.setdefault(key, op)) != op:
                rewrite.replace(op, list(first.results))
                changed = True
    pending = [op for block in walk.blocks(root) for op in walk.ops(block)]
    while pending:
        op = pending.pop()
        removable = (hlo.is_hlo(op) or op.name in joins.STRUCTURED) and len(op.results)
        if removable and not any(map(walk.is_used, op.results)) and behaviour.is_pure(op):
            op.erase()
            changed = True
        else:
            pending += [inner for block in walk.blocks(op) for inner in walk.ops(block)]
    return changed


def _bypass_cast(op: ir.Operation, position: int) -> bool:
    """Have `op` use a buffer as it was before a cast that only forgot its strides."""
    cast = walk.definer(op.operands[position])
    if cast is None or cast.name != "memref.cast" or not types.is_memref(cast.operands[0].type):
        return False
    if types.shape(cast.operands[0].type) != types.shape(cast.result.type):
        return False
    op.operands[position] = cast.operands[0]
    return True
