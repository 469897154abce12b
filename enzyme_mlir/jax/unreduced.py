"""Keeps a sum of unreduced arrays unreduced, where our passes have added two derivatives.

XLA knows that each device holds only a term of an array from the mark on the op that makes it. It
would reduce the operands of an op with no mark, and then count the result once for each device.

%c = stablehlo.add %a, %b     ==>     %c = stablehlo.custom_call @enzyme.unreduced_add(%a, %b)
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
from jax.interpreters import mlir
from mlir import ir

from enzyme_mlir.dialect.jaxlib import JaxlibObject
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, rewrite, walk
from enzyme_mlir.jax.code import Code, custom_calls, main_of, numbers_of, set_numbers
from enzyme_mlir.jax.tracing import Aval, Positions

TARGET = "enzyme.unreduced_add"
_PASSING = ("func.call", "func.return", "sdy.sharding_constraint", "stablehlo.custom_call")


def _avals(code: Code) -> list[Aval]:
    return [*code.inputs, *code.outputs, *(x.aval for y in code.calls for x in y.equation.outvars)]


def places(code: Code) -> Positions:
    """Return which are unreduced of the operands, the results, and the results of the calls."""
    shardings = (getattr(x, "sharding", None) for x in _avals(code))
    return tuple(i for i, x in enumerate(shardings) if x is not None and x.spec.unreduced)


def mark_sums(module: ir.Operation, code: Code) -> None:
    """All of the user's ops on such arrays are opaque. Refuse any of ours but a sum."""
    if not (found := places(code)):
        return
    entry, count = walk.body(main_of(module)), len(code.inputs)
    starts = [count + len(code.outputs)]
    for call in code.calls:
        starts.append(starts[-1] + len(call.equation.outvars))
    made = (enumerate(op.results, starts[numbers_of(op)[0]]) for op in custom_calls(module))
    pending = [x for group in [enumerate(entry.arguments), *made] for x in group if x[0] in found]
    while pending:
        place, value = pending.pop()
        for user in dict.fromkeys(walk.users(value)):
            if user.name == "stablehlo.add":
                pending.append((place, _marked(user, place)))
            elif user.name not in _PASSING or (
                user == walk.terminator(entry)
                and any(x == value and i not in found for i, x in enumerate(user.operands, count))
            ):
                raise error_at(user, "a derivative that is unreduced can only be added")


def _marked(add: ir.Operation, place: int) -> ir.Value:
    with build.before(add):
        marks = {"call_target_name": ir.StringAttr.get(TARGET)}
        call = build.op("stablehlo.custom_call", list(add.operands), [add.result.type], marks)
    set_numbers(call, place)
    rewrite.replace(add, [call.result])
    return call.result


def lower_sum(ctx: JaxlibObject, code: Code, op: JaxlibObject) -> Sequence[JaxlibObject]:
    aval = _avals(code)[int(op.attributes["backend_config"].value)]
    ctx = ctx.replace(avals_in=[aval] * 2, avals_out=[aval], tokens_out=None)
    return mlir.lower_fun(jax.lax.add, multiple_results=False)(ctx, *op.operands)
