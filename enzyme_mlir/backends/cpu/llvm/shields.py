"""Shielding calls of foreign code from an interrupt, which would leave its locks held."""

from __future__ import annotations

from collections.abc import Collection

from mlir import ir

from enzyme_mlir.autodiff.rules import libm
from enzyme_mlir.backends.cpu.failures import icmp
from enzyme_mlir.codegen import symbols
from enzyme_mlir.ir import build, llvm, types, walk
from enzyme_mlir.runtime.interrupts import SHIELD, UNSHIELD

_DECLARATIONS = "\n".join(
    f"""llvm.func @{name}(i64) attributes {{no_unwind, memory_effects = #llvm.memory_effects<
        other = none, argMem = none, inaccessibleMem = readwrite, errnoMem = none,
        targetMem0 = none, targetMem1 = none>}}"""
    for name in (SHIELD, UNSHIELD)
)
_STATELESS = frozenset(
    [name + suffix for name in [*libm.FUNCTIONS, *libm.COMPOSITES] for suffix in ("", "f")]
    + "memcmp memcpy memmove memset".split()
)


def shield_foreign_calls(module: ir.Operation, runtime: Collection[str]) -> None:
    """The functions of the `runtime` shield themselves."""
    functions = {
        walk.symbol_name(x): x for x in walk.ops(walk.body(module)) if x.name == "llvm.func"
    }
    own = {name for name, function in functions.items() if walk.has_body(function)}
    safe = {*own, *runtime, *(name for name, x in functions.items() if _is_stateless(name, x))}
    ops = walk.named(module, "llvm.call", "llvm.invoke", "llvm.mlir.addressof")
    addressed = {walk.text(x, "global_name") for x in ops if x.name == "llvm.mlir.addressof"}
    calls = [
        op
        for op in ops
        if op.name != "llvm.mlir.addressof"
        and ("callee" not in op.attributes or walk.text(op, "callee") not in safe)
        and "musttail" not in str(op.attributes.get("TailCallKind"))
    ]
    if not calls:
        return
    declared = symbols.add_missing(module, _DECLARATIONS)
    for call in calls:
        with build.before(call):
            count = _count(call, sorted(own & addressed))
            symbols.call(declared[SHIELD], [count], [])
        # After an `invoke`, which ends its block, the shield stays up.
        if call.name == "llvm.call":
            with build.after(call):
                symbols.call(declared[UNSHIELD], [count], [])


def _is_stateless(name: str, function: ir.Operation) -> bool:
    is_pure = "readwrite" not in str(function.attributes.get("memory_effects", "readwrite"))
    return is_pure or name in _STATELESS or name.startswith("llvm.")


def _count(call: ir.Operation, addressed: list[str]) -> ir.Value:
    """Return 1, or 0 if the call goes through a pointer to one of the module's own functions."""
    zero, count = (
        build.value("llvm.mlir.constant", [], types.integer(64), {"value": build.i64(n)})
        for n in (0, 1)
    )
    for name in () if "callee" in call.attributes else addressed:
        symbol = {"global_name": ir.FlatSymbolRefAttr.get(name)}
        address = build.value("llvm.mlir.addressof", [], llvm.pointer(), symbol)
        is_own = icmp("eq", call.operands[0], address)
        count = build.value("llvm.select", [is_own, zero, count], count.type)
    return count
