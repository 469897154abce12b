"""Helping LLVM with vectors that are wider than a register."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import walk

_MAX_UNROLLED_OPS = 1024


def unroll_wide_loops(module: ir.Operation, target: Target) -> None:
    """Unroll the short loops that store several wide vectors in an iteration, as adjoints do.

    LLVM finds them too large. With constant indices, it can drop most of those stores.
    """
    for loop in walk.named(module, "scf.for"):
        trip_count, inside = Range.of(loop).static_count(), walk.nested(loop)[1:]
        if trip_count is None or trip_count * len(inside) > _MAX_UNROLLED_OPS:
            continue
        stored = (op.operands[0] for op in inside if op.name == "vector.store")
        wide = sum(simd.length_of(x) * simd.width(x.type) > target.vector_bits for x in stored)
        is_innermost = all(op.name not in ("scf.for", "scf.while") for op in inside)
        if wide > 1 and is_innermost and "loop_annotation" not in loop.attributes:
            loop.attributes["loop_annotation"] = ir.Attribute.parse(
                "#llvm.loop_annotation<unroll = <full = true>>"
            )
