"""A number that is not negative, or under a batch the greatest that any lane has.

    %m = custom_call @enzyme.lane_max(%n)   ==>   %m = custom_call @enzyme.lane_max(reduce max %n)

It has no lanes, so a loop that it bounds does not diverge, under however many batches.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.ir import build, hlo, rewrite, types

TARGET = "enzyme.lane_max"


def lane_max(number: ir.Value) -> ir.Value:
    """Build it of an `i1` or an `index`."""
    integer = build.cast_integer(number, types.integer(64)) if _is_index(number) else number
    tensor = build.value("tensor.from_elements", [integer], types.tensor([], integer.type))
    greatest = hlo.make("custom_call", [tensor], call_target_name=ir.StringAttr.get(TARGET))
    return build.cast_integer(build.value("tensor.extract", [greatest], integer.type), number.type)


def _is_index(number: ir.Value) -> bool:
    return number.type == types.index()


def lane_maxima(root: ir.Operation) -> list[ir.Operation]:
    return hlo.custom_calls(root, TARGET)


def drop_lane_maxima(root: ir.Operation) -> None:
    """For code that no batch will reach any more."""
    for op in lane_maxima(root):
        rewrite.replace(op, list(op.operands))
