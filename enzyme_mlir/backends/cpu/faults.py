"""Making hosted code return a status where it would end the process, or be interrupted."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.backends.cpu.entry import ENTRY, ENTRY_TYPE, entries_of
from enzyme_mlir.backends.cpu.library import Library, lower_assertions
from enzyme_mlir.backends.cpu.llvm import words
from enzyme_mlir.backends.cpu.llvm.call_graph import CALLS, function_of
from enzyme_mlir.backends.cpu.llvm.recursion import check_recursion
from enzyme_mlir.backends.cpu.llvm.words import binary, constant, icmp, refuse, select, word
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, llvm, offsets, rewrite, types, walk
from enzyme_mlir.runtime.native import ENTER, FUNCTIONS, SHIELD, UNSHIELD

_SIGNED, _UNSIGNED = ("llvm.sdiv", "llvm.srem"), ("llvm.udiv", "llvm.urem")
_BYTE_FUNCTIONS = ("memcmp", "memcpy", "memmove", "memset")


def catch_faults(module: ir.Operation) -> None:
    """This waits for the LLVM dialect, where the divisions of all others have become four ops.

    llvm.func @e(%frame) {enzyme.entry}      llvm.func internal @e(%frame)
      llvm.udiv %a, %b                  =>     if (%b == 0) llvm.call @_mlir_enzyme_fail(1)
                                               llvm.udiv %a, %b
                                             llvm.func @_mlir_enzyme_entry.0(%frame) -> i32
                                               llvm.return llvm.call @_mlir_enzyme_enter(@e, %frame)
    """
    library = Library(module)
    for op in walk.named(module, *_SIGNED, *_UNSIGNED):
        is_safe = (offsets.constant_of(op.operands[1]) or 0) > 0
        if not is_safe and function_of(op).name == "llvm.func":
            with build.before(op):
                _check_division(op)
    check_recursion(module)
    _shield_foreign_calls(module, library)
    lower_assertions(module)
    for number, body in enumerate(entries_of(module).values()):
        _enclose(body, f"_mlir_enzyme_entry.{number}", library)


def _check_division(op: ir.Operation) -> None:
    dividend, divisor = op.operands
    refuse(_any(_equals(divisor, 0)), "integer division by zero")
    if op.name in _SIGNED:
        least = -(1 << ir.IntegerType(types.element_or_self(divisor.type)).width - 1)
        overflows = binary("and", _equals(dividend, least), _equals(divisor, -1))
        refuse(_any(overflows), f"integer division of {least} by -1 overflows")


def _equals(value: ir.Value, number: int) -> ir.Value:
    return icmp("eq", value, constant(number, value.type))


def _any(mask: ir.Value) -> ir.Value:
    if not isinstance(mask.type, ir.VectorType):
        return mask
    return build.value("llvm.intr.vector.reduce.or", [mask], types.integer(1))


def _shield_foreign_calls(module: ir.Operation, library: Library) -> None:
    """Postpone interrupts during a call of foreign code, whose locks they would leave held."""
    top = walk.ops(walk.body(module))
    functions = {walk.symbol_name(x): x for x in top if x.name == "llvm.func"}
    foreign = {name for name, function in functions.items() if _may_lock(name, function)}
    ops = walk.named(module, *CALLS, "llvm.mlir.addressof")
    addressed = {walk.text(x, "global_name") for x in ops if x.name not in CALLS}
    own = sorted(name for name in addressed & functions.keys() if walk.has_body(functions[name]))
    for call in (op for op in ops if op.name in CALLS):
        is_direct = "callee" in call.attributes
        is_tail = "musttail" in str(call.attributes.get("TailCallKind"))
        if is_tail or (is_direct and walk.text(call, "callee") not in foreign):
            continue
        with build.before(call):
            count = word(1)
            for name in () if is_direct else own:
                count = select(icmp("eq", call.operands[0], llvm.address_of(name)), word(0), count)
            library.call(SHIELD, [count])
        # After an `invoke`, which ends its block, the shield stays up.
        if call.name == "llvm.call":
            with build.after(call):
                library.call(UNSHIELD, [count])


def _may_lock(name: str, function: ir.Operation) -> bool:
    """The functions of the runtime shield themselves."""
    is_pure = "readwrite" not in str(function.attributes.get("memory_effects", "readwrite"))
    if walk.has_body(function) or is_pure or name in FUNCTIONS or name.startswith("llvm."):
        return False
    from enzyme_mlir.autodiff.expansions import libm  # Slow to import, and seldom needed.

    return {name, name.removesuffix("f")}.isdisjoint(
        [*libm.FUNCTIONS, *libm.COMPOSITES, *_BYTE_FUNCTIONS]
    )


def _enclose(body: ir.Operation, name: str, library: Library) -> None:
    """Run an entry in a call of the runtime, which gives it memory and catches its failure."""
    if body.attributes["function_type"] != ir.Attribute.parse("!llvm.func<void (ptr)>"):
        raise error_at(body, "an entry to enclose must be an llvm.func of type void (ptr)")
    with build.after(body):
        entry = words.function(name, [llvm.pointer()], "i32")
    with build.at_start(walk.body(entry)):
        operands = [llvm.address_of(walk.symbol_name(body)), walk.body(entry).arguments[0]]
        build.op("llvm.return", [library.call(ENTER, operands, [types.integer(32)]).result])
    for mark in filter(body.attributes.__contains__, (ENTRY, ENTRY_TYPE)):
        entry.attributes[mark] = body.attributes[mark]
    rewrite.discard(body, ENTRY, ENTRY_TYPE)
    words.make_internal(body)
