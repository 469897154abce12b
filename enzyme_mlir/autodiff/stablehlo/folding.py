"""The few algebraic rewrites of StableHLO that make a derivative readable. XLA does the rest."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.tidy.simplify import tidy_unknown_ops
from enzyme_mlir.ir import build, hlo, rewrite, walk

_MOVES = tuple(
    f"stablehlo.{name}" for name in ("broadcast_in_dim", "reshape", "slice", "transpose")
)
_NEUTRAL = {
    "stablehlo.add": (0, (0, 1)),
    "stablehlo.subtract": (0, (1,)),
    "stablehlo.multiply": (1, (0, 1)),
    "stablehlo.divide": (1, (1,)),
}
"""The number that changes nothing, and where it may stand."""


def _folded(op: ir.Operation) -> ir.Value | None:
    if not hlo.is_static(op):
        return None
    operands, result = list(op.operands), op.result
    source = walk.definer(operands[0])
    if op.name in _NEUTRAL:
        neutral, places = _NEUTRAL[op.name]
        found = [operands[1 - i] for i in places if hlo.number_in(operands[i]) == neutral]
        return found[0] if found and found[0].type == result.type else None
    if op.name in _MOVES and source is not None and source.name == "stablehlo.constant":
        number = source.attributes["value"]
        if isinstance(number, ir.DenseElementsAttr) and hlo.number_in(operands[0]) is not None:
            splat = ir.DenseElementsAttr.get_splat(result.type, number.get_splat_value())
            return build.value(source.name, [], result.type, {"value": splat})
    if source is not None and source.name == op.name == "stablehlo.reshape":
        return hlo.reshape(source.operands[0], hlo.shape(result))
    if source is not None and source.name == op.name == "stablehlo.transpose":
        first, second = (walk.integers(each, "permutation") for each in (source, op))
        return hlo.transpose(source.operands[0], [first[axis] for axis in second])
    orders = [
        walk.integers(op, x) for x in ("broadcast_dimensions", "permutation") if x in op.attributes
    ]
    is_identity = result.type == operands[0].type and all(x == sorted(x) for x in orders)
    return operands[0] if is_identity else None


def fold(root: ir.Operation) -> None:
    """Fold idle ops and moves of constants, then merge equal ops and drop dead ones."""
    rewrite.apply_to_values(root, (*_MOVES, *_NEUTRAL, "stablehlo.convert"), _folded)
    tidy_unknown_ops(root)
