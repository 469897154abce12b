"""Bounds the chains of arithmetic that LLVM may rearrange.

Its reassociation, and its search for a cheap negation of a fused multiply-add, follow a chain to
its end from every link. On a long unrolled program that is quadratic, and overflows the stack.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.backends.cpu.llvm.call_graph import defined_functions
from enzyme_mlir.ir import build, walk

_LONG_BLOCK = 1000
_LONGEST_CHAIN = 32
_LINKS = frozenset(
    {"llvm.fadd", "llvm.fdiv", "llvm.fmul", "llvm.fneg", "llvm.fsub", "llvm.intr.fma"}
)


def fence_long_chains(module: ir.Operation) -> None:
    """Cut the chains in long blocks with fences, which cost nothing.

    %32 = llvm.fadd %31, %x        %32 = llvm.fadd %31, %x
    %33 = llvm.fadd %32, %y   =>   %33 = llvm.fadd (llvm.arithmetic.fence %32), %y
    """
    for block in (x for function in defined_functions(module) for x in walk.blocks(function)):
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
