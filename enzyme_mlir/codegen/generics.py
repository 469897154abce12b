"""Reading and building `linalg.generic`, and running its body on vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from mlir import ir

from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.simd import Positions
from enzyme_mlir.ir import build, linalg, types, walk

T = TypeVar("T")

NAME = "linalg.generic"

_OPERATORS: dict[type, Callable[[Positions, Positions], Positions]] = {
    ir.AffineAddExpr: np.add,
    ir.AffineMulExpr: np.multiply,
    ir.AffineModExpr: np.mod,
    ir.AffineFloorDivExpr: np.floor_divide,
    ir.AffineCeilDivExpr: lambda a, b: -(-a // b),
}


def maps(op: ir.Operation) -> list[ir.AffineMap]:
    return [ir.AffineMapAttr(x).value for x in ir.ArrayAttr(op.attributes["indexing_maps"])]


def is_parallel(op: ir.Operation) -> list[bool]:
    """Return, for each loop of `op`, whether it is parallel and not a reduction."""
    return ["parallel" in str(kind) for kind in ir.ArrayAttr(op.attributes["iterator_types"])]


def loop_of(expression: ir.AffineExpr) -> int | None:
    """Return the loop whose induction variable `expression` is, if it is nothing more."""
    return expression.position if isinstance(expression, ir.AffineDimExpr) else None


def depends_on(expression: ir.AffineExpr, loop: int) -> bool:
    if isinstance(expression, (ir.AffineDimExpr, ir.AffineConstantExpr)):
        return loop_of(expression) == loop
    binary = ir.AffineBinaryExpr(expression)
    return depends_on(binary.lhs, loop) or depends_on(binary.rhs, loop)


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


def iterations(op: ir.Operation, extent_of: Callable[[ir.Value, int], T]) -> list[T]:
    """Return how often each loop runs, as `extent_of` an operand's axis that the loop indexes."""
    axes = {
        loop_of(expression): (operand, axis)
        for operand, map_ in zip(op.operands, maps(op), strict=True)
        for axis, expression in enumerate(map_.results)
    }
    return [extent_of(*axes[loop]) for loop in range(maps(op)[0].n_dims)]


def evaluate(expression: ir.AffineExpr, ivs: Sequence[Positions]) -> Positions:
    if isinstance(expression, ir.AffineDimExpr):
        return ivs[expression.position]
    if isinstance(expression, ir.AffineConstantExpr):
        return np.asarray(expression.value)
    binary = ir.AffineBinaryExpr(expression)
    operator = _OPERATORS[type(expression)]
    return operator(evaluate(binary.lhs, ivs), evaluate(binary.rhs, ivs))


def is_scalar_arithmetic(body: ir.Block) -> bool:
    return all(
        op.name.startswith(("arith.", "math.", "linalg.index", "linalg.yield", "tensor.yield"))
        and all(simd.is_scalar(value.type) for value in (*op.operands, *op.results))
        for op in walk.ops(body)
    )


def on_vectors(
    body: ir.Block,
    arguments: Sequence[ir.Value],
    ivs: Sequence[Positions | ir.Value],
    length: int,
) -> list[ir.Value]:
    """Build `body` on vectors of `length` elements. Return what it yields."""
    vectors: dict[ir.Value, ir.Value] = dict(zip(body.arguments, arguments, strict=True))
    *ops, last = walk.ops(body)

    def widened(op: ir.Operation) -> list[ir.Value]:
        return [vectors[x] if x in vectors else simd.splat(x, length) for x in op.operands]

    for op in ops:
        with op.location:
            if op.name == "linalg.index":
                iv = ivs[ir.IntegerAttr(op.attributes["dim"]).value]
                made = [iv if isinstance(iv, ir.Value) else simd.index_vector(iv)]
            elif op.name == "arith.constant":
                made = [simd.splat(op.clone().operation.result, length)]
            else:
                results = [simd.flat_vector(length, type_) for type_ in op.results.types]
                made = list(build.op(op.name, widened(op), results, walk.attributes(op)).results)
        vectors.update(zip(op.results, made, strict=True))
    return widened(last)
