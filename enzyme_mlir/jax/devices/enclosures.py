"""Equations that say where a body runs. JAX's rules do the boundary, and ours do the body.

shard_map(x, mesh, specs) {           shard_map(x, mesh, specs) {
  y = sin x                   ==>       z = enzyme x
  z = psum y                          }
}
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from enzyme_mlir.analysis.choices import Level
from enzyme_mlir.jax.devices.placing import encloses, is_partial
from enzyme_mlir.jax.internals import checks_variance, extend_axis_env_nd
from enzyme_mlir.jax.jaxprs.tracing import Positions, Traced, ref_positions, traced
from enzyme_mlir.jax.lowering import lower

Body = Callable[..., Sequence[Any]]


def opened(function: Traced, edit: Callable[[Body], Body] = lambda body: body) -> Traced:
    """If `function` is an enclosure, return it with its body as one call of `Code`."""
    jaxpr = function.closed.jaxpr
    if len(jaxpr.eqns) != 1 or not encloses(equation := jaxpr.eqns[0]):
        return function
    if ref_positions([x.aval for x in equation.invars]):
        return function  # Code takes no Refs.
    old = equation.params["jaxpr"]
    body = Traced(old if hasattr(old, "consts") else ClosedJaxpr(old, ()))
    with _inside(equation):
        code, constants = lower(traced(edit(body.call), body.inputs).closed)
        new = traced(lambda *given: code(*constants, *given), body.inputs).closed
    params = {**equation.params, "jaxpr": new.jaxpr if isinstance(old, Jaxpr) else new}
    return Traced(
        function.closed.replace(jaxpr=jaxpr.replace(eqns=[equation.replace(params=params)]))
    )


def for_tangents(function: Traced, guarded: Positions) -> Traced:
    """Open `function`, where the tangents of the operands at `guarded` may have been discarded."""

    def marked(given: Sequence[Any]) -> list[Any]:
        return [_marked(x, Level.PARTIAL) if i in guarded else x for i, x in enumerate(given)]

    return opened(function, lambda body: lambda *given: body(*marked(given)))


def for_seeds(function: Traced, seeded: Positions, level: Level) -> Traced:
    """Open `function`, where only some results get a seed, which may have been discarded."""

    def marked(results: Sequence[Any]) -> list[Any]:
        found = enumerate(results)
        return [_marked(x, level) if i in seeded else jax.lax.stop_gradient(x) for i, x in found]

    return opened(function, lambda body: lambda *given: marked(body(*given)))


@contextmanager
def _inside(equation: JaxprEqn) -> Iterator[None]:
    params = equation.params
    if equation.primitive.name != "shard_map":
        yield
        return
    manual = params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"]
    kinds = dict.fromkeys(manual, jax.sharding.AxisType.Manual)
    mesh = params["mesh"].abstract_mesh.update_axis_types(kinds)
    with (
        extend_axis_env_nd([(name, mesh.shape[name]) for name in mesh.manual_axes]),
        jax.sharding.use_abstract_mesh(mesh),
        checks_variance(params["check_vma"]),
    ):
        yield


def _marked(value: Any, level: Level) -> Any:
    """Return `value` in a form that has our passes guard its derivative for that `level`."""
    aval = jax.typeof(value)
    # JAX has no `where` for a term of a sum over devices.
    if not level.needs_guard or is_partial(aval) or aval.mat.reduced:
        return value
    value = _chosen(value, 0.0)
    return jnp.where(jax.lax.optimization_barrier(True), value, 0) if level.needs_repair else value


@jax.custom_jvp
def _chosen(value: Any, other: Any) -> Any:
    """Stands for a choice outside the body. Its rule keeps our passes from seeing the outcome."""
    return jnp.where(True, value, other)


_chosen.defjvp(lambda primals, tangents: (primals[0], tangents[0]))
