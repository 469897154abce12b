"""Bounds the chains of arithmetic that LLVM may rearrange.

Its reassociation, and its search for a cheap negation of a fused multiply-add, follow a chain to
its end from every link. On a long unrolled program that is quadratic, and overflows the stack.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.ir import build, walk

_LONG_BLOCK = 1000
_LONGEST_CHAIN = 32
_LINKS = frozenset(
    {"llvm.fadd", "llvm.fdiv", "llvm.fmul", "llvm.fneg", "llvm.fsub", "llvm.intr.fma"}
)


def fence_long_chains(function: ir.Operation) -> None:
    """Cut the chains in the long blocks of an `llvm.func` with fences, which cost nothing."""
    for block in walk.blocks(function):
        if len(block.operations) > _LONG_BLOCK:
            _fence_block(block)


def _fence_block(block: ir.Block) -> None:
    attributes = {
        "intrin": ir.StringAttr.get("llvm.arithmetic.fence"),
        "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
        **build.segment_sizes(1, 0),
    }
    lengths: dict[ir.Value, int] = {}
    for op in walk.ops(block):
        if op.name in _LINKS:
            link = op.result
            lengths[link] = 1 + max(lengths.get(operand, 0) for operand in op.operands)
            if lengths[link] == _LONGEST_CHAIN:
                with build.after(op):
                    fence = build.op("llvm.call_intrinsic", [link], [link.type], attributes)
                link.replace_all_uses_except(fence.result, fence)
