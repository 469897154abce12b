"""Compares our `jvp`, `vjp` and `vmap` of any function of arrays with JAX's, in one compilation."""

import enum
import re
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hlo_harness import QUICK, WIDTH

import enzyme_mlir.jax as ours
from enzyme_mlir import Error

_UNITS = {8: 1, 16: 8, 32: 256, 64: 2**20}
"""By the bits of a float, the tolerance in units of its epsilon: 3e-5 for f32, 2e-10 for f64."""


class Outcome(enum.IntEnum):
    """The outcome of a function is the greatest of those of its transformations."""

    NOT_IN_JAX = 0
    AGREES = 1
    REFUSED = 2
    FAILS = 3


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str = ""


def is_inexact(x):
    return jnp.issubdtype(x.dtype, jnp.inexact)


def noise(rng, like):
    """Return numbers between 1/2 and 3/2, of either sign. A result that is no float gets float0."""
    if not is_inexact(like):
        return np.zeros(like.shape, jax.dtypes.float0)
    re, im = rng.uniform(0.5, 1.5, (2, *like.shape)) * rng.choice([-1, 1], (2, *like.shape))
    return np.asarray(re + 1j * im if jnp.iscomplexobj(like) else re).astype(like.dtype)


def _restricted(function, args, varied):
    def call(*floats):
        given = dict(zip(varied, floats, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(args)))

    return call, [args[i] for i in varied]


def derivatives(function, args, varied, rng):
    """Return both modes by name, each as a function of the API and of arrays, and those arrays."""

    def jvp(api, args, tangents):
        return api.jvp(*_restricted(function, args, varied), tangents)

    def vjp(api, args, seeds):
        call, point = _restricted(function, args, varied)
        results, pullback = api.vjp(call, *point)
        return results, pullback(seeds)

    seeds = jax.tree.map(partial(noise, rng), jax.eval_shape(function, *args))
    return {"jvp": (jvp, args, [noise(rng, args[i]) for i in varied]), "vjp": (vjp, args, seeds)}


def batch(function, lanes, axes):
    """The same for `vmap` over `WIDTH` lists of arguments, stacked along `axes`."""
    columns = zip(zip(*lanes, strict=True), axes, strict=True)
    stacks = [x[0] if axis is None else _stack(x, axis) for x, axis in columns]
    return {"vmap": (lambda api, x: api.vmap(function, axes, axis_size=WIDTH)(*x), stacks)}


def _stack(arrays, axis):
    is_key = jnp.issubdtype(arrays[0].dtype, jax.dtypes.prng_key)
    return (jnp if is_key else np).stack(arrays, axis)


def compare(recipes, slack=1, copies_nan=True):
    """Return a `Verdict` for each recipe. Without `copies_nan`, JAX's NaN matches anything."""
    verdicts, pairs = {}, {}
    for name, (recipe, *arrays) in recipes.items():
        blame = _not_in_jax
        try:
            want = jax.jit(partial(recipe, jax)).trace(*arrays)
            blame = _our_fault
            pairs[name] = jax.jit(partial(recipe, ours)).trace(*arrays), want
        except Exception as error:
            verdicts[name] = blame(error)
    arrays = {name: recipes[name][1:] for name in pairs}
    try:
        results = _run({x: (pairs[x], arrays[x]) for x in pairs})
    except Exception:
        results = {}
    for name, (got, want) in pairs.items():
        blame = _not_in_jax
        try:
            if name not in results:
                _run({name: ([want], arrays[name])})
                blame = _our_fault
                results |= _run({name: ([got, want], arrays[name])})
        except Exception as error:
            verdicts[name] = blame(error)
            continue
        reason = _difference(*results[name], slack, copies_nan)
        verdicts[name] = Verdict(Outcome.FAILS if reason else Outcome.AGREES, reason)
    return verdicts


def _run(work):
    """Run each group of traced functions on its arrays."""

    def call(traced, arrays):
        closed = traced.jaxpr
        flat = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *jax.tree.leaves(arrays))
        return jax.tree.structure(traced.out_info).unflatten(flat)

    def run(given):
        return {name: [call(x, given[name]) for x in group] for name, (group, _) in work.items()}

    given = {name: arrays for name, (_, arrays) in work.items()}
    return jax.block_until_ready(jax.jit(run, compiler_options=QUICK)(given))


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _not_in_jax(error):
    return Verdict(Outcome.NOT_IN_JAX, _summary(error))


def _our_fault(error):
    is_located = isinstance(error, Error) and error.position
    is_named = is_located and re.match(r"cannot [a-z ]+ '[^.']+'", error.message)
    return Verdict(Outcome.REFUSED if is_named else Outcome.FAILS, _summary(error))


def _difference(got, want, slack, copies_nan):
    """Return what tells two results apart, or nothing. The narrowest float sets the tolerance."""
    if jax.tree.structure(got) != jax.tree.structure(want):
        return f"{jax.tree.structure(got)} instead of {jax.tree.structure(want)}"
    kinds = [jnp.finfo(x.dtype) for x in jax.tree.leaves(want) if is_inexact(x)]
    tolerance = slack * max((float(x.eps) * _UNITS.get(x.bits, 1) for x in kinds), default=0)
    for (path, x), y in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        where = f"result{jax.tree_util.keystr(path)}"
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            return f"{where} is {jax.typeof(x)} instead of {jax.typeof(y)}"
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            x, y = map(jax.random.key_data, (x, y))
        x, y = np.asarray(x), np.asarray(y)
        same = _close(x, y, tolerance, copies_nan) if is_inexact(x) else x == y
        if not same.all():
            first = tuple(map(int, np.argwhere(~same)[0]))
            counts = f"{(~same).sum()} of {same.size} differ"
            return f"{where}{list(first)} is {x[first]} instead of {y[first]}; {counts}"
    return ""


@np.errstate(all="ignore")
def _close(x, y, tolerance, copies_nan):
    """An element may be what is left of a sum, so the larger sizes in its array count too."""
    x, y = (z.astype(complex if jnp.iscomplexobj(z) else float) for z in (x, y))
    sizes = np.abs(y[np.isfinite(y) & (y != 0)])
    typical = np.quantile(sizes, 0.9) if sizes.size else 0
    same = np.isclose(x, y, tolerance, tolerance * typical, equal_nan=True)
    return same if copies_nan else same | np.isnan(y)
