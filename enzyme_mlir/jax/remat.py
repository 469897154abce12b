"""What a `jax.checkpoint` asks for, in either of the forms that JAX gives it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax.ad_checkpoint import Saveable
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params
from jax.extend.core.primitives import name_p

from enzyme_mlir.jax.internals import NAMES, CheckpointName, RematTraced, remat_allowed_effects
from enzyme_mlir.jax.tracing import side_effects

_ENTERED = ("call", "closed_call", "cond", "eval_jaxpr", "jit", "scan")
"""A policy is asked about the equations inside these."""


class Checkpoint(NamedTuple):
    closed: Any
    decisions: tuple[bool, ...]
    """For each of the `leaves`, whether the policy saves its results."""
    prevents_cse: bool
    is_replay: bool
    """Whether JAX's own reverse mode has made it."""

    @staticmethod
    def of(equation: JaxprEqn) -> Checkpoint | None:
        if remat_allowed_effects.filter_not_in(side_effects(equation.effects)):
            return None  # It must not run twice, as an `io_callback` must not.
        if isinstance(inner := equation.params.get("_prim"), RematTraced):
            params, closed = inner.params, inner.jaxpr
        elif NAMES.get(equation.primitive) == "remat2":
            params, closed = equation.params, ClosedJaxpr(equation.params["jaxpr"], ())
        else:
            return None
        policy, cse = params["policy"], params.get("prevent_cse", True)
        decisions = tuple(_saves(policy, x) for x in leaves(closed.jaxpr)) if policy else ()
        prevents_cse = any(cse) if isinstance(cse, tuple) else cse
        return Checkpoint(closed, decisions, prevents_cse, params.get("differentiated", False))

    def saved(self) -> set[int]:
        """Return the `id` of each equation whose results are saved."""
        pairs = zip(leaves(self.closed.jaxpr), self.decisions, strict=False)
        return {id(x) for x, is_saved in pairs if is_saved and NAMES.get(x.primitive) != "while"}


def leaves(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        if NAMES.get(equation.primitive) in _ENTERED:
            for inner in jaxprs_in_params(equation.params):
                yield from leaves(inner)
        else:
            yield equation


def is_name(equation: JaxprEqn) -> bool:
    """Whether it is a `checkpoint_name` that is made under `jax_remat3`."""
    return isinstance(equation.params.get("_prim"), CheckpointName)


def _saves(policy: Callable[..., Any], equation: JaxprEqn) -> bool:
    """What a policy would move to the host is computed again."""
    primitive, params = equation.primitive, equation.params
    if is_name(equation):
        primitive, params = name_p, params["_prim"].params
    if not all(isinstance(x.aval, ShapedArray) for x in [*equation.invars, *equation.outvars]):
        return False
    decision = policy(primitive, *(x.aval for x in equation.invars), **params)
    return decision is True or decision is Saveable
