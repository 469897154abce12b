"""The derivative of one function, as a function with a name of the user's choice."""

from __future__ import annotations

from functools import partial

from mlir import ir

from enzyme_mlir.autodiff.references import referenced_names, rename, unused_name
from enzyme_mlir.autodiff.stablehlo import shardings
from enzyme_mlir.dialect import requests
from enzyme_mlir.dialect.callees import FUNCTIONS, callee_type, symbols_of
from enzyme_mlir.dialect.request_verifier import check_activities
from enzyme_mlir.dialect.requests import Activity, Derivative, Mode, signature
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.ir import build, rewrite, walk
from enzyme_mlir.passes.differentiate import add_halves, expand

_HALVES = {"ReverseModePrimal": "primal", "ReverseModeGradient": "gradient"}
_MODES = {"ForwardMode": Mode.FORWARD} | dict.fromkeys(
    ["ReverseModeCombined", *_HALVES], Mode.REVERSE
)
_WRAPPED_RESULTS = {Activity.CONST: Activity.CONSTNONEED, Activity.ACTIVE: Activity.ACTIVENONEED}


def _activities(option: str, names: tuple[str, ...]) -> tuple[Activity, ...]:
    known = [activity.value for activity in Activity]
    for name in names:
        if name not in known:
            raise Error(f"enzyme-wrap: '{option}' holds '{name}'; use {', '.join(known)}")
    return tuple(map(Activity, names))


def wrap(
    module: ir.Operation,
    infn: str,
    outfn: str,
    mode: str,
    argument_activities: tuple[str, ...],
    result_activities: tuple[str, ...],
    width: int,
    strong_zero: bool,
    atomic_add: bool,
) -> None:
    if not infn:
        raise Error("enzyme-wrap: name the function to differentiate with 'infn'")
    if mode not in _MODES:
        raise Error(f"enzyme-wrap: the mode '{mode}' is unknown; use {', '.join(_MODES)}")
    half = _HALVES.get(mode, "")
    results = _activities("retTys", result_activities)
    derivative = Derivative(
        _MODES[mode],
        infn,
        _activities("argTys", argument_activities),
        results
        if half
        else tuple(_WRAPPED_RESULTS.get(activity, activity) for activity in results),
        width,
        strong_zero,
        atomic_add,
    )
    add_derivative(module, derivative, outfn, half)


def _request(module: ir.Operation, primal: ir.Operation, derivative: Derivative) -> ir.Operation:
    """Build a function that does nothing but ask for `derivative`."""
    slots = signature(derivative, callee_type(primal))
    ask = partial(requests.build_request, derivative, [slot.type for slot in slots.results])
    with build.after(primal):
        name = unused_name(module, f"{derivative.callee}_wrapper")
        return requests.build_wrapper(name, [slot.type for slot in slots.operands], ask)


def _unwrapped(module: ir.Operation, wrapper: ir.Operation) -> ir.Operation:
    """If `wrapper` only passes a call through, replace it by its callee."""
    entry = walk.body(wrapper)
    call, *rest = walk.ops(entry)
    if call.name != "func.call" or list(call.operands) != list(entry.arguments):
        return wrapper
    if len(rest) != 1 or list(rest[0].operands) != list(call.results):
        return wrapper
    callee = symbols_of(module)[walk.text(call, "callee")]
    wrapper.erase()
    return callee


def add_derivative(
    module: ir.Operation, derivative: Derivative, name: str = "", half: str = ""
) -> None:
    """Add `derivative` as the private function `name`, or without one, replace its primal.

    A replaced primal that is still called stays, as the private `<name>_primal`. With `half`,
    which is "primal" or "gradient", the function is that half of split reverse mode. If `name` is
    declared without a body, the function takes the place of that declaration.
    """
    symbols = symbols_of(module)
    primal = symbols.get(derivative.callee)
    if primal is None or primal.name not in FUNCTIONS:
        raise error_at(module, f"enzyme-wrap: there is no function '{derivative.callee}'")
    declared = symbols.get(name)
    if declared is not None and (declared.name != "func.func" or walk.has_body(declared)):
        raise error_at(symbols[name], f"enzyme-wrap: the name '{name}' is taken")
    if reason := check_activities(derivative, callee_type(primal), ("argTys", "retTys")):
        raise error_at(primal, f"enzyme-wrap {reason}")
    if half:
        (function,) = add_halves(module, derivative, {half: f"{derivative.callee}_{half}"})
    else:
        wrapper = _request(module, primal, derivative)
        expand(module, [derivative.mode.value])
        function = _unwrapped(module, wrapper)
        shardings.annotate(function, symbols_of(module)[derivative.callee], derivative)
    if declared is not None:
        if (type_ := walk.function_type(function)) != walk.function_type(declared):
            problem = f"@{name} is declared with another type; expected the signature {type_}"
            raise error_at(declared, f"enzyme-wrap: {problem}")
        declared.erase()
    if name:
        function.attributes["sym_visibility"] = ir.StringAttr.get("private")
        rename(function, name)
        return
    primal = symbols_of(module)[derivative.callee]
    function.move_before(primal)
    others = (op for op in walk.ops(walk.body(module)) if op != primal)
    if any(derivative.callee in referenced_names(op) for op in others):
        primal.attributes["sym_visibility"] = ir.StringAttr.get("private")
        rename(primal, unused_name(module, f"{derivative.callee}_primal"))
    else:
        primal.erase()
    rewrite.discard(function, "sym_visibility")
    rename(function, derivative.callee)
