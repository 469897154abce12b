"""From what the transforms emit around StableHLO ops to StableHLO alone.

%t = memref.alloc() : memref<8xf32>            %t = stablehlo.constant dense<0.0>
scf.for %i = 0 to 8 {                   ==>    stablehlo.while(%i = 0, %tape = %t)
  enzyme.write %x, %t[%i] }                      stablehlo.dynamic_update_slice %tape, %x, %i
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.autodiff.lower import lower_to_stock
from enzyme_mlir.autodiff.lower.rounding import expand_roundings, needs_expansion
from enzyme_mlir.autodiff.prepare.inline import inline_call
from enzyme_mlir.autodiff.stablehlo import raise_memory, raise_values
from enzyme_mlir.autodiff.stablehlo.folding import fold
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.ir import hlo, types, walk

Closure = Callable[[ir.Operation], Sequence[ir.Operation]]
"""Returns a function, after those of its callees that may be changed with it."""

_KNOWN = frozenset(
    {
        *raise_values.RAISED,
        *raise_memory.NAMES,
        *joins.STRUCTURED,
        *("scf.yield", "scf.condition", "func.call", "func.return", "linalg.yield"),
        *("enzyme.binomial_progress", "enzyme.ignore_derivatives"),
    }
)


def _is_on_tensors(function: ir.Operation) -> bool:
    type_ = walk.function_type(function)
    kinds = [*type_.inputs, *type_.results]
    return all(raise_values.raised_type(x) == x and not types.is_handle(x) for x in kinds)


def _obstacle(symbols: Symbols, functions: Sequence[ir.Operation]) -> Error | None:
    """Return why these functions cannot become StableHLO, if they cannot."""
    for op in (op for function in functions for op in walk.nested(function)[1:]):
        if op.name == "func.call":
            callee = symbols[walk.text(op, "callee")]
            if callee not in functions and not _is_on_tensors(callee):
                return error_at(op, "StableHLO can only call a function on tensors")
        elif hlo.is_hlo(op) or op.name.startswith("check.") or op.name == "func.return":
            continue
        elif op.name not in _KNOWN:
            return error_at(op, f"'{op.name}' has no equivalent in StableHLO")
        elif not hlo.is_static(op):
            return error_at(op, f"'{op.name}' needs static shapes to become StableHLO")
    return None


def _needs_its_caller(function: ir.Operation) -> bool:
    """Whether it shares memory with its caller, or the caller decides how much it needs."""
    return any(map(types.is_handle, walk.function_type(function).inputs)) or any(
        types.is_stack(op.result.type) or types.is_dynamic(op.result.type)
        for op in walk.named(function, *behaviour.ALLOCATIONS)
    )


def raise_functions(symbols: Symbols, root: ir.Operation, closure: Closure) -> None:
    """Leave only StableHLO ops, calls and `ignore_derivatives` in `root` and what it calls."""
    functions = closure(root)
    if obstacle := _obstacle(symbols, functions):
        raise obstacle
    inlined: dict[ir.Operation, bool] = {}
    for function in functions:
        for call in walk.named(function, "func.call"):
            if (callee := symbols[walk.text(call, "callee")]) in functions:
                if callee not in inlined:
                    raise error_at(call, "XLA cannot run a recursive call")
                if inlined[callee]:
                    inline_call(call, callee)
        inlined[function] = _needs_its_caller(function)
    for function in closure(root):
        expand_roundings(function)
        raise_memory.to_values(function)
        lower_to_stock(function, ["enzyme.binomial_progress"])
        raise_values.raise_function(function)
        fold(function)


def raise_if_stablehlo(symbols: Symbols, root: ir.Operation, closure: Closure) -> None:
    """Raise a function on tensors that holds StableHLO, unless it also holds what XLA lacks.

    The function may be differentiated again, so one whose roundings would become bits stays too.
    """
    if _is_on_tensors(root) and any(map(hlo.holds_hlo, functions := closure(root))):
        truncations = (op for x in functions for op in walk.named(x, "arith.truncf"))
        if _obstacle(symbols, functions) is None and not any(map(needs_expansion, truncations)):
            raise_functions(symbols, root, closure)


def raise_module(module: ir.Operation) -> None:
    """In a module that holds StableHLO, raise each function on tensors that has an equivalent."""
    if not hlo.holds_hlo(module):
        return
    symbols = Symbols(module)
    for function in walk.ops(walk.body(module)):
        fits = function.name == "func.func" and walk.has_body(function) and _is_on_tensors(function)
        if fits and _obstacle(symbols, [function]) is None:
            raise_functions(symbols, function, lambda root: [root])
