"""Lowering transfers and strided copies, above all those that MLIR lowers badly or not at all.

    memref.copy %strided, %m             generic ins(%strided) outs(%m) { x }
    vector.transfer_read %m[%i]    =>    vector.load, or what else the strides of %m allow

For a strided copy MLIR would call a library that is not shipped.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.simd import Elements
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import linalg, rewrite, types, vectors, walk


def lower_transfers(module: ir.Operation) -> None:
    """MLIR cuts the transfers that are large, masked or out of bounds into rows."""
    run_passes(module, "canonicalize")
    rewrite.apply(module, TRANSFERS)
    run_passes(module, "convert-vector-to-scf{full-unroll}")
    rewrite.apply(module, {"memref.copy": _copy, **TRANSFERS})


def _copy(op: ir.Operation) -> list[ir.Value] | None:
    source, target = op.operands
    if not types.is_memref(source.type) or not types.is_memref(target.type):
        return None
    if types.has_identity_layout(source.type) and types.has_identity_layout(target.type):
        return None
    linalg.elementwise([source], target, lambda elements: elements[0])
    return []


def _transferred(
    op: ir.Operation, vector: ir.Type, operands: Sequence[ir.Value]
) -> Elements | None:
    """Return the elements that a transfer moves, if it is unmasked, in bounds and small."""
    buffer, *indices = operands
    extents = ir.VectorType(vector).shape[::-1]
    map_ = ir.AffineMapAttr(op.attributes["permutation_map"]).value
    axes = [axis for x in map_.results if (axis := linalg.loop_of(x)) is not None][::-1]
    if (
        walk.segments(op)[-1]
        or not types.is_strided(buffer.type)
        or len(axes) != len(extents)
        or not extents
        or not all(ir.BoolAttr(x).value for x in ir.ArrayAttr(op.attributes["in_bounds"]))
        or simd.register_type(extents, types.element(buffer.type)) is None
    ):
        return None
    corner = Elements.of(buffer).part(indices, ())
    return Elements(corner.memory, corner.offset, extents, [corner.strides[axis] for axis in axes])


def _transfer_read(op: ir.Operation) -> list[ir.Value] | None:
    (buffer,), indices, *_ = walk.segments(op)
    block = _transferred(op, op.result.type, [buffer, *indices])
    return None if block is None else [vectors.reshape(block.load(), op.result.type)]


def _transfer_write(op: ir.Operation) -> list[ir.Value] | None:
    (vector,), (buffer,), indices, _ = walk.segments(op)
    block = _transferred(op, vector.type, [buffer, *indices])
    if block is None:
        return None
    block.store(vectors.flatten(vector))
    return []


TRANSFERS: dict[str, rewrite.Rewrite] = {
    "vector.transfer_read": _transfer_read,
    "vector.transfer_write": _transfer_write,
}
