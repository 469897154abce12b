"""Shells of the passes that expand requests."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.requests.expander import expand_requests
from enzyme_mlir.autodiff.requests.wrap import wrap as wrap_function
from enzyme_mlir.dialect.requests import Activity, Derivative, Mode
from enzyme_mlir.errors import Error
from enzyme_mlir.passes.manager import prepare, run_steps
from enzyme_mlir.passes.syntax import parse_pipeline

_HALVES = {"ReverseModePrimal": "primal", "ReverseModeGradient": "gradient"}
_MODES = {"ForwardMode": Mode.FORWARD} | dict.fromkeys(
    ["ReverseModeCombined", *_HALVES], Mode.REVERSE
)
_WRAPPED_RESULTS = {Activity.CONST: Activity.CONSTNONEED, Activity.ACTIVE: Activity.ACTIVENONEED}


def differentiate(module: ir.Operation, postpasses: str, verify_postpasses: bool) -> None:
    steps = prepare(parse_pipeline(postpasses), module.context, "func.func")

    def postprocess(function: ir.Operation) -> None:
        run_steps(steps, function, verify_postpasses)

    expand_requests(module, [mode.value for mode in Mode], postprocess if steps else None)


def batch(module: ir.Operation) -> None:
    expand_requests(module, ["enzyme.batch"])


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
    wrap_function(module, derivative, outfn, half)
