"""Runs one recipe of transformations with our API and with JAX's, and compares the results."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

import enzyme_mlir.jax as ours
from enzyme_mlir.dialect import jaxlib
from enzyme_mlir.errors import position_of
from enzyme_mlir.jax.jaxprs.rewriting import replaced_p

jax.config.update("jax_enable_x64", True)

WIDTH = 3
QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}
"""Options with which XLA compiles in a fraction of the time."""
if jax.__version_info__ < (0, 11):
    QUICK["xla_cpu_use_fusion_emitters"] = False


def real(*shape, low=0.2, high=0.9, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(low, high, shape)


def cplx(*shape, seed=0):
    return real(*shape, seed=seed) + 1j * real(*shape, seed=seed + 100)


def run(function, *args):
    return jax.jit(function, compiler_options=QUICK)(*args)


def assert_close(got, want, rtol=1e-8):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, x), y in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        where = jax.tree_util.keystr(path)
        assert (x.shape, x.dtype) == (y.shape, y.dtype), where
        if x.dtype != jax.dtypes.float0:
            np.testing.assert_allclose(
                x, y, rtol=rtol, atol=rtol / 10, equal_nan=False, err_msg=where
            )


@dataclass
class Sample:
    """A function of arrays, and the ops whose rules it must reach."""

    claims: str
    function: Callable
    args: tuple
    twin: Callable | None = None
    """The same function in a form that JAX can differentiate."""


def from_text(body, *results):
    """Return a JAX function that lowers to `body`, where the arguments are %a, %b and so on."""
    outputs = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in results)

    def lower(ctx, *operands):
        named = ", ".join(f"%{name}: {x.type}" for name, x in zip("abcdef", operands, strict=False))
        kinds = ", ".join(str(jaxlib.tensor_type(x.shape, x.dtype)) for x in results)
        returned = ", ".join(f"%r#{i}" for i in range(len(results)))
        inside, _, rest = body.partition("// ---")
        text = f"""func.func @main({named}) -> ({kinds}) {{
          {inside}
          return {returned} : {kinds}
        }}{rest}"""
        return jaxlib.call_text(ctx, text, position_of, operands)

    return lambda *args: replaced_p.bind(*args, lowering=lower, outputs=outputs, does=frozenset())


def as_lowered(function):
    """Return `function` as the ops that JAX lowers it to, so that none keeps a rule of JAX's."""

    def call(*args):
        results, tree = jax.tree.flatten(jax.eval_shape(function, *args))
        outputs = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in results)
        lower = mlir.lower_fun(lambda *x: jax.tree.leaves(function(*x)))
        found = replaced_p.bind(*args, lowering=lower, outputs=outputs, does=frozenset())
        return tree.unflatten(found)

    return call


def lowered(claims, function, *args, twin=None):
    return Sample(claims, as_lowered(function), args, twin or function)


def sample(claims, function, *args, twin=None):
    return Sample(claims, function, args, twin)


def text(claims, body, twin, *args):
    results = jax.tree.leaves(jax.eval_shape(twin, *args))
    return Sample(claims, from_text(body, *results), args, twin)


def _flat(function):
    """Return the function whose one result is all the real numbers in those of `function`."""

    def flat(*args):
        leaves = [jnp.ravel(x) for x in jax.tree.leaves(function(*args))]
        parts = [
            part for x in leaves for part in ([x.real, x.imag] if jnp.iscomplexobj(x) else [x])
        ]
        return jnp.concatenate(parts, dtype=float)

    return flat


def _directions(args):
    def draw(seed, x):
        shape = (WIDTH, *x.shape)
        return (cplx if np.iscomplexobj(x) else real)(*shape, seed=seed + 1).astype(x.dtype)

    leaves, tree = jax.tree.flatten(args)
    return tree.unflatten(draw(*pair) for pair in enumerate(leaves))


def transformed(api, function, twice, args, directions, weights):
    """Return both modes at widths 1 and `WIDTH`, a second derivative, and a batch.

    With `twice`, the second derivative is also taken by reverse mode alone.
    """
    f, first = _flat(function), jax.tree.map(lambda v: v[0], directions)

    def along(t):
        return f(
            *jax.tree.map(lambda x, v: x + jnp.tensordot(t, v, 1).astype(x.dtype), args, directions)
        )

    gradient = api.grad(lambda x: jnp.sin(f(*x)) @ weights[0])

    def slope(x):
        return sum(
            jnp.sum(g * v).real
            for g, v in zip(*map(jax.tree.leaves, (gradient(x), first)), strict=True)
        )

    return {
        "wide forward": api.jacfwd(along)(jnp.zeros(WIDTH)),
        "wide reverse": api.jacrev(lambda x: weights @ f(*x))(args),
        "forward over reverse": api.jvp(gradient, (args,), (first,)),
        "reverse over reverse": api.grad(slope)(args) if twice else None,
        "batch": api.vmap(f)(*jax.tree.map(lambda x, v: x + v / 64, args, directions)),
    }


def assert_like_jax(function, args, twin=None, twice=False):
    count = jax.eval_shape(_flat(twin or function), *args).size
    given = (args, _directions(args), real(WIDTH, count, low=-1, high=1))
    got = run(lambda *x: transformed(ours, function, twice, *x), *given)
    want = run(lambda *x: transformed(jax, twin or function, twice, *x), *given)
    assert_close(got, want)
