"""From kernels to a `gpu.module` in the LLVM and NVVM dialects, and from that to PTX."""

from __future__ import annotations

from importlib import metadata

from mlir import ir

from enzyme_mlir.backends.cuda import status
from enzyme_mlir.backends.cuda.chip import ALIGNMENT, CHIP, PTX_VERSION
from enzyme_mlir.backends.cuda.kernels import BLOCK_SIZE, DRY_RUN
from enzyme_mlir.backends.cuda.threads import MONOTONIC
from enzyme_mlir.codegen.llvm_tools import run_tool
from enzyme_mlir.codegen.maths.math_ops import HALVES
from enzyme_mlir.codegen.target import TARGET
from enzyme_mlir.codegen.to_branches import refuse_leftovers, to_branches
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.errors import Error
from enzyme_mlir.files import packaged
from enzyme_mlir.ir import build, llvm, rewrite, symbols, walk
from enzyme_mlir.ir.addresses import element_bytes

_FLAGS = ("-O3", "-mtriple=nvptx64-nvidia-cuda", f"-mcpu={CHIP}", f"-mattr={PTX_VERSION}")
_LIBDEVICE_FLAGS = ("-nvvm-reflect-add=__CUDA_PREC_SQRT=1", "-nvvm-reflect-add=__CUDA_FTZ=0")
"""All that libdevice asks, but for `__CUDA_ARCH`, which LLVM answers from the chip."""
_FADD = 11
"""The `bin_op` of an atomic float sum."""


def convert_to_nvvm(device: ir.Operation) -> None:
    """Lower the kernels and globals in `device`, into one `gpu.module` there."""
    rewrite.discard(device, TARGET, HALVES)
    rewrite.apply(device, {"math.rsqrt": _reciprocal_root})
    to_branches(device)
    ops = walk.ops(walk.body(device))
    with ir.InsertionPoint(walk.body(device)):
        name = {"sym_name": ir.StringAttr.get("kernels")}
        module = build.op("gpu.module", attributes=name, regions=1)
    inside = build.block(module)
    for op in ops:
        inside.append(op)
    run_passes(
        device,
        f"nvvm-attach-target{{chip={CHIP} features={PTX_VERSION} O=3}}",
        "gpu.module(convert-gpu-to-nvvm,convert-math-to-llvm,convert-to-llvm,reconcile-unrealized-casts)",
    )
    _keep_subnormal_sums(module)
    _mend_atomics(module)
    _mend_alignments(module)
    _mark_kernels(module)
    refuse_leftovers(module, ("llvm.", "nvvm."), "'{}' cannot run on a GPU with these types")


def _reciprocal_root(op: ir.Operation) -> list[ir.Value] | None:
    """Divide by the root, as the CPU does. The GPU's own instruction is an approximation."""
    if walk.has_fastmath(op, "afn"):
        return None
    flags = walk.attributes(op)
    root = build.value("math.sqrt", [op.operands[0]], None, flags)
    return [build.value("arith.divf", [build.constant(1, root.type), root], None, flags)]


def _keep_subnormal_sums(module: ir.Operation) -> None:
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


def _mend_atomics(module: ir.Operation) -> None:
    """A launch orders nothing but whole kernels, and MLIR would ask for fences."""
    swaps = walk.named(module, "llvm.cmpxchg")
    guesses = [x for op in swaps for x in walk.users(op.operands[0]) if x.name == "llvm.load"]
    for op in (*walk.named(module, "llvm.atomicrmw"), *swaps, *guesses):
        op.attributes["syncscope"] = ir.StringAttr.get("device")
        op.attributes["success_ordering" if op in swaps else "ordering"] = build.i64(MONOTONIC)
    for op in guesses:
        op.attributes["alignment"] = build.i64(element_bytes(op.result.type))


def _mend_alignments(module: ir.Operation) -> None:
    """A GPU traps on a misaligned access, and a buffer of vectors is aligned only to 16 bytes."""
    for op in walk.named(module, "llvm.load", "llvm.store"):
        type_ = (op.result if op.name == "llvm.load" else op.operands[0]).type
        given = op.attributes.get("alignment")
        if isinstance(type_, ir.VectorType):
            size = (
                element_bytes(type_.element_type) if given is None else ir.IntegerAttr(given).value
            )
            op.attributes["alignment"] = build.i64(min(size, element_bytes(type_), ALIGNMENT))
        elif str(type_).startswith("!llvm.array"):
            op.attributes["alignment"] = build.i64(1)


def _mark_kernels(module: ir.Operation) -> None:
    for op in walk.named(module, "llvm.func"):
        name = walk.symbol_name(op)
        if name in status.JUMPS or name.startswith("_mlir_ciface_"):
            op.erase()
        elif BLOCK_SIZE in op.attributes:
            status.lower_jumps(op)
            op.attributes["nvvm.kernel"] = ir.UnitAttr.get()
            rewrite.discard(op, "llvm.emit_c_interface", BLOCK_SIZE, DRY_RUN)


def _libdevice() -> str:
    try:
        files = metadata.files("nvidia-nvvm") or ()
        return next(str(x.locate()) for x in files if x.name == "libdevice.10.bc")
    except (metadata.PackageNotFoundError, StopIteration):
        raise Error("the target 'cuda' needs libdevice: install enzyme-mlir[cuda]") from None


def to_ptx(module: ir.Operation) -> str:
    """Return the PTX of a lowered `gpu.module`. LLVM runs apart, so that it cannot abort us."""
    from mlir.dialects.llvm import translate_module_to_llvmir  # type: ignore[attr-defined]

    copy = symbols.copy_of(walk.ops(walk.body(module)), module.location)
    code = translate_module_to_llvmir(copy.operation).encode()
    linked = run_tool("llvm-link", "-", _libdevice(), "--only-needed", "--internalize", source=code)
    optimized = run_tool("opt", *_FLAGS, *_LIBDEVICE_FLAGS, source=linked)
    return run_tool("llc", *_FLAGS, source=optimized).decode()
