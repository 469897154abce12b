"""From kernels to a `gpu.module` in the LLVM and NVVM dialects, and from that to PTX."""

from __future__ import annotations

from importlib import metadata

from mlir import ir

from enzyme_mlir.backends.cpu import passes
from enzyme_mlir.backends.cpu.emit import run_tool
from enzyme_mlir.backends.cpu.llvm import accesses
from enzyme_mlir.backends.cpu.maths.lower import mend_math
from enzyme_mlir.backends.cpu.symbols import copy_of
from enzyme_mlir.backends.cuda.host import cell_bytes
from enzyme_mlir.backends.cuda.kernels import STOP
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.ir import build, rewrite, types, walk

CHIP = "sm_80"
"""The oldest GPU that can run the PTX. The driver compiles it for the one that it has."""
_PTX_VERSION = "+ptx78"
_MONOTONIC = 2
_FLAGS = ("-O3", "-mtriple=nvptx64-nvidia-cuda", f"-mcpu={CHIP}", f"-mattr={_PTX_VERSION}")


def convert_to_nvvm(device: ir.Operation) -> ir.Operation:
    """Lower the kernels and globals in `device`, into a `gpu.module` there that is returned."""
    with build.at_start(walk.body(device)):
        build.op("func.func", attributes=_declaration(STOP), regions=1)
    passes.run(device, "convert-complex-to-standard")
    mend_math(device)
    accesses.mend_accesses(device)
    passes.run(device, *passes.TO_BRANCHES)
    ops = walk.ops(walk.body(device))
    with ir.InsertionPoint(walk.body(device)):
        name = {"sym_name": ir.StringAttr.get("kernels")}
        module = build.op("gpu.module", attributes=name, regions=1)
    inside = build.block(module)
    for op in ops:
        inside.append(op)
    passes.run(
        device,
        f"nvvm-attach-target{{chip={CHIP} features={_PTX_VERSION} O=3}}",
        "gpu.module(convert-gpu-to-nvvm,convert-math-to-llvm,convert-to-llvm,reconcile-unrealized-casts)",
    )
    _mend(module)
    left = [x for x in walk.nested(module)[1:] if not x.name.startswith(("llvm.", "nvvm."))]
    # A cast is only the trace of an op that stayed behind.
    for op in sorted(left, key=lambda op: op.name.startswith("builtin.")):
        raise error_at(op, f"'{op.name}' cannot run on a GPU with these types")
    return module


def _declaration(name: str) -> dict[str, ir.Attribute]:
    return {
        "sym_name": ir.StringAttr.get(name),
        "sym_visibility": ir.StringAttr.get("private"),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get([], [])),
    }


def _mend(module: ir.Operation) -> None:
    for op in walk.named(module, "llvm.call"):
        if "callee" in op.attributes and walk.text(op, "callee") == STOP:
            end = walk.terminator(op.block)
            with build.before(end):
                build.op("llvm.return")
            end.erase()
            op.erase()
    for op in walk.named(module, "llvm.atomicrmw", "llvm.cmpxchg"):
        # A launch orders nothing but whole kernels, and MLIR would ask for fences.
        op.attributes["syncscope"] = ir.StringAttr.get("device")
        for name in {"ordering", "success_ordering"}.intersection(op.attributes.keys()):
            op.attributes[name] = build.i64(_MONOTONIC)
    for op in walk.named(module, "llvm.load", "llvm.store"):
        type_ = (op.result if op.name == "llvm.load" else op.operands[0]).type
        if isinstance(type_, ir.VectorType) or str(type_).startswith("!llvm.array"):
            # A buffer of vectors in scratch is aligned to 16 bytes, and a GPU traps on any doubt.
            given = op.attributes.get("alignment")
            most = 16 if given is None else min(ir.IntegerAttr(given).value, 16)
            size = cell_bytes(type_ if given is not None else types.element(type_))
            op.attributes["alignment"] = build.i64(
                min(most, size) if types.element(type_) != type_ else 1
            )
    for op in walk.ops(walk.body(module)):
        if walk.symbol_name(op) == STOP or walk.symbol_name(op).startswith("_mlir_ciface_"):
            op.erase()
        elif op.name == "llvm.func" and walk.has_body(op) and "sym_visibility" not in op.attributes:
            op.attributes["nvvm.kernel"] = ir.UnitAttr.get()
            rewrite.discard(op, "llvm.emit_c_interface")


def _libdevice() -> str:
    try:
        files = metadata.files("nvidia-nvvm") or ()
        return next(str(x.locate()) for x in files if x.name == "libdevice.10.bc")
    except (metadata.PackageNotFoundError, StopIteration):
        raise Error("the target 'cuda' needs libdevice: install enzyme-mlir[cuda]") from None


def to_ptx(module: ir.Operation) -> str:
    """Return the PTX of a lowered `gpu.module`. LLVM runs apart, so that it cannot abort us."""
    from mlir.dialects.llvm import translate_module_to_llvmir  # type: ignore[attr-defined]

    copy = copy_of(walk.ops(walk.body(module)), module.location)
    code = translate_module_to_llvmir(copy.operation).encode()
    linked = run_tool("llvm-link", "-", _libdevice(), "--only-needed", "--internalize", source=code)
    return run_tool("llc", *_FLAGS, source=run_tool("opt", *_FLAGS, source=linked)).decode()
