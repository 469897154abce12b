"""What a `jax.checkpoint` asks for, in either of the forms that JAX gives it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.ad_checkpoint import Saveable
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params
from jax.extend.core.primitives import name_p
from mlir import ir

from enzyme_mlir.autodiff.rules.stablehlo.rematerialization import SAVED
from enzyme_mlir.autodiff.stablehlo.absorbing import CONTRACTIONS
from enzyme_mlir.ir import build, hlo, rewrite, walk
from enzyme_mlir.ir.hlo_dimensions import Dot
from enzyme_mlir.jax.code import code_p
from enzyme_mlir.jax.internals import NAMES, CheckpointName, RematTraced, remat_allowed_effects
from enzyme_mlir.jax.jaxprs.tracing import side_effects

_ENTERED = ("call", "closed_call", "cond", "eval_jaxpr", "jit", "scan")
"""A policy is asked about the equations inside these."""


class Checkpoint(NamedTuple):
    closed: Any
    decisions: tuple[bool, ...]
    """For each of the `leaves`, whether the policy saves its results."""
    products: tuple[bool, ...]
    """Whether it saves each kind of `_products`, for our own code, which has no equations."""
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
        has_code = policy and any(x.primitive is code_p for x in leaves(closed.jaxpr))
        products = tuple(_saves(policy, x) for x in _products()) if has_code else ()
        prevents_cse = any(cse) if isinstance(cse, tuple) else cse
        is_replay = params.get("differentiated", False)
        return Checkpoint(closed, decisions, products, prevents_cse, is_replay)

    def saved(self) -> set[int]:
        """Return the `id` of each equation whose results are saved."""
        pairs = zip(leaves(self.closed.jaxpr), self.decisions, strict=False)
        return {id(x) for x, is_saved in pairs if is_saved}


def leaves(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        if NAMES.get(equation.primitive) in _ENTERED:
            for inner in jaxprs_in_params(equation.params):
                yield from leaves(inner)
        else:
            yield equation


@cache
def _products() -> list[JaxprEqn]:
    """Return a product without batch axes, one with them, and a convolution."""

    def products(x: Any) -> list[Any]:
        dots = [lax.dot_general(x, x, (((2,), (2,)), (batch, batch))) for batch in [(), (0,)]]
        return [*dots, lax.conv(x, x, [1], "VALID")]

    return list(jax.make_jaxpr(products)(jax.ShapeDtypeStruct((1, 1, 1), "float32")).eqns)


def save_products(function: ir.Operation, saves: Sequence[bool]) -> None:
    """Mark the products in a function of ours, as `Checkpoint.products` says."""
    for op in walk.named(function, *CONTRACTIONS) if any(saves) else ():
        if saves[2 if op.name == "stablehlo.convolution" else bool(Dot.of(op).left_batch)]:
            uses, marks = rewrite.uses_of(op), {"call_target_name": ir.StringAttr.get(SAVED)}
            with build.after(op):
                rewrite.redirect(uses, [hlo.make("custom_call", [op.result], None, None, **marks)])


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
