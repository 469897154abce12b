"""The float ops whose usual lowering for a GPU is not IEEE 754's."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.files import packaged
from enzyme_mlir.ir import build, llvm, rewrite, symbols, walk

_FADD = 11


def expand_rsqrt(module: ir.Operation) -> None:
    """Divide by the root, as the CPU does. The GPU's own instruction is an approximation.

    math.rsqrt %x     ==>     arith.divf 1.0, (math.sqrt %x)
    """
    rewrite.apply(module, {"math.rsqrt": _reciprocal_root})


def _reciprocal_root(op: ir.Operation) -> list[ir.Value] | None:
    if walk.has_fastmath(op, "afn"):
        return None
    flags = walk.attributes(op)
    root = build.value("math.sqrt", [op.operands[0]], None, flags)
    return [build.value("arith.divf", [build.constant(1, root.type), root], None, flags)]


def keep_subnormal_sums(module: ir.Operation) -> None:
    """Use `atom.add.f32`, which flushes subnormals in global memory, only where that is exact."""
    sums = [
        op
        for op in walk.named(module, "llvm.atomicrmw")
        if ir.IntegerAttr(op.attributes["bin_op"]).value == _FADD
        and isinstance(op.result.type, ir.F32Type)
    ]
    if not sums:
        return
    library = ir.Module.parse(packaged("backends/cuda/atomic_add.mlir"))
    with build.at_start(walk.body(module)):
        add = walk.ops(library.body)[0].clone().operation
    for op in sums:
        (address, term), generic = op.operands, llvm.pointer()
        with build.before(op):
            if address.type != generic:
                address = build.value("llvm.addrspacecast", [address], generic)
            rewrite.replace(op, [symbols.call(add, [address, term], [term.type]).result])
