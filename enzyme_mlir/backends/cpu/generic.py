"""Reading and building `linalg.generic`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from enzyme_mlir.ir import linalg, types


def maps(op: ir.Operation) -> list[ir.AffineMap]:
    return [ir.AffineMapAttr(x).value for x in ir.ArrayAttr(op.attributes["indexing_maps"])]


def is_parallel(op: ir.Operation) -> list[bool]:
    """Return, for each loop of `op`, whether it is parallel and not a reduction."""
    return ["parallel" in str(kind) for kind in ir.ArrayAttr(op.attributes["iterator_types"])]


def loop_of(expression: ir.AffineExpr) -> int | None:
    """Return the loop whose counter `expression` is, if it is nothing more."""
    return expression.position if isinstance(expression, ir.AffineDimExpr) else None


def map_array(indexing: Sequence[ir.AffineMap]) -> ir.Attribute:
    return ir.ArrayAttr.get([ir.AffineMapAttr.get(each) for each in indexing])


def elementwise(
    inputs: Sequence[ir.Value], output: ir.Value, body: Callable[[list[ir.Value]], ir.Value]
) -> ir.Operation:
    """Build a generic that fills `output`, a tensor or buffer, from inputs of the same shape.

    `body` gets an element of each input, and then of the output.
    """
    rank = len(types.shape(output.type))
    indexing = [ir.AffineMap.get_identity(rank)] * (len(inputs) + 1)
    return linalg.generic(inputs, [output], indexing, [False] * rank, lambda x: [body(x)])
