"""Checks each request against the signature of what it differentiates or batches."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.dialect import requests
from enzyme_mlir.dialect.constraints import can_carry_lanes
from enzyme_mlir.dialect.generated_ops import BatchOp
from enzyme_mlir.dialect.requests import ACTIVE, DUPLICATED, Activity, Derivative, Mode, Role, Slot
from enzyme_mlir.dialect.view import invalid
from enzyme_mlir.errors import counted
from enzyme_mlir.ir import types

MAX_WIDTH = 65_536


def _fits(actual: ir.Type, expected: ir.Type) -> bool:
    """Whether `actual` can hold the lanes that `expected` does: a memref's strides are free."""
    if not (isinstance(actual, ir.MemRefType) and isinstance(expected, ir.MemRefType)):
        return actual == expected
    strided = isinstance(actual.layout, ir.StridedLayoutAttr) or types.has_identity_layout(actual)
    return strided and types.any_layout(actual) == types.any_layout(expected)


def _spelt(inputs: Sequence[ir.Type], results: Sequence[ir.Type]) -> str:
    return str(ir.FunctionType.get(list(inputs), list(results)))


def _objection(
    derivative: Derivative, activity: Activity, type_: ir.Type, is_argument: bool
) -> str | None:
    """Return why a value of this type cannot have this activity."""
    forward = derivative.mode is Mode.FORWARD
    if activity in ACTIVE and forward:
        return "forward mode has no active values; use enzyme_dup"
    if activity in ACTIVE and types.is_handle(type_):
        return "memory cannot be active; use enzyme_dup"
    by_value = types.is_differentiable(type_) and not types.is_handle(type_)
    if activity in DUPLICATED and not forward and is_argument and by_value:
        return "its gradient would be lost, since it is not memory; use enzyme_active"
    has_shadow = activity in ACTIVE or (activity in DUPLICATED and (forward or is_argument))
    if has_shadow and derivative.width > 1 and not can_carry_lanes(type_):
        return f"that type has a shadow only at width 1, not {derivative.width}"
    return None


def check_activities(
    derivative: Derivative,
    callee_type: ir.FunctionType,
    names: tuple[str, str] = ("activity", "ret_activity"),
) -> str | None:
    """Return why a function of this type has no such derivative, or None if it has.

    `names` are what the user calls the activities of the arguments and of the results.
    """
    if not 1 <= derivative.width <= MAX_WIDTH:
        return f"has width {derivative.width}; it must be from 1 to {MAX_WIDTH}"
    for name, noun, activities, found in (
        (names[0], "argument", derivative.activity, list(callee_type.inputs)),
        (names[1], "result", derivative.ret_activity, list(callee_type.results)),
    ):
        if len(activities) != len(found):
            return (
                f"needs one entry in '{name}' for each {noun} of {callee_type}: "
                f"expected {len(found)}, found {len(activities)}"
            )
        for position, (activity, type_) in enumerate(zip(activities, found, strict=True)):
            if reason := _objection(derivative, activity, type_, noun == "argument"):
                return f"marks {noun} {position} ({type_}) as {activity.value}, but {reason}"
    return None


def _mismatch(noun: str, actual: list[ir.Type], slots: list[Slot], wide: bool) -> str | None:
    if len(actual) != len(slots):
        return f"has {counted(len(actual), noun)} instead of {len(slots)}"
    for position, (type_, slot) in enumerate(zip(actual, slots, strict=True)):
        has_lanes = wide and slot.role is not Role.PRIMAL
        if not (_fits(type_, slot.type) if has_lanes else type_ == slot.type):
            return f"{noun} {position}, a {slot.role.value}, is {type_} instead of {slot.type}"
    return None


def verify_derivative(op: ir.Operation, callee_type: ir.FunctionType) -> None:
    derivative = requests.derivative_of(op)
    if reason := check_activities(derivative, callee_type):
        raise invalid(op, reason)
    expected, wide = requests.signature(derivative, callee_type), derivative.width > 1
    reason = _mismatch("operand", [x.type for x in op.operands], expected.operands, wide)
    reason = reason or _mismatch("result", list(op.results.types), expected.results, wide)
    if reason:
        spelt = _spelt([s.type for s in expected.operands], [s.type for s in expected.results])
        raise invalid(op, f"{reason}; expected the signature {spelt}")


def verify_batch(op: ir.Operation, callee_type: ir.FunctionType) -> None:
    view = BatchOp(op)
    shape = view.batch_shape

    def batched(singles: Sequence[ir.Type]) -> list[ir.Type]:
        return [types.with_lanes(t, shape) if can_carry_lanes(t) else t for t in singles]

    inputs, results = list(callee_type.inputs), list(callee_type.results)
    hint = f"expected the signature {_spelt(batched(inputs), batched(results))}"
    for noun, values, singles in (
        ("operand", view.inputs, inputs),
        ("result", view.outputs, results),
    ):
        if len(values) != len(singles):
            found = counted(len(values), noun)
            raise invalid(op, f"has {found} instead of {len(singles)}; {hint}")
        for position, wide in enumerate(batched(singles)):
            type_, single = values[position].type, singles[position]
            if type_ != single and not _fits(type_, wide):
                wrong = f"{noun} {position} is {type_}, neither batched nor the shared {single}"
                raise invalid(op, f"{wrong}; {hint}")
    if types.DYNAMIC in shape and [value.type for value in view.inputs] == inputs:
        raise invalid(op, "has a dynamic batch extent, and no batched operand to take it from")
