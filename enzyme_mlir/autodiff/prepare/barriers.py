"""Reduces every way of stopping derivatives to `enzyme.ignore_derivatives` on plain values."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, rewrite, types, walk

_BARRIER = "enzyme.ignore_derivatives"


def _ignore(value: ir.Value) -> None:
    if types.is_differentiable(value.type) and not types.is_handle(value.type):
        with build.after_definition(value):
            barrier = build.op(_BARRIER, [value], [value.type])
        value.replace_all_uses_except(barrier.result, barrier)


def ignore_all_inputs(function: ir.Operation) -> None:
    """Make a function inactive. What it stores still clears the shadow that it overwrites."""
    for argument in walk.body(function).arguments:
        _ignore(argument)
    for op in walk.nested(function)[1:]:
        if behaviour.access(op).reads:
            for result in op.results:
                _ignore(result)


def move_to_loads(function: ir.Operation) -> None:
    """Replace each barrier on a buffer by barriers on what is read through it."""
    for barrier in walk.named(function, _BARRIER):
        if not types.is_handle(barrier.result.type):
            continue
        views: list[ir.Value] = [barrier.result]
        while views:
            for user in walk.users(views.pop()):
                if user.name in behaviour.LOADS and not types.is_handle(user.result.type):
                    _ignore(user.result)
                elif user.name in behaviour.VIEWS and len(behaviour.handles(user.operands)) == 1:
                    views.append(user.result)
                elif user.name not in behaviour.SHAPE_QUERIES:
                    message = (
                        f"a buffer from {_BARRIER} may only be read, not used by '{user.name}'"
                    )
                    raise error_at(user, message)
        rewrite.replace(barrier, [barrier.operands[0]])
