"""Opaque equations, which cross our passes as custom calls and are lowered by JAX afterwards.

%y = stablehlo.custom_call @enzyme.jax(%x) {backend_config = "0"}
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Set
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
from jax.dtypes import extended, issubdtype, prng_key
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from enzyme_mlir.caching import cached_property
from enzyme_mlir.errors import Error
from enzyme_mlir.jax.devices import placing
from enzyme_mlir.jax.effects.silencing import Choice, nothing, silenced
from enzyme_mlir.jax.equations.closures import allowing_stale
from enzyme_mlir.jax.equations.thunks import bind_fenced
from enzyme_mlir.jax.internals import (
    REF_EFFECTS,
    IOEffect,
    OrderedIOEffect,
    extend_axis_env_nd,
    get_axis_env,
)
from enzyme_mlir.jax.jaxprs import keys, tracing
from enzyme_mlir.jax.jaxprs.primitives import name_in_jax, nested
from enzyme_mlir.jax.jaxprs.tracing import Traced

TARGET = "enzyme.jax"
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "call_hi_primitive")


class Opaque:
    """One equation, and what its rules have said so far."""

    def __init__(self, equation: JaxprEqn) -> None:
        self.equation = equation
        self._axes = get_axis_env().axis_sizes
        self._answers: dict[Hashable, Any] = {}
        if obstacle := _obstacle(equation):
            raise self.refusal("transform", obstacle)

    @cached_property
    def function(self) -> Traced:
        """What its custom call does. That takes the contents of Refs, and gives them last."""
        return tracing.by_value(self.stateful, tracing.ref_positions(self.stateful.inputs))

    @cached_property
    def stateful(self) -> Traced:
        equation = placing.without_sources(self.equation)

        def call(*operands: Any) -> list[Any]:
            with source_info_util.user_context(equation.source_info.traceback):
                return bind_fenced(equation, operands)

        with equation.ctx.manager:
            return tracing.traced(call, [x.aval for x in equation.invars])

    @cached_property
    def behaviour(self) -> Hashable:
        """A key of what it does when it runs."""
        return keys.of_operation(self.equation, keys.of_behaviour)

    @cached_property
    def has_own_primal(self) -> bool:
        """Whether it has a derivative rule that is not JAX's, and so may give other results."""
        inside = [self.equation, *nested(self.equation)]
        return any(name_in_jax(x.primitive) in (None, *_WITH_RULES) for x in inside)

    @cached_property
    def places_data(self) -> bool:
        """Whether it may say which devices the program around it runs on."""
        return any(map(placing.places, [self.equation, *nested(self.equation)]))

    @property
    def effects(self) -> Set[Any]:
        return {x for x in self.equation.effects if not isinstance(x, REF_EFFECTS)}

    @property
    def acts(self) -> bool:
        """Whether its custom call has a side effect."""
        return bool(tracing.side_effects(self.equation.effects))

    @property
    def does_io(self) -> bool:
        """JAX's `vmap` refuses to do that in the lanes of a branch that is not taken."""
        return any(isinstance(x, (IOEffect, OrderedIOEffect)) for x in self.effects)

    def with_axes(self) -> AbstractContextManager[None]:
        """Bind the axes that had names around the equation. Its rules may be traced long after."""
        return extend_axis_env_nd(self._axes.items())

    def silenced(self, kept: Choice = nothing) -> Opaque:
        """Return it without its prints and checks, for when it runs a second time."""
        return _Silenced(self, kept) if self.acts or self.has_own_primal else self

    def descendant(self, call: Opaque) -> Opaque:
        """Return a call in any function of a rule of this one, as it must be there."""
        return call

    def heir(self, call: Opaque) -> Opaque:
        """Return a call in a rule that computes the results of this one, as it must be there."""
        return call

    def ask(self, what: str, rule: Callable[..., Any], *arguments: Hashable) -> Any:
        """Return `rule(function, *arguments)`. That is anyone's code, and may raise anything."""
        if (question := (rule, *arguments)) not in self._answers:
            try:
                with self.equation.ctx.manager, tracing.residuals_for(self.equation):
                    self._answers[question] = allowing_stale(
                        partial(rule, self.function, *arguments)
                    )
            except Error:
                raise
            except Exception as error:
                reason = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
                raise self.refusal(what, reason) from error
        return self._answers[question]

    def refusal(self, what: str, reason: str) -> Error:
        message = f"cannot {what} '{tracing.title(self.equation)}': {reason}"
        return Error(message, tracing.users_position(self.equation))


class Variant(Opaque):
    """An equation for which another function stands."""

    def __init__(self, origin: Opaque, function: Traced) -> None:
        super().__init__(origin.equation)
        self.function, self._axes = function, origin._axes

    @cached_property
    def behaviour(self) -> Hashable:
        return keys.of_value(self.function.closed, keys.of_behaviour)

    @property
    def effects(self) -> Set[Any]:
        return {x for x in self.function.closed.effects if not isinstance(x, REF_EFFECTS)}


class _Silenced(Variant):
    """Its rules are silent too, but for a backward one: that has not run before."""

    def __init__(self, origin: Opaque, kept: Choice) -> None:
        super().__init__(origin, silenced(origin.function, kept))
        self._origin, self._kept = origin, kept

    def descendant(self, call: Opaque) -> Opaque:
        return self._origin.descendant(call)

    def heir(self, call: Opaque) -> Opaque:
        return self._origin.heir(call).silenced(self._kept)

    def ask(self, what: str, rule: Callable[..., Any], *arguments: Hashable) -> Any:
        return self._origin.ask(what, rule, *arguments)


def _obstacle(equation: JaxprEqn) -> str | None:
    avals = [getattr(x.aval, "inner_aval", x.aval) for x in equation.invars]
    avals += [x.aval for x in equation.outvars]
    if not all(isinstance(x, jax.core.ShapedArray) for x in avals):
        return "it takes or gives more than arrays"
    for dtype in (x.dtype for x in avals):
        if issubdtype(dtype, extended) and not issubdtype(dtype, prng_key):
            return f"the dtype {dtype} has rules of its own"
    return None
