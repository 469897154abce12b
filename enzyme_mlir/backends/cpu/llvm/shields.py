"""Shielding calls of foreign code from an interrupt, which would leave its locks held."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.expansions import libm
from enzyme_mlir.backends.cpu.library import Library
from enzyme_mlir.backends.cpu.llvm.words import icmp, select, word
from enzyme_mlir.ir import build, llvm, walk
from enzyme_mlir.runtime.library import FUNCTIONS, SHIELD, UNSHIELD

_STATELESS = frozenset(
    [name + suffix for name in [*libm.FUNCTIONS, *libm.COMPOSITES] for suffix in ("", "f")]
    + "memcmp memcpy memmove memset".split()
)


def shield_foreign_calls(module: ir.Operation) -> None:
    """The functions of the runtime shield themselves.

    llvm.call @puts(%s)   =>   llvm.call @shield(1); llvm.call @puts(%s); llvm.call @unshield(1)
    """
    functions = {
        walk.symbol_name(x): x for x in walk.ops(walk.body(module)) if x.name == "llvm.func"
    }
    own = {name for name, function in functions.items() if walk.has_body(function)}
    safe = {*own, *FUNCTIONS, *(name for name, x in functions.items() if _is_stateless(name, x))}
    ops = walk.named(module, "llvm.call", "llvm.invoke", "llvm.mlir.addressof")
    addressed = {walk.text(x, "global_name") for x in ops if x.name == "llvm.mlir.addressof"}
    calls = [
        op
        for op in ops
        if op.name != "llvm.mlir.addressof"
        and ("callee" not in op.attributes or walk.text(op, "callee") not in safe)
        and "musttail" not in str(op.attributes.get("TailCallKind"))
    ]
    library = Library(module)
    for call in calls:
        with build.before(call):
            count = _count(call, sorted(own & addressed))
            library.call(SHIELD, [count])
        # After an `invoke`, which ends its block, the shield stays up.
        if call.name == "llvm.call":
            with build.after(call):
                library.call(UNSHIELD, [count])


def _is_stateless(name: str, function: ir.Operation) -> bool:
    is_pure = "readwrite" not in str(function.attributes.get("memory_effects", "readwrite"))
    return is_pure or name in _STATELESS or name.startswith("llvm.")


def _count(call: ir.Operation, addressed: list[str]) -> ir.Value:
    """Return 1, or 0 if the call goes through a pointer to one of the module's own functions."""
    count = word(1)
    for name in () if "callee" in call.attributes else addressed:
        count = select(icmp("eq", call.operands[0], llvm.address_of(name)), word(0), count)
    return count
