"""Functions of values that StableHLO cannot hold: hijax types, dtypes with rules of their own, and
the symbolic shapes of `jax.export`.

The equations that touch them are bound as they are, for JAX to apply their rules, and each run of
equations between those is staged as a function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import jax
import numpy as np
from jax.dtypes import issubdtype, prng_key
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.extend.source_info_util import user_context

from enzyme_mlir.jax.equations.thunks import bind_fenced
from enzyme_mlir.jax.internals import unsafe_get_trace_stack, weakref_lru_cache
from enzyme_mlir.jax.jaxprs.primitives import is_transparent
from enzyme_mlir.jax.jaxprs.tracing import Aval

Function = Callable[..., Any]


def _is_foreign(aval: Aval) -> bool:
    if aval.is_high or not isinstance(aval, jax.core.ShapedArray):
        return bool(aval.is_high)
    if any(map(jax.export.is_symbolic_dim, aval.shape)):
        return True
    return not isinstance(aval.dtype, np.dtype) and not issubdtype(aval.dtype, prng_key)


def _touches_foreign(equation: JaxprEqn) -> bool:
    if any(_is_foreign(x.aval) for x in [*equation.invars, *equation.outvars]):
        return True
    return any(map(has_foreign, jaxprs_in_params(equation.params))) and is_transparent(equation)


@weakref_lru_cache
def has_foreign(jaxpr: Jaxpr) -> bool:
    """Whether it has such a value anywhere but inside an opaque equation."""
    is_passed = any(_is_foreign(x.aval) for x in jaxpr.outvars)
    return is_passed or any(map(_touches_foreign, jaxpr.eqns))


def has_symbolic_lanes(trace: Any) -> bool:
    """Whether a `vmap` around this trace maps an axis whose size is symbolic."""
    axes = (x.axis_data for x in unsafe_get_trace_stack(trace) if hasattr(x, "axis_data"))
    return any(jax.export.is_symbolic_dim(axis.size) for axis in axes)


def call_in_pieces(closed: Any, stage: Callable[[Function], Function]) -> list[Any]:
    """Evaluate a jaxpr that has no inputs."""
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    pieces = [(is_left, list(run)) for is_left, run in groupby(jaxpr.eqns, _is_left_to_jax)]
    for position, (is_left, equations) in enumerate(pieces, 1):
        later = [x for _, run in pieces[position:] for equation in run for x in equation.invars]
        used = {x for x in [*later, *jaxpr.outvars] if type(x) is not Literal}
        results = [x for equation in equations for x in equation.outvars if x in used]
        piece = partial(_evaluate, equations, values, results)
        values.update(zip(results, piece() if is_left else stage(piece)(), strict=True))
    return _evaluate([], values, jaxpr.outvars)


def _is_left_to_jax(equation: JaxprEqn) -> bool:
    """A function cannot return a Ref that it makes."""
    return equation.primitive.ref_primitive or _touches_foreign(equation)


def _evaluate(
    equations: Sequence[JaxprEqn], known: dict[Var, Any], results: Sequence[Any]
) -> list[Any]:
    values = dict(known)

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [x.val if type(x) is Literal else values[x] for x in atoms]

    for equation in equations:
        with equation.ctx.manager, user_context(equation.source_info.traceback):
            found = bind_fenced(equation, read(equation.invars))
        values.update(zip(equation.outvars, found, strict=True))
    return read(results)
