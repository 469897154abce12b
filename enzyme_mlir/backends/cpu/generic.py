"""Reading and building `linalg.generic`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from enzyme_mlir.ir import build, types


def maps(op: ir.Operation) -> list[ir.AffineMap]:
    return [ir.AffineMapAttr(x).value for x in ir.ArrayAttr(op.attributes["indexing_maps"])]


def is_parallel(op: ir.Operation) -> list[bool]:
    """Return, for each loop of `op`, whether it is parallel and not a reduction."""
    return ["parallel" in str(kind) for kind in ir.ArrayAttr(op.attributes["iterator_types"])]


def loop_of(expression: ir.AffineExpr) -> int | None:
    """Return the loop whose counter `expression` is, if it is nothing more."""
    return expression.position if isinstance(expression, ir.AffineDimExpr) else None


def projection(rank: int, loops: Sequence[int]) -> ir.AffineMap:
    return ir.AffineMap.get(rank, 0, [ir.AffineDimExpr.get(loop) for loop in loops])


def map_array(indexing: Sequence[ir.AffineMap]) -> ir.Attribute:
    return ir.ArrayAttr.get([ir.AffineMapAttr.get(each) for each in indexing])


def elementwise(
    inputs: Sequence[ir.Value], output: ir.Value, body: Callable[[list[ir.Value]], ir.Value]
) -> ir.Operation:
    """Build a generic that fills `output`, a tensor or buffer, from inputs of the same shape."""
    rank = len(types.shape(output.type))
    operands = [*inputs, output]
    parallel = ir.Attribute.parse("#linalg.iterator_type<parallel>")
    attributes = {
        "indexing_maps": map_array([ir.AffineMap.get_identity(rank)] * len(operands)),
        "iterator_types": ir.ArrayAttr.get([parallel] * rank),
        **build.segment_sizes(len(inputs), 1),
    }
    results = [output.type] if types.is_tensor(output.type) else []
    made = build.op("linalg.generic", operands, results, attributes, regions=1)
    block = build.block(made, [types.cell(operand.type) for operand in operands])
    with ir.InsertionPoint(block):
        build.op("linalg.yield", [body(list(block.arguments)[:-1])])
    return made
