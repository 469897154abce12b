"""A JAX function at a point, and the requests for its derivatives there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import jax

from enzyme_mlir.dialect.requests import Activity, Mode
from enzyme_mlir.jax import rules, tracing
from enzyme_mlir.jax.lowering import Counterpart, Request, reaches, request_p
from enzyme_mlir.jax.tracing import Aval, Traced, conjugate, inexact_positions, is_inexact


class Problem:
    """A function at a point, flattened. Lists of derivatives have one for each leaf."""

    def __init__(self, fun: Callable[..., Any], primals: Any, has_aux: bool) -> None:
        leaves, self.in_tree = jax.tree.flatten(primals)

        def call(*given: Any) -> tuple[Any, Any]:
            result = fun(self.in_tree.unflatten(given))
            if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
                raise TypeError(
                    f"with has_aux, the function must return a pair, not {type(result)}"
                )
            return tuple(result) if has_aux else (result, None)

        self.function, captured, tree = tracing.trace(call, leaves)
        self.out_tree, self.aux_tree = tree.children()
        self.operands, self.first = [*captured, *leaves], len(captured)
        self.inputs = self.function.inputs[self.first :]
        self.outputs = self.function.outputs[: self.out_tree.num_leaves]

    def unflatten(self, results: Sequence[Any]) -> tuple[Any, Any]:
        count = len(self.outputs)
        return self.out_tree.unflatten(results[:count]), self.aux_tree.unflatten(results[count:])

    def results(self) -> list[Any]:
        """Return all the results as a derivative has them, without taking one."""
        if not reaches(self.function, rules.has_own_primal):
            return self.function.call(*self.operands)
        unseeded = copy(self)
        unseeded.outputs = []
        return unseeded.reverse([])[0]

    def forward(self, tangents: Sequence[Any], width: int = 1) -> tuple[list[Any], list[Any]]:
        """Return all the results, and the tangents of those that are not auxiliary."""
        given = {self.first + i: tangents[i] for i in inexact_positions(self.inputs)}
        operands = [
            x for i, y in enumerate(self.operands) for x in ([y, given[i]] if i in given else [y])
        ]
        varied, outputs = inexact_positions(self.outputs), []
        for position, aval in enumerate(self.function.outputs):
            outputs += [aval, _widened(aval, width)] if position in varied else [aval]
        values = iter(self._request(Mode.FORWARD, operands, outputs, width))
        results, shadows = [], _no_tangents(self.outputs, width)
        for position in range(len(self.function.outputs)):
            results.append(next(values))
            if position in varied:
                shadows[position] = next(values)
        return results, shadows

    def reverse(self, cotangents: Sequence[Any], width: int = 1) -> tuple[list[Any], list[Any]]:
        """Return all the results, and the cotangents of the inputs."""
        seeds = [conjugate(cotangents[position]) for position in inexact_positions(self.outputs)]
        active, count = inexact_positions(self.inputs), len(self.function.outputs)
        outputs = [*self.function.outputs, *(_widened(self.inputs[i], width) for i in active)]
        values = self._request(Mode.REVERSE, self.operands + seeds, outputs, width)
        gradients = list(map(conjugate, values[count:]))
        return values[:count], tracing.replaced(_no_tangents(self.inputs, width), active, gradients)

    def _request(
        self, mode: Mode, operands: list[Any], outputs: list[Aval], width: int
    ) -> list[Any]:
        varied = Activity.DUP if mode is Mode.FORWARD else Activity.ACTIVE

        def activities(avals: Sequence[Aval], positions: range) -> str:
            found = (
                varied if i in positions and is_inexact(x) else Activity.CONST
                for i, x in enumerate(avals)
            )
            return f"[{', '.join(f'#enzyme<activity {x.value}>' for x in found)}]"

        attributes = {
            "activity": activities(self.function.inputs, range(self.first, len(self.operands))),
            "ret_activity": activities(self.function.outputs, range(len(self.outputs))),
            "width": str(width),
        }
        inputs = [self.first + i for i in inexact_positions(self.inputs)]
        in_jax = _counterpart(self.function, mode, inputs, inexact_positions(self.outputs), width)
        request = Request(self.function, outputs, in_jax, mode.value, attributes)
        return request_p.bind(*operands, request=request)


def _counterpart(
    function: Traced, mode: Mode, varied: Sequence[int], seeded: Sequence[int], width: int
) -> Counterpart:
    def split(operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        values, primals, seeds = iter(operands), [], []
        for position in range(len(function.inputs)):
            primals.append(next(values))
            seeds += [next(values)] if mode is Mode.FORWARD and position in varied else []
        return primals, [*seeds, *map(conjugate, values)]

    def whole(*operands: Any) -> Any:
        primals, seeds = split(operands)
        call, point = rules.restricted(function, primals, varied, seeded)

        def derivative(given: list[Any]) -> Any:
            if mode is Mode.FORWARD:
                return jax.jvp(call, point, given, has_aux=True)
            _, pullback, results = jax.vjp(call, *point, has_aux=True)
            return results, pullback(given)

        return (derivative if width == 1 else jax.vmap(derivative, axis_size=width))(seeds)

    return Counterpart(whole, lambda *operands: function.call(*split(operands)[0]))


def _widened(aval: Aval, width: int) -> Aval:
    return aval if width == 1 else tracing.with_lanes(aval, width)


def _no_tangents(avals: Sequence[Aval], width: int) -> list[Any]:
    return [tracing.no_tangent((width,) * (width > 1) + aval.shape) for aval in avals]
