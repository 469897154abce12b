"""What JAX itself would compute in the place of our derivatives and batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import jax
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from enzyme_mlir.jax.code import Code
from enzyme_mlir.jax.equations.closures import allowing_stale
from enzyme_mlir.jax.equations.rules import is_only_transposed, partial_eval, restricted
from enzyme_mlir.jax.jaxprs.primitives import holds
from enzyme_mlir.jax.jaxprs.tracing import Aval, Positions, conjugate, replaced, traced

Function = Callable[..., Sequence[Any]]


def closing(call: Function, captured: Sequence[Any], start: int) -> Function:
    """The tracers that rules have `captured` are stale, so use the operands from `start` on."""

    def renewed(*given: Any) -> list[Any]:
        function = allowing_stale(lambda: traced(call, list(map(jax.typeof, given))))
        operands = dict(zip(map(id, captured), given[start:], strict=False))
        stale = [x for x in function.closed.consts if id(x) not in operands]
        if any(isinstance(x, jax.core.Tracer) for x in stale) or is_only_transposed(function):
            missing()
        constants = [operands.get(id(x), x) for x in function.closed.consts]
        return jax.core.eval_jaxpr(function.closed.jaxpr, constants, *given)

    return renewed


def forward(code: Code, varied: Positions, found: Positions) -> Function:
    def call(*given: Any) -> list[Any]:
        count = len(code.inputs)
        restriction, point = restricted(code.counterpart, given[:count], varied, found)
        tangents = list(given[count : count + len(varied)])
        _, tangents, results = jax.jvp(restriction, point, tangents, has_aux=True)
        return results + tangents

    return call


def reverse(
    code: Code, varied: Positions, seeded: Positions, reached: Positions, residuals: Sequence[Aval]
) -> tuple[Function, Function]:
    """JAX has other residuals than we do, so its second half starts from the operands again."""

    def sweep(given: Sequence[Any]) -> Any:
        restriction, point = restricted(code.counterpart, given[: len(code.inputs)], varied, seeded)
        return jax.vjp(restriction, *point, has_aux=True)

    def first(*given: Any) -> list[Any]:
        try:
            results = sweep(given)[2]
        except ValueError:  # JAX cannot reverse a `while_loop`.
            results = code.counterpart(*given[: len(code.inputs)])
        return [*results, *map(ad.zeros_like_aval, residuals)]

    def second(*given: Any) -> list[Any]:
        gradients = sweep(given)[1](list(map(conjugate, given[len(given) - len(seeded) :])))
        return [conjugate(gradients[varied.index(i)]) for i in reached]

    return first, second


def known_part(
    code: Code, unknown: Positions, found: Positions, residuals: Sequence[Aval]
) -> Function:
    def call(*given: Any) -> list[Any]:
        known, _, left = partial_eval(traced(code.counterpart, code.inputs), unknown, found)
        if left != found:
            missing()
        results = known.call(*given[: len(known.inputs)])[: len(code.outputs) - len(found)]
        return [*results, *map(ad.zeros_like_aval, residuals)]

    return call


def missing(*_: Any) -> NoReturn:
    """Stands for code that takes our residuals and not all the operands that they came from."""
    raise NotImplementedError


def batch(code: Code, axis: Any, mapped: Positions, found: Positions) -> Function:
    inputs = tuple(0 if i in mapped else None for i in range(len(code.inputs)))
    outputs = [0 if i in found else None for i in range(len(code.outputs))]
    options = inputs, outputs, axis.name, axis.size, axis.spmd_name
    wide = jax.vmap(lambda *given: list(code.counterpart(*given)), *options)

    def lane(given: Sequence[Any], index: Any) -> Sequence[Any]:
        return code.counterpart(*replaced(given, mapped, [given[i][index] for i in mapped]))

    def call(*given: Any) -> Sequence[Any]:
        operands = given[: len(inputs)]
        function = traced(lambda: wide(*operands), ())
        if not holds(function.closed.jaxpr, _is_divergent_loop):
            return function.call()
        results = jax.lax.map(partial(lane, operands), jax.lax.iota("int32", axis.size))
        return [x if i in found else x[0] for i, x in enumerate(results)]

    return call


def _is_divergent_loop(equation: JaxprEqn) -> bool:
    """`checkify` refuses such a loop, but takes one for each lane."""
    is_loop = equation.primitive.name == "while"
    return is_loop and equation.params["cond_jaxpr"].out_avals[0].ndim > 0
