"""Rules that JAX was given are kept or refused by name. Each here differs from its lowering."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hlo_harness import assert_close, assert_like_jax, real, run
from jax import lax
from jax.custom_derivatives import SymbolicZero, linear_call
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.scipy import special

import enzyme_mlir.jax as ours
from enzyme_mlir import Error

X = real(3)


def agree(recipe, *args):
    assert_close(run(partial(recipe, ours), *args), run(partial(recipe, jax), *args))


def primitive(name, body):
    made = Primitive(name)
    made.def_impl(body)
    made.def_abstract_eval(lambda x: x)
    mlir.register_lowering(made, mlir.lower_fun(body, multiple_results=False))
    return made


impostor = primitive("sin", jnp.floor)
ad.defjvp(impostor, lambda t, x: t * x * impostor.bind(x + 2))
batching.defvectorized(impostor)

lopsided = primitive("lopsided", lambda x: 2 * x)
ad.deflinear2(lopsided, lambda seed, _: [5 * seed])
batching.defvectorized(lopsided)

ranked = primitive("ranked", lambda x: x)
ad.defjvp(ranked, lambda t, _: 3 * t)
batching.primitive_batchers[ranked] = lambda xs, axes: (jnp.cumsum(xs[0], axes[0]), axes[0])

bare = primitive("bare", jnp.exp)


@jax.custom_jvp
def wrapped(x):
    return x


wrapped.defjvp(lambda xs, ts: (impostor.bind(*xs), impostor.bind(3 * xs[0]) * ts[0]))


def both(x):
    return impostor.bind(4 * x) + lopsided.bind(x * x) + lax.stop_gradient(x) * x


def test_rules_at_every_depth_order_and_width():
    def f(x):
        return (
            jax.jit(jax.checkpoint(both))(x),
            lax.cond(x[0] > 0, wrapped, jnp.cos, x),
            lax.scan(lambda c, row: (lopsided.bind(c) * row, c), x[0], x),
        )

    assert_like_jax(f, (X,), twice=True)


def test_rules_in_a_loop_that_jax_cannot_reverse():
    def f(x):
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + x, impostor.bind(s[1])), (x, x))

    def recipe(derivative, api, x):
        return api.vmap(derivative(lambda v: f(v)[1]))(x)

    x = np.array([0.7, 1.1, 2.5])
    want = run(partial(recipe, jax.jacfwd, jax), x)
    assert_close(run(partial(recipe, ours.grad, ours), x), want)


def test_a_forward_rule_that_only_we_can_transpose():
    def rule(primals, tangents):
        x, n = primals
        return x, lax.fori_loop(0, n, lambda _, t: t * x, tangents[0])

    f = jax.custom_jvp(lambda x, n: x)
    f.defjvp(rule)
    assert run(ours.grad(f), 2.0, 3) == 8


def test_batching_rules_where_lanes_diverge():
    shifted = jax.custom_batching.custom_vmap(lambda x: x + 1)
    shifted.def_vmap(lambda size, _, xs: (xs + size, True))

    def branch(x):
        return lax.cond(x > 0.5, ranked.bind, jnp.sin, x) ** 2

    def f(x):
        return ranked.bind(x), branch(x), lax.while_loop(lambda v: v < 6, shifted, 8 * x)

    def recipe(api, x):
        return (
            api.vmap(f)(x),
            jax.vmap(lambda v: api.jvp(f, (v,), (v,)))(x),
            api.vmap(api.grad(branch))(x),
        )

    agree(recipe, np.array([0.1, 0.6, 0.9]))


def test_a_batching_rule_inside_a_derivative_rule_where_lanes_diverge():
    """The seed is the same in every lane. What an idle lane has for a residual is left open."""
    f = with_pullback(lambda x, seed: ranked.bind(seed + 0 * x) * x)

    def branch(x):
        return lax.cond(x > 0.5, f, jnp.sin, x)

    agree(lambda api, x: api.vmap(api.grad(branch))(x), np.array([0.1, 0.6, 0.9]))


def test_a_result_that_its_batching_rule_shares_has_no_lanes():
    total = jax.custom_batching.custom_vmap(lambda x: x)
    total.def_vmap(lambda size, _, xs: (xs.sum(0), False))
    pair = jax.custom_jvp(lambda x, y: (x * y, y + 1))
    pair.defjvp(lambda xs, ts: (pair(*xs), ts))

    def f(x):
        _, carried = lax.fori_loop(0, 3, lambda _, state: pair(*state), (x, 1.0))
        _, kept = lax.optimization_barrier((x, total(x)))
        return x * ranked.bind(total(x)), ranked.bind(carried), ranked.bind(kept)

    agree(lambda api, x: api.vmap(f, out_axes=(0, None, None))(x), X)


def test_a_jacobian_of_one_lane_uses_batching_rules():
    shifted = primitive("shifted", lambda x: x)
    ad.deflinear2(shifted, lambda seed, _: [shifted.bind(seed)])
    batching.primitive_batchers[shifted] = lambda xs, axes: (xs[0] + 7, axes[0])

    def f(x):
        return shifted.bind(x * x), x + 2

    agree(lambda api, x: [d(f, has_aux=True)(x) for d in (api.jacfwd, api.jacrev)], 1.5)


def test_a_carry_has_lanes_in_every_iteration_of_an_unrolled_scan():
    f = jax.custom_batching.custom_vmap(lambda x, y: x * y)
    f.def_vmap(lambda size, mapped, x, y: (x * y * (2 + mapped[0]), True))

    def scans(x):
        def step(carry, _):
            return (carry[1], f(carry[0], x)), None

        options = [(1, 1), (2, True), (4, 2)]
        return [lax.scan(step, (1.0, 2.0), length=n, unroll=by)[0] for n, by in options]

    agree(lambda api, x: api.vmap(scans)(x), X)


by_jvp = jax.custom_jvp(lambda x: x)
by_jvp.defjvp(lambda xs, ts: (xs[0] ** 2 + by_jvp(*xs), ts[0]))
by_vjp = jax.custom_vjp(lambda x: x)
by_vjp.defvjp(lambda x: (2 * x, None), lambda _, seed: (jnp.clip(seed, -9, 9),))
by_primitive = primitive("by_primitive", lambda x: x)
ad.primitive_jvps[by_primitive] = lambda xs, ts: (jnp.exp(*xs), ts[0])


def test_a_rule_gives_the_result_where_no_derivative_is_needed():
    @jax.jit
    def rules(x):
        return jnp.array([by_jvp(x), by_vjp(x), by_primitive.bind(x)])

    def f(x, constant):
        carried, _ = lax.scan(lambda c, _: (rules(c).sum() / 9, None), x, length=2)
        return x * lax.stop_gradient(rules(x)).sum(), (carried, rules(constant))

    def recipe(api, x):
        def inner(v):
            return api.grad(lambda w: (w, by_jvp(w)), has_aux=True)(v)[1]

        return (
            api.grad(f, has_aux=True)(x, x),
            api.vjp(lambda v: f(v, x), x)[0],
            api.jvp(lambda v: (v, by_jvp(v)), (x,), (x,), has_aux=True),
            api.vmap(api.value_and_grad(inner))(x * X),
        )

    agree(recipe, 1.5)


def test_a_rule_gives_the_results_in_the_body_of_a_loop_but_not_in_its_condition():
    def f(x):
        return lax.while_loop(lambda v: by_jvp(v) < 50, lambda v: by_jvp(v) + 1, x)

    assert_close(run(ours.value_and_grad(f), 0.5), run(lambda x: jax.jvp(f, (x,), (1.0,)), 0.5))


def test_a_missing_rule_is_not_asked_for_a_result():
    assert_close(run(ours.grad(lambda x: x * lax.stop_gradient(bare.bind(x))), 1.0), np.exp(1.0))


def test_equal_calls_each_apply_a_nonlinear_rule():
    clipped = jax.jit(with_pullback(lambda _, seed: jnp.clip(seed, -1, 1)))

    def f(x):
        unrolled, _ = lax.scan(lambda c, k: (c + k * clipped(x), None), 0.0, 9 * X, unroll=True)
        return 3 * clipped(x) + 4 * clipped(x) + unrolled

    assert run(ours.grad(f), 1.0) == 5


def test_a_primitive_that_gives_a_result_with_its_tangent_is_widened():
    square = jax.custom_batching.sequential_vmap(lambda x: x * x)
    jacobian, value = run(ours.jacfwd(lambda x: (square(x),) * 2, has_aux=True), X)
    assert_close((jacobian, value), (np.diag(2 * X), X * X))
    assert run(ours.jacfwd(square), 1.5) == 3


def test_a_primitive_with_no_rules_runs_where_none_is_needed():
    got = run(ours.vmap(ours.grad(lambda x, y: x * bare.bind(y))), X, X)
    assert_close(got, np.exp(X))


def test_a_rule_put_on_a_primitive_of_jax(monkeypatch):
    monkeypatch.setitem(ad.primitive_jvps, lax.ceil_p, None)
    ad.defjvp(lax.ceil_p, lambda t, _: 2 * t)
    assert run(ours.grad(lambda x: lax.ceil(x)), 0.5) == 2


def test_linear_call_and_custom_root():
    def f(a):
        scaled = linear_call(lambda _, v: 2 * v, lambda _, v: 9 * v, (), a)
        # The solver is given the answer, so only the implicit rule knows the derivative.
        root = lax.custom_root(
            lambda y: y**3 - a,
            lax.stop_gradient(jnp.cbrt(a)),
            lambda _, y: y,
            lambda g, y: y / g(1.0),
        )
        return scaled * root

    agree(lambda api, a: (api.grad(f)(a), api.jvp(f, (a,), (a,))), 5.0)


@pytest.mark.parametrize("flag", ["jax_custom_jvp3", "jax_custom_vjp3", "jax_remat3"])
def test_the_newer_paths(flag):
    if flag not in jax.config.values or jax.__version_info__ < (0, 12):
        pytest.skip("this JAX has no such path")

    def f(x):
        double = jax.custom_vjp(lambda v: v * v)
        double.defvjp(lambda v: (v * v, v), lambda v, seed: (7 * v * seed,))
        steep = jax.custom_jvp(jnp.sin)
        steep.defjvp(lambda xs, ts: (jnp.sin(*xs), 3 * xs[0] * ts[0]))
        step = jax.checkpoint(lambda c, v: (double(steep(c * v)) * lax.stop_gradient(c), c))
        return lax.scan(step, x[0], x)[0]

    before = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        agree(lambda api, x: api.vmap(api.grad(f))(x), real(2, 3))
    finally:
        jax.config.update(flag, before)


def test_zeros_reach_a_rule_as_symbols():
    def forward(x, y):
        assert (x.perturbed, y.perturbed) == (True, False)
        return (x.value, y.value * x.value), None

    def backward(_, seeds):
        assert isinstance(seeds[1], SymbolicZero)
        return 4 * seeds[0], None

    pair = jax.custom_vjp(lambda x, y: (x, x * y))
    pair.defvjp(forward, backward, symbolic_zeros=True)
    assert run(ours.grad(lambda x, y: pair(x, y)[0]), 1.0, 2.0) == 4


def with_pullback(backward):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, x), lambda x, seed: (backward(x, seed),))
    return f


def test_forward_mode_transposes_a_reverse_rule():
    f = with_pullback(lambda x, seed: jnp.cumsum(x * seed))
    assert_close(run(ours.jacfwd(f), X), run(jax.jacrev(f), X))


def test_functions_whose_lowering_has_another_derivative():
    def f(x):
        return (
            special.gammainc(2.0, x[:2]),
            special.gammaincc(x[1] + 1, 2.0),
            special.betainc(2.0, 3.0, x[:2]),
            lax.integer_pow(x[2], -2),
            lax.reduce_precision(x[3] * np.pi, 8, 3),
            jax.scipy.linalg.cholesky(jnp.diag(x[1] + x[:2]) + jnp.eye(2, k=1) * x[3]),
            lax.reduce(jnp.array([x[1], 1, 1]), -1.0, lax.max, [0]),
            jnp.linalg.eigvalsh(jnp.outer(x[1::2], x[1::2])),
        )

    x = np.array([0.0, 1.0, 1e-100, 0.3])
    agree(lambda api, x: (api.jacfwd(f)(x), api.grad(lambda v: f(v)[5].sum())(x)), x)


def halving(x):
    return jnp.log(lax.while_loop(lambda v: jnp.abs(v) > 1, lambda v: v / 2, x))


@pytest.mark.parametrize(
    ("function", "x", "words"),
    [
        (ours.grad(jnp.log), -1.0, "nan generated by primitive: log"),
        (ours.grad(jnp.sqrt), 0.0, "division by zero"),
        (ours.jacfwd(lambda x: x[jnp.argmax(x) + 3]), X, "out-of-bounds"),
        (ours.vmap(ours.grad(jnp.log)), -X, "nan"),
        (ours.grad(halving), -3.0, "nan"),
        (ours.grad(halving), 3.0, None),
    ],
)
def test_checkify_sees_inside(function, x, words):
    error, _ = run(checkify.checkify(function, checkify.automatic_checks), x)
    assert error.get() is None if words is None else words in error.get()


def test_a_refusal_names_the_primitive_and_the_line():
    def f(x):
        return bare.bind(x)

    with pytest.raises(Error, match="cannot take a reverse derivative of 'bare'") as caught:
        ours.grad(f)(1.0)
    assert caught.value.position[:2] == (__file__, f.__code__.co_firstlineno + 1)


def closing(x, y, in_rule=True):
    f = jax.custom_jvp(lambda v: v * y)
    f.defjvp(lambda vs, ts: (vs[0] * (y if in_rule else 1), ts[0]))
    return f(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ours.jacfwd(bare.bind)(1.0), "forward derivative of 'bare'"),
        (lambda: ours.jacfwd(with_pullback(lambda _, g: jnp.clip(g, 0, 1)))(1.0), "custom_vjp"),
        (lambda: ours.grad(lambda y: closing(2.0, y, False))(1.0), "does not cover a value"),
        (lambda: ours.grad(lambda y: ours.vmap(closing, (0, None))(X, y)[0])(1.0), "not cover"),
        (lambda: ours.grad(ours.grad(lambda a: lax.igamma(a, 1.0)))(2.0), "igamma_grad_a"),
    ],
)
def test_refusal(call, message):
    with pytest.raises(Error, match=message):
        call()
