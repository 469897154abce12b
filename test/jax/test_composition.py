"""`linearize`, what a pullback keeps, and our transformations inside and outside JAX's."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hlo_harness import assert_close, real, run
from jax import export, lax
from jax.scipy.sparse.linalg import cg

import enzyme_mlir.jax as ours
from enzyme_mlir import Error

X, V, W = np.array([0.7, -0.4]), np.array([0.3, 1.1]), real(2, 2)


def agree(recipe, *args):
    got, want = (run(lambda *x, api=api: recipe(api, *x), *args or [X]) for api in (ours, jax))
    assert_close(got, want)


def mixing(x):
    return jnp.sin(x) * x[::-1] + 3 * x


def energy(x):
    return jnp.cosh(x).sum() + x[0] * x[1] / 4


def scanned(x, wrap=lambda step: step):
    def step(h, u):
        return jnp.tanh(jnp.exp(W * x) @ h + u), jnp.sin(h)

    last, rows = lax.scan(wrap(step), x, jnp.outer(jnp.arange(3.0), x), reverse=True)
    return last + rows.sum(0)


def branched(x):
    return lax.cond(x[0] > 0.1, lambda: jnp.sin(x) * jnp.exp(x), lambda: 2 * x)


def looped(x):
    return lax.while_loop(lambda y: y[0] < 5, lambda y: y * x + jnp.exp(y / 9) + 1, x)


def nested(x):
    branches = [branched, scanned, lambda h: looped(h * h + 1) / 30]
    return lax.scan(lambda h, i: (lax.switch(i % 3, branches, h), None), x, jnp.arange(4))[0]


def one_lane(api, function):
    return lambda x: api.vmap(function)(x[None])[0]


def test_linearize():
    def swapped(x):
        return lax.scan(lambda c, _: ((jnp.sin(c[1]), c[0]), c), (x, V), length=3)

    def several_results(x):
        choices = {"cpu": lambda x: (jnp.sin(x), jnp.exp(V)), "default": lambda x: (x, x)}
        return lax.platform_dependent(x, **choices), jnp.linalg.eigh(W + jnp.diag(x))[0]

    def others(x):
        return x, 1.0, x[:0], jnp.floor(x), jnp.abs(jnp.exp(1j * x) + x), jnp.argmax(x)

    def recipe(api, x):
        functions = nested, swapped, several_results, others, lambda x: scanned(x, jax.checkpoint)
        value, linear = api.linearize(lambda x: [f(x) for f in functions], x)
        return value, linear(V)

    agree(recipe)


def test_transposes_of_a_linearization_and_of_a_pullback():
    def function(z):
        return jnp.sin(z) * jnp.conj(z[::-1]) + branched(scanned(z.real))

    def recipe(api, z):
        linear, pullback = api.linearize(function, z)[1], api.vjp(function, z)[1]
        return jax.linear_transpose(linear, z)(z), jax.linear_transpose(pullback, z)((z,))

    agree(recipe, X + 1j * V)


def test_transposed_linearization_of_a_while_loop():
    got = run(lambda x: jax.linear_transpose(ours.linearize(looped, x)[1], x)(V)[0], X)
    assert_close(got, run(lambda x: V @ jax.jacfwd(looped)(x), X))


DERIVATIVES = [
    lambda api, f: api.grad(lambda x: f(x) @ V),
    lambda api, f: lambda x: api.jvp(f, (x,), (x * V,))[1],
    lambda api, f: lambda x: api.vjp(f, x)[1](x * V)[0],
    lambda api, f: lambda x: api.linearize(f, x)[1](x * V),
]


def test_jax_over_ours():
    def recipe(api, x):
        pairs = itertools.product(DERIVATIVES, repeat=2)
        return [outer(jax, inner(api, mixing))(x) for outer, inner in pairs]

    agree(recipe)


def test_second_derivatives_of_what_is_discarded():
    def recipe(api, x):
        def root(x):
            return jnp.where(x > 0, jnp.sqrt(x if api is ours else jnp.abs(x)), 0)

        pairs = itertools.product(DERIVATIVES[::3], repeat=2)
        return [outer(api, inner(api, root))(x) for outer, inner in pairs]

    agree(recipe)


@pytest.mark.parametrize("backward", [lambda x, g: jnp.clip(g, -0.1, 0.1), lambda x, g: g + x])
def test_jax_checkpoint_over_a_backward_rule_that_is_not_linear(backward):
    ruled = jax.custom_vjp(lambda x: x)
    ruled.defvjp(lambda x: (x, x), lambda x, g: (backward(x, g),))

    def recipe(api, x):
        function = jax.checkpoint(one_lane(api, lambda x: mixing(ruled(mixing(x)))))
        gradient = jax.grad(lambda x: function(x) @ V)
        return gradient(x), jax.grad(lambda x: gradient(x) @ V)(x)

    agree(recipe)


def test_forward_mode_through_a_backward_rule():
    root = jax.custom_vjp(jnp.sqrt)
    root.defvjp(lambda x: (jnp.sqrt(x), x), lambda x, g: (g / 2 / jnp.sqrt(x),))

    def recipe(api, x):
        def function(x):
            if api is ours:
                return root(jnp.where(x > 0, x, 0))
            return jnp.where(x > 0, abs(x) ** 0.5, 0)

        return api.linearize(function, x)[1](V), api.jacfwd(api.jacfwd(function))(V)

    agree(recipe)


def test_ours_in_control_flow_and_rules_under_jax():
    def recipe(api, x):
        slope = api.grad(energy)
        forward, reverse = jax.custom_jvp(mixing), jax.custom_vjp(mixing)
        forward.defjvp(lambda p, t: api.jvp(lambda x: 2 * scanned(x), p, t))
        reverse.defvjp(lambda x: api.vjp(mixing, x), lambda pullback, g: pullback(2 * g))

        def step(h, _):
            return lax.cond(h[0] > 0, slope, reverse, h) / 4 + slope(x), None

        def function(x):
            value, hessian = api.linearize(slope, forward(x) / 9)
            return lax.scan(jax.checkpoint(step), cg(hessian, value)[0], length=2)[0] @ V

        return jax.grad(function)(x)

    agree(recipe)


def test_unused_and_auxiliary_results():
    def function(x):
        return mixing(x), jnp.sqrt(x)

    def recipe(api, x):
        unused = jax.grad(lambda x: jax.checkpoint(api.vmap(function))(x[None])[0].sum())
        aux = jax.jacrev(lambda x: api.grad(lambda x: (energy(x), mixing(x)), has_aux=True)(x)[1])
        return unused(x), aux(x)

    agree(recipe)


def _counted(log):
    """Return a sine that notes when it runs, in a way that XLA may repeat or drop."""

    def host(x):
        log.append("sin")
        return np.sin(x)

    sine = jax.custom_jvp(lambda x: jax.pure_callback(host, jax.typeof(x), x))
    sine.defjvp(lambda p, t: (sine(*p), jnp.cos(*p) * t[0]))
    return sine


@pytest.mark.parametrize("transformation", [ours.linearize, ours.vjp])
def test_the_primal_runs_once(transformation):
    sine = _counted(log := [])

    def step(x):
        jax.debug.callback(lambda: log.append("print"))
        return sine(x) * x

    def function(x):
        x = lax.scan(lambda h, _: (step(h), None), step(x), length=2)[0]
        return lax.cond(x[0] > 0, step, jnp.cos, x)

    _, linear = run(lambda x: transformation(function, x), X)
    jax.effects_barrier()
    assert sorted(log) == ["print"] * 4 + ["sin"] * 4
    jax.block_until_ready(run(lambda f: (f(X), f(V)), linear))
    jax.effects_barrier()
    assert len(log) == 8


def test_jax_grad_over_ours_runs_the_primal_once():
    sine = _counted(log := [])
    jax.block_until_ready(jax.grad(lambda x: ours.grad(lambda x: sine(x) ** 3)(x))(0.3))
    assert log == ["sin"]


def _layers(x, activation=jax.nn.relu, wrap=lambda layer: layer):
    for _ in range(2):
        x = wrap(lambda x: activation(x @ W))(x)
    return x


KEEPERS = {
    "exp": jnp.exp,
    "sum": lambda x: x + 1,
    "relu": _layers,
    "gelu": lambda x: _layers(x, jax.nn.gelu),
    "checkpoint": lambda x: _layers(x, _layers, jax.checkpoint),
    "scan": lambda x: lax.scan(lambda h, _: (jnp.tanh(h @ W) * jnp.exp(x), None), x, length=9)[0],
}


@pytest.mark.parametrize("function", KEEPERS.values(), ids=KEEPERS)
@pytest.mark.parametrize("name", ["linearize", "vjp"])
def test_no_more_is_kept_than_by_jax(name, function):
    def size(api):
        kept = jax.eval_shape(lambda x: getattr(api, name)(function, x)[1], real(500, 2))
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept))

    assert size(ours) <= size(jax) + 100


def test_with_the_checks_of_jax():
    def function(x):
        return ours.linearize(ours.grad(energy), x)[1](x) @ ours.vjp(scanned, x)[1](x)[0]

    with jax.checking_leaks(), jax.enable_checks(True):
        jax.make_jaxpr(jax.grad(jax.checkpoint(function)))(X)


def test_export():
    def function(x):
        return jnp.linalg.cholesky(jnp.eye(2) + jnp.outer(x, x)).sum()

    exported = export.export(jax.jit(ours.grad(function)), platforms=["cuda", "cpu"])(X)
    assert_close(run(exported.call, X), run(jax.grad(function), X))


def test_symbolic_shapes_are_left_to_jax():
    def both(api, w, xs):
        return api.grad(lambda v: (jnp.sin(v) * xs).sum())(w), api.vmap(api.grad(jnp.tanh))(xs)

    any_length = jax.ShapeDtypeStruct(export.symbolic_shape("n"), float)
    exported = export.export(jax.jit(lambda *x: both(ours, *x)))(0.5, any_length)
    assert_close(run(exported.call, 0.5, X), run(lambda *x: both(jax, *x), 0.5, X))
    (traced_before := jax.jit(ours.grad(jnp.tanh))).trace(X[0])
    with pytest.raises(Error, match=r"test_composition.py.*symbolic shape \(n,\)"):
        export.export(jax.jit(jax.vmap(traced_before)))(any_length)
