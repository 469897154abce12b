"""Building `linalg.generic`, and the maps, sums and broadcasts that are special cases of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module

from mlir import ir

from enzyme_mlir.ir import build, types

Body = Callable[[list[ir.Value]], Sequence[ir.Value]]


def projection(rank: int, axes: Sequence[int]) -> ir.AffineMap:
    return ir.AffineMap.get(rank, 0, [ir.AffineExpr.get_dim(axis) for axis in axes])


def indexing_maps(op: ir.Operation) -> list[ir.AffineMap] | None:
    """Return the map of each operand of a structured op, named or generic."""
    # `mlir.dialects.linalg` has the same function, but takes 0.1 s to import.
    maps = import_module("mlir._mlir_libs._mlirDialectsLinalg").get_indexing_maps(op)
    return None if maps is None else [ir.AffineMapAttr(x).value for x in maps]


def generic(
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    maps: Sequence[ir.AffineMap],
    reductions: Sequence[bool],
    body: Body,
) -> ir.Operation:
    """Build a `linalg.generic`. `reductions` has one entry for each of its loops."""
    kinds = ["reduction" if reduces else "parallel" for reduces in reductions]
    attributes = {
        "indexing_maps": ir.ArrayAttr.get([ir.AffineMapAttr.get(map_) for map_ in maps]),
        "iterator_types": ir.ArrayAttr.get(
            [ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in kinds]
        ),
        **build.segment_sizes(len(inputs), len(outputs)),
    }
    operands = [*inputs, *outputs]
    results = [output.type for output in outputs if types.is_tensor(output.type)]
    made = build.op("linalg.generic", operands, results, attributes, regions=1)
    block = build.block(made, [types.element(operand.type) for operand in operands])
    with ir.InsertionPoint(block):
        build.op("linalg.yield", body(list(block.arguments)))
    return made


def map_elements(
    tensors: Sequence[ir.Value], elements: Sequence[ir.Type], body: Body
) -> list[ir.Value]:
    """Apply `body` at each position of tensors of one shape. It returns the types `elements`."""
    extents = build.dims(tensors[0])
    rank, count = len(extents), len(tensors)
    outputs = [build.empty(extents, element) for element in elements]
    maps = [projection(rank, range(rank))] * (count + len(elements))
    return list(generic(tensors, outputs, maps, [False] * rank, lambda x: body(x[:count])).results)


def spread(source: ir.Value, extents: Sequence[build.Extent], axes: Sequence[int]) -> ir.Value:
    """Broadcast a tensor to `extents`. Its dimension `i` becomes dimension `axes[i]`."""
    rank = len(extents)
    maps = [projection(rank, axes), projection(rank, range(rank))]
    output = build.empty(extents, types.element(source.type))
    return generic([source], [output], maps, [False] * rank, lambda x: x[:1]).result
