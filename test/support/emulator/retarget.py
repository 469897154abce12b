"""Rewriting the code that PTX is made from, so that the CPU can run one thread of it.

Only the registers that hold ids, barriers, shared memory and libdevice are replaced.
"""

from __future__ import annotations

import itertools

from mlir import ir

from enzyme_mlir.backends.cuda.chip import SHARED_BYTES
from enzyme_mlir.backends.cuda.threads import SHARED_SPACE
from enzyme_mlir.ir import build, llvm, rewrite, types, walk

BARRIER = "emulated_barrier"
"""What the code calls to wait: with 0 for its warp, or a number of a barrier for its block."""
VOTE = "emulated_vote"
"""What it calls to wait for its warp, and learn whether all its threads gave a 1."""

_IDS = tuple(f"nvvm.read.ptx.sreg.{name}.x" for name in ("tid", "ctaid", "ntid", "nctaid"))
_WARP_BARRIER = "nvvm.bar.warp.sync"
_RSQRT = """
llvm.func @{name}(%x: {type}) -> {type} {{
  %one = llvm.mlir.constant(1.0 : {type}) : {type}
  %root = llvm.intr.sqrt(%x) : ({type}) -> {type}
  %y = llvm.fdiv %one, %root : {type}
  llvm.return %y : {type}
}}"""
_LACKING = {"__nv_rsqrt": "f64", "__nv_rsqrtf": "f32"}
"""What the C library does not have under the name that libdevice gives it."""
_LOCATOR = """
llvm.mlir.global @{name}() : i8
llvm.func @locate_{name}() -> !llvm.ptr {{
  %p = llvm.mlir.addressof @{name} : !llvm.ptr
  llvm.return %p : !llvm.ptr
}}"""


def kernels(module: ir.Operation) -> list[ir.Operation]:
    return [op for op in walk.ops(walk.body(module)) if "nvvm.kernel" in op.attributes]


def shared_names(kernel: ir.Operation) -> list[str]:
    uses = walk.named(kernel, "llvm.mlir.addressof")
    return sorted({walk.text(op, "global_name") for op in uses if _is_shared(op)})


def _is_shared(address: ir.Operation) -> bool:
    return str(address.result.type) == f"!llvm.ptr<{SHARED_SPACE}>"


def retarget(module: ir.Operation, shared: int) -> set[str]:
    """Return the kernels that have barriers. Each shared buffer gets a slot, from `shared` on."""
    append(module, f"llvm.func @{BARRIER}(i64)")
    append(module, f"llvm.func @{VOTE}(i64) -> i64")
    with_barriers = set()
    for kernel in kernels(module):
        slots = dict(zip(shared_names(kernel), itertools.count(shared, SHARED_BYTES)))
        for op in filter(_is_shared, walk.named(kernel, "llvm.mlir.addressof")):
            with build.before(op):
                address = word(slots[walk.text(op, "global_name")])
                rewrite.replace(op, [build.value("llvm.inttoptr", [address], op.result.type)])
        _take_ids(kernel)
        barriers = walk.named(kernel, "nvvm.barrier0", "nvvm.barrier", _WARP_BARRIER)
        for number, op in enumerate(barriers, 1):
            with_barriers.add(walk.symbol_name(kernel))
            with build.before(op):
                llvm.call(BARRIER, [word(0 if op.name == _WARP_BARRIER else number)], [])
            op.erase()
        for op in walk.named(kernel, "nvvm.vote.sync"):
            with build.before(op):
                given = build.value("llvm.zext", [op.operands[1]], types.integer(64))
                outcome = llvm.call(VOTE, [given], [given.type]).result
                rewrite.replace(op, [build.value("llvm.trunc", [outcome], op.result.type)])
    for op in walk.ops(walk.body(module)):
        _retarget_symbol(module, op)
    return with_barriers


def word(number: int) -> ir.Value:
    return build.value("llvm.mlir.constant", [], types.integer(64), {"value": build.i64(number)})


def append(module: ir.Operation, text: str) -> None:
    """Add the functions in `text` to `module`."""
    parsed = ir.Module.parse(text)
    with ir.InsertionPoint(walk.body(module)):
        for op in walk.named(parsed.operation, "llvm.func"):
            op.clone()


def _retarget_symbol(module: ir.Operation, op: ir.Operation) -> None:
    name = walk.symbol_name(op)
    if name in _LACKING:
        op.erase()
        append(module, _RSQRT.format(name=name, type=_LACKING[name]))
    elif name.startswith("__nv_"):
        plain = name.removeprefix("__nv_").removeprefix("fast_")
        ir.SymbolTable.replace_all_symbol_uses(name, plain, module)
        if plain in ir.SymbolTable(module):
            op.erase()
        else:
            ir.SymbolTable.set_symbol_name(op, plain)
    elif op.name == "llvm.mlir.global" and name.startswith("global"):
        append(module, _LOCATOR.format(name=name))


def _take_ids(kernel: ir.Operation) -> None:
    """Give a kernel its ids as further parameters."""
    entry = walk.body(kernel)
    ids = {name: entry.add_argument(types.integer(32), kernel.location) for name in _IDS}
    for op in walk.named(kernel, *_IDS):
        rewrite.replace(op, [ids[op.name]])
    parameters = ", ".join(map(str, entry.arguments.types))
    type_ = ir.Type.parse(f"!llvm.func<void ({parameters})>")
    kernel.attributes["function_type"] = ir.TypeAttr.get(type_)
    rewrite.discard(kernel, "nvvm.kernel", "arg_attrs")
