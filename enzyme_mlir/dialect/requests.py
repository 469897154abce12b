"""What a request for a derivative asks for, and the signature that follows from it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.dialect.attributes import activity_array
from enzyme_mlir.dialect.generated_ops import Activity as Activity
from enzyme_mlir.dialect.generated_ops import (
    AutodiffOp,
    AutodiffRegionOp,
    BatchOp,
    FwddiffOp,
    FwddiffRegionOp,
)
from enzyme_mlir.ir import build, rewrite, walk
from enzyme_mlir.ir.types import with_lanes

REQUESTS = (FwddiffOp.NAME, AutodiffOp.NAME, BatchOp.NAME)
"""The ops that become calls of new functions."""

DUPLICATED = frozenset({Activity.DUP, Activity.DUPNONEED})
"""The activities of values that come with a shadow."""
ACTIVE = frozenset({Activity.ACTIVE, Activity.ACTIVENONEED})
"""The activities of arguments that get a gradient, and of results that take a seed."""
NEEDED = frozenset({Activity.CONST, Activity.DUP, Activity.ACTIVE})
"""The activities of results whose primal is returned."""


class Mode(enum.Enum):
    """The direction of a derivative. The value is the name of the op that asks for it."""

    FORWARD = FwddiffOp.NAME
    REVERSE = AutodiffOp.NAME


@dataclass(frozen=True)
class Derivative:
    """Everything that determines a derivative function."""

    mode: Mode
    callee: str
    activity: tuple[Activity, ...]
    ret_activity: tuple[Activity, ...]
    width: int = 1
    strong_zero: bool = False
    atomic_add: bool = False


class Role(enum.Enum):
    PRIMAL = "primal"
    SHADOW = "shadow"
    SEED = "seed"
    GRADIENT = "gradient"


class Slot(NamedTuple):
    """An operand or result of a derivative.

    `position` counts the callee's arguments for a gradient and for a primal or shadow operand,
    and its results for a seed and for a primal or shadow result.
    """

    role: Role
    position: int
    type: ir.Type


@dataclass(frozen=True)
class Signature:
    operands: list[Slot]
    results: list[Slot]


_VIEWS: dict[str, type[FwddiffOp | AutodiffOp | FwddiffRegionOp | AutodiffRegionOp]] = {
    view.NAME: view for view in (FwddiffOp, AutodiffOp, FwddiffRegionOp, AutodiffRegionOp)
}


def derivative_of(op: ir.Operation) -> Derivative:
    """Return what a `fwddiff` or `autodiff` op, or the region form of one, asks for."""
    view = _VIEWS[op.name](op)
    atomic_add = isinstance(view, (AutodiffOp, AutodiffRegionOp)) and view.atomic_add
    mode, activities = Mode(op.name.removesuffix("_region")), (view.activity, view.ret_activity)
    return Derivative(mode, view.fn or "", *activities, view.width, view.strong_zero, atomic_add)


def attributes_of(derivative: Derivative, context: ir.Context) -> dict[str, ir.Attribute]:
    """Return the attributes of the op `derivative.mode.value` that asks for `derivative`."""
    attributes = {
        "fn": ir.FlatSymbolRefAttr.get(derivative.callee, context),
        "activity": activity_array(derivative.activity, context),
        "ret_activity": activity_array(derivative.ret_activity, context),
    }
    if derivative.width != 1:
        i64 = ir.IntegerType.get_signless(64, context)
        attributes["width"] = ir.IntegerAttr.get(i64, derivative.width)
    for flag in ("strong_zero", "atomic_add"):
        if getattr(derivative, flag):
            attributes[flag] = ir.BoolAttr.get(True, context)
    return attributes


def build_request(
    derivative: Derivative, results: Sequence[ir.Type], operands: Sequence[ir.Value]
) -> ir.Operation:
    attributes = attributes_of(derivative, ir.InsertionPoint.current.block.owner.context)
    return build.op(derivative.mode.value, operands, results, attributes)


def build_wrapper(
    name: str, inputs: Sequence[ir.Type], ask: Callable[[list[ir.Value]], ir.Operation]
) -> ir.Operation:
    """Build a public function that only holds the request which `ask` makes of its arguments."""
    function = build.function(name, inputs, [])
    with ir.InsertionPoint(entry := walk.body(function)):
        build.op("func.return", list(ask(list(entry.arguments)).results))
    rewrite.discard(function, "sym_visibility")
    rewrite.refresh_signature(function)
    return function


def signature(derivative: Derivative, callee_type: ir.FunctionType) -> Signature:
    """Return the operands and results of a derivative, in order."""

    def slot(role: Role, position: int, type_: ir.Type) -> Slot:
        if role is Role.PRIMAL or derivative.width == 1:
            return Slot(role, position, type_)
        with ir.Location.unknown(callee_type.context), callee_type.context:
            return Slot(role, position, with_lanes(type_, [derivative.width]))

    operands, results, gradients = [], [], []
    for position, type_ in enumerate(callee_type.inputs):
        activity = derivative.activity[position]
        operands.append(slot(Role.PRIMAL, position, type_))
        if activity in DUPLICATED:
            operands.append(slot(Role.SHADOW, position, type_))
        elif activity in ACTIVE:
            gradients.append(slot(Role.GRADIENT, position, type_))
    for position, type_ in enumerate(callee_type.results):
        activity = derivative.ret_activity[position]
        if activity in NEEDED:
            results.append(slot(Role.PRIMAL, position, type_))
        if activity in DUPLICATED and derivative.mode is Mode.FORWARD:
            results.append(slot(Role.SHADOW, position, type_))
        elif activity in ACTIVE:
            operands.append(slot(Role.SEED, position, type_))
    return Signature(operands, results + gradients)
