"""The float ops whose usual lowering for a GPU is not IEEE 754's."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.ir import build, rewrite, walk

LEAST_HARDWARE_TERM = 2.0**-101
"""A subnormal is under half the spacing of the `f32`s around a term this large, and a sum with it
is zero or normal. So flushing changes nothing."""

_FADD = 11
_ADD_F32 = "enzyme_atomic_add_f32"
_SOURCE = f"""
llvm.func internal @{_ADD_F32}(%address: !llvm.ptr, %term: f32) -> f32
    attributes {{always_inline, sym_visibility = "private"}} {{
  %least = llvm.mlir.constant({LEAST_HARDWARE_TERM:.17e} : f32) : f32
  %size = llvm.intr.fabs(%term) : (f32) -> f32
  %is_large = llvm.fcmp "uge" %size, %least : f32
  llvm.cond_br %is_large, ^hardware, ^software
^hardware:
  %found = llvm.atomicrmw fadd %address, %term monotonic : !llvm.ptr, f32
  llvm.return %found : f32
^software:
  %guess = llvm.load %address : !llvm.ptr -> i32
  llvm.br ^add(%guess : i32)
^add(%old_bits: i32):
  %old = llvm.bitcast %old_bits : i32 to f32
  %new = llvm.fadd %old, %term : f32
  %new_bits = llvm.bitcast %new : f32 to i32
  %is_unchanged = llvm.icmp "eq" %new_bits, %old_bits : i32
  llvm.cond_br %is_unchanged, ^done, ^swap
^swap:
  %outcome = llvm.cmpxchg %address, %old_bits, %new_bits monotonic monotonic : !llvm.ptr, i32
  %current = llvm.extractvalue %outcome[0] : !llvm.struct<(i32, i1)>
  %is_swapped = llvm.extractvalue %outcome[1] : !llvm.struct<(i32, i1)>
  llvm.cond_br %is_swapped, ^done, ^add(%current : i32)
^done:
  llvm.return %old : f32
}}"""
"""A term that leaves the element as it is, as zero does, contends with no other thread."""


def mend_arithmetic(module: ir.Operation) -> None:
    rewrite.apply(module, {"math.rsqrt": _reciprocal_root})


def _reciprocal_root(op: ir.Operation) -> list[ir.Value] | None:
    """Divide by the root, as the CPU does. The GPU's own instruction is an approximation."""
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
    library = ir.Module.parse(_SOURCE)
    with build.at_start(walk.body(module)):
        walk.ops(library.body)[0].clone()
    attributes = {
        "callee": ir.FlatSymbolRefAttr.get(_ADD_F32),
        "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
        **build.segment_sizes(2, 0),
    }
    for op in sums:
        (element, term), generic = op.operands, ir.Type.parse("!llvm.ptr")
        with build.before(op):
            if element.type != generic:
                element = build.value("llvm.addrspacecast", [element], generic)
            rewrite.replace(op, [build.value("llvm.call", [element, term], term.type, attributes)])
