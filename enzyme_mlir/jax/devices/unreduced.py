"""Unreduced arrays, of which each device holds a term. Our passes only ever add two of them.

XLA would reduce the operands of a plain sum, and then count the result once for each device. So JAX
lowers the sum. JAX 0.12 also gives such an array a leading axis, on which it stacks the terms.

%c = stablehlo.add %a, %b : tensor<3xf32>
    ==>     %c = stablehlo.custom_call @enzyme.unreduced_add(%a, %b) : tensor<4x3xf32>
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from mlir import ir

from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.autodiff.prepare.inline import inline_calls
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, hlo, rewrite, walk
from enzyme_mlir.jax.code import Code, code_p, custom_calls, main_of, numbers_of, set_numbers
from enzyme_mlir.jax.jaxprs.tracing import Aval, Traced, traced

TARGET = "enzyme.unreduced_add"


def _avals(code: Code) -> list[Aval]:
    return [*code.inputs, *code.outputs, *(x.aval for y in code.calls for x in y.equation.outvars)]


def shapes(code: Code) -> tuple[tuple[int, tuple[int, ...]], ...]:
    """Number the operands, the results and those of the calls. Give the unreduced ones' shapes."""
    arrays = (x for x in enumerate(_avals(code)) if isinstance(x[1], jax.core.ShapedArray))
    return tuple((i, x.lo_ty()[0].shape) for i, x in arrays if x.sharding.spec.unreduced)


def mark_sums(module: ir.Operation, code: Code) -> None:
    """All of the user's ops on such arrays are opaque. Refuse any of ours but a sum."""
    if not (found := dict(shapes(code))):
        return
    inline_calls(main := main_of(module), Symbols(module).callee, math.inf)
    entry, count = walk.body(main), len(code.inputs)
    starts = [count + len(code.outputs)]
    for call in code.calls:
        starts.append(starts[-1] + len(call.equation.outvars))
    made = (enumerate(op.results, starts[numbers_of(op)[0]]) for op in custom_calls(main))
    pending = [x for group in [enumerate(entry.arguments), *made] for x in group if x[0] in found]
    while pending:
        place, value = pending.pop()
        value.set_type(ir.RankedTensorType.get(found[place], hlo.element_type(value)))
        for user in dict.fromkeys(walk.users(value)):
            uses = (i for i, x in enumerate(user.operands, count) if x == value)
            is_returned = user.name == "func.return" and all(i in found for i in uses)
            if user.name == "stablehlo.add":
                pending.append((place, _marked(user, place)))
            elif user.name != "stablehlo.custom_call" and not is_returned:
                raise error_at(user, "a derivative that is unreduced can only be added")
    rewrite.refresh_signature(main)


def _marked(add: ir.Operation, place: int) -> ir.Value:
    with build.before(add):
        marks = {"call_target_name": ir.StringAttr.get(TARGET)}
        call = build.op("stablehlo.custom_call", list(add.operands), [add.result.type], marks)
    set_numbers(call, place)
    rewrite.replace(add, [call.result])
    return call.result


def addition(code: Code, place: int) -> Traced:
    """Return the function for which a marked sum with this number stands."""
    return traced(lambda a, b: [a + b], [_avals(code)[place]] * 2)


def _has_stacks(*avals: Aval) -> bool:
    return any(x.is_high for x in avals)


def _stacks(avals: Sequence[Aval], values: Sequence[Any]) -> list[Any]:
    return [x.lower_val(y)[0] if x.is_high else y for x, y in zip(avals, values, strict=True)]


def _unreduced(avals: Sequence[Aval], stacks: Sequence[Any]) -> list[Any]:
    return [x.raise_val(y) if x.is_high else y for x, y in zip(avals, stacks, strict=True)]


def on_stacks(function: Traced) -> Traced:
    """Return `function` with stacks of terms for operands and results, where JAX has those."""
    has_stacks = _has_stacks(*function.inputs, *function.outputs)
    return _OnStacks(function.closed) if has_stacks else function


class _OnStacks(Traced):
    @property
    def inputs(self) -> Sequence[Aval]:
        return [x.lo_ty()[0] for x in super().inputs]

    def call(self, *given: Any) -> list[Any]:
        return _stacks(self.outputs, super().call(*_unreduced(super().inputs, given)))


def _call_on_stacks(*operands: Any, code: Code, **params: Any) -> list[Any]:
    stacks = _stacks(list(map(jax.typeof, operands)), operands)
    return _unreduced(code.outputs, stacked_p.bind(*stacks, code=code, **params))


stacked_p = Primitive("enzyme")
"""A call of `Code` that takes and gives stacks."""
stacked_p.multiple_results = True
stacked_p.def_effectful_abstract_eval(
    lambda *_, code, inside: ([x.lo_ty()[0] for x in code.outputs], code.effects)
)
code_p.is_high = lambda *avals, code, inside: _has_stacks(*avals, *code.outputs)
code_p.to_lojax = _call_on_stacks
