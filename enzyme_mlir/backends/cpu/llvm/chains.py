"""Keeping LLVM's work in proportion to the program, by cutting long chains.

Its reassociation, and its search for a cheap negation of a fused multiply-add, follow a chain of
arithmetic to its end from every link. On a long unrolled program that is quadratic, and overflows
the stack. Along a chain of calls, it optimises the growing body again at every link.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.backends.cpu.llvm.call_graph import CallGraph, defined_functions
from enzyme_mlir.ir import build, walk

_MAX_INLINED_DEPTH = 16
_LONG_BLOCK = 1000
_LONGEST_CHAIN = 32
_LINKS = frozenset(
    {"llvm.fadd", "llvm.fdiv", "llvm.fmul", "llvm.fneg", "llvm.fsub", "llvm.intr.fma"}
)


def cut_long_chains(module: ir.Operation) -> None:
    """Put fences, which cost nothing, in long blocks, and stop inlining in deep calls.

    %33 = llvm.fadd %32, %y               =>   %33 = llvm.fadd (llvm.arithmetic.fence %32), %y
    llvm.func @f16() { llvm.call @f15() }      llvm.func @f16() attributes {no_inline} {…}
    """
    functions = defined_functions(module)
    for block in (x for function in functions for x in walk.blocks(function)):
        if len(block.operations) > _LONG_BLOCK:
            _fence_block(block)
    if len(functions) > _MAX_INLINED_DEPTH:
        _limit_inlining(CallGraph(module).callees)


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


def _limit_inlining(callees: dict[ir.Operation, list[ir.Operation]]) -> None:
    depths: dict[ir.Operation, int] = {}
    for function in post_order(callees, callees.__getitem__):
        depths[function] = 1 + max((depths.get(x, 0) for x in callees[function]), default=0)
        if depths[function] >= _MAX_INLINED_DEPTH and "always_inline" not in function.attributes:
            function.attributes["no_inline"], depths[function] = ir.UnitAttr.get(), 0
