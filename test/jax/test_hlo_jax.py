"""`enzyme_mlir.jax` against JAX: whole models, pytrees, nesting, custom rules and refusals."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hlo_harness import assert_close, assert_like_jax, cplx, from_text, real, run
from jax import lax

import enzyme_mlir.jax as ours
from benchmarks.xla_path import networks
from enzyme_mlir import Error

X = real(4, low=-1)


def agree(recipe, *args):
    assert_close(run(partial(recipe, ours), *args), run(partial(recipe, jax), *args))


@pytest.mark.parametrize("network", networks.TESTED)
def test_network(network):
    program = network(small=True, dtype=np.float64)
    assert_like_jax(program.function, program.arguments)


@pytest.mark.parametrize("name", sorted(set(ours.__all__) - {"apply_passes"}))
def test_signature(name):
    mine, theirs = (
        list(inspect.signature(getattr(x, name)).parameters.values()) for x in (ours, jax)
    )
    mine = [x for x in mine if x.name != "options"]
    assert [(x.name, x.default) for x in mine] == [(x.name, x.default) for x in theirs[: len(mine)]]
    assert all(x.kind is x.KEYWORD_ONLY for x in theirs[len(mine) :])


def test_pytrees_and_options():
    def f(p, label, n, scale=1.0):
        y = jnp.sin(p["w"] * n).sum() * p["b"][0] * scale * len(label)
        return y, {"n": n + 1, "w": p["w"] * 2}

    def recipe(api, p, n):
        value, pullback, aux = api.vjp(lambda p, n: f(p, "ab", n), p, n, has_aux=True)
        tangents = (p, np.zeros((), jax.dtypes.float0))
        return (
            api.value_and_grad(f, (0, 2), has_aux=True, allow_int=True)(p, "abc", n, scale=2.0),
            api.jacfwd(lambda p, q: (f(p, "a", n)[1]["w"] * q, [q]), (0, 1))(p, 2.0),
            api.jacrev(lambda p: ({"y": jnp.outer(p["w"], p["w"][:2])}, n), has_aux=True)(p),
            api.jvp(lambda p, n: f(p, "a", n), (p, n), tangents),
            (value, pullback(0.5), aux),
            api.vmap(f, ({"w": 1, "b": None}, None, None), (0, {"n": None, "w": 1}))(
                {**p, "w": jnp.outer(p["w"], p["w"][:2])}, (), n
            ),
        )

    agree(recipe, {"w": X, "b": (0.7,)}, 3)


def test_complex_conventions():
    def recipe(api, z):
        return (
            api.grad(lambda z: jnp.abs(z * (3 + 4j)).sum())(z),
            api.grad(lambda z: jnp.sin(z).sum(), holomorphic=True)(z),
            api.jacfwd(jnp.cumsum, holomorphic=True)(z),
            api.vjp(lambda z: z * z.conj() * z, z)[1](z + 1j),
        )

    agree(recipe, np.array([*cplx(2), 0]))


def test_eagerly_and_inside_other_transformations():
    def f(w, x):
        return jnp.tanh(w * x).prod()

    def recipe(api, w, xs):
        return (
            jax.vmap(api.grad(f), (None, 0))(w, xs),
            api.grad(lambda w: jax.vmap(lambda x: api.jvp(f, (w, x), (x, w))[1])(xs).sum())(w),
            lax.map(lambda x: api.grad(lambda w: f(w, x))(w), xs),
            api.grad(lambda a: a * api.grad(lambda b: a * b * b)(a))(1.5),
        )

    assert_close(ours.grad(f)(X, X), run(jax.grad(f), X, X))
    agree(recipe, X, real(2, 4))


@jax.custom_jvp
def steep(x, n):
    return jnp.sin(x) * n


steep.defjvp(lambda xs, ts: (steep(*xs), 3 * steep(xs[0] + 1, xs[1]) * ts[0]))


@jax.custom_vjp
def skewed(x):
    return x * x


skewed.defvjp(lambda x: (x * x, {"x": jnp.cos(x)}), lambda saved, dy: (saved["x"] * dy * 2,))

ERASED_BY_LOWERING = {
    "stop_gradient": lambda x: x * lax.stop_gradient(jnp.sin(x)) * x,
    "custom_jvp": lambda x: steep(steep(x, 1), 2),
    "library rules": lambda x: (
        jax.nn.relu(x - X[0]),
        jnp.logaddexp(x, 0),
        jax.nn.sigmoid(1000 * x),
    ),
    "remat": jax.checkpoint(lambda x: jnp.exp(x) * x),
    "solve": lambda x: jnp.linalg.solve(x.reshape(2, 2) + 2 * jnp.eye(2), x[:2]),
}


@pytest.mark.parametrize("name", ERASED_BY_LOWERING)
def test_rules_survive_lowering(name):
    assert_like_jax(ERASED_BY_LOWERING[name], (X,), twice=name == "custom_jvp")


@pytest.mark.parametrize("unroll", [1, 2])
def test_rules_inside_a_loop(unroll):
    """JAX itself forgets them there at second order, so it is given the loop written out."""
    looped = partial(lax.fori_loop, 0, 2, lambda i, v: steep(v, i + 1), unroll=unroll)
    got = run(ours.jacfwd(ours.grad(looped)), 0.3)
    assert_close(got, run(jax.jacfwd(jax.grad(ERASED_BY_LOWERING["custom_jvp"])), 0.3))


def test_a_function_with_rules_is_batched_without_a_loop():
    gradient = ours.grad(lambda x: ours.vmap(ours.grad(lambda v: jax.nn.softplus(v) ** 2))(x).sum())
    assert "while" not in jax.jit(gradient).lower(X).as_text()


def test_a_function_with_a_rule_in_ir_is_batched_with_it():
    ruled = from_text(
        """%r = call @ruled(%a) : (tensor<f64>) -> tensor<f64>
        // ---
        func.func private @ruled(%x: tensor<f64>) -> tensor<f64>
            attributes {enzyme.forward_rule = @rule} { return %x : tensor<f64> }
        func.func private @rule(%x: tensor<f64>, %dx: tensor<f64>) -> (tensor<f64>, tensor<f64>) {
          %dy = stablehlo.multiply %dx, %x : tensor<f64>
          return %x, %dy : tensor<f64>, tensor<f64>
        }""",
        X[0],
    )
    gradient = ours.grad(lambda x: ours.vmap(ruled)(x)[0].sum())
    assert "while" not in jax.jit(gradient).lower(X).as_text()
    assert_close(run(gradient, X), X)


def test_custom_vjp():
    def recipe(api, x, z):
        gradient = api.grad(lambda x: jnp.sin(api.vmap(skewed)(x)).sum())
        twice = api.grad(lambda x: gradient(x) @ x)
        return gradient(x), api.jacrev(skewed)(x), twice(x), api.vjp(skewed, z)[1](z)

    agree(recipe, X, cplx(2))


def test_dropout_draws_its_bits_once():
    def f(x, key):
        return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), jnp.sin(x), 0)

    key = jax.random.key(1, impl="rbg")
    text = jax.jit(ours.jacrev(f)).lower(X, key).as_text()
    assert text.count("stablehlo.rng_bit_generator") == 1
    agree(lambda api, x, key: api.jacrev(f)(x, key), real(8), key)


def test_reverse_through_a_loop_that_the_data_ends():
    def f(x, limit):
        step = lambda s: (s[0] + x[0] / 100, s[1] + jnp.sin(s[1] * x[1]) / 100)  # noqa: E731
        return lax.while_loop(lambda s: s[0] < limit, step, (0.0, x[1]))[1]

    mine, theirs = jax.jit(ours.grad(f)), jax.jit(jax.jacfwd(f))
    for iterations in (0, 1, 64, 65, 66, 5000):
        assert_close(
            mine(np.array([1, 0.3]), (iterations - 0.5) / 100),
            theirs(np.array([1, 0.3]), (iterations - 0.5) / 100),
        )


def test_nested_loops_and_branches():
    def f(x, n):
        def outer(v, i):
            inner = lambda v: lax.scan(lambda u, _: (jnp.sin(u) * x, None), v, length=2)[0]  # noqa: E731
            v = lax.cond(i % 2 == 0, inner, jnp.cos, v)
            return lax.fori_loop(0, i * n, lambda _, u: u * x + 0.1, v), None

        return lax.scan(outer, x, jnp.arange(3))[0]

    assert_close(run(ours.jacrev(f), X, 2), run(jax.jacfwd(f), X, 2))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_does_not_clear_the_adjoint_of_its_outputs(reverse):
    """XLA would copy it in each iteration. The outputs, the tape and the gradient are still
    written.
    """

    def f(xs):
        return (lax.scan(lambda c, x: (c * x, c), 1.0, xs, reverse=reverse)[1] ** 2).sum()

    assert jax.jit(ours.grad(f)).lower(X).as_text().count("dynamic_update_slice %") == 3
    agree(lambda api, xs: api.grad(f)(xs), X)


@pytest.mark.parametrize("row", [lambda i: i, lambda i: i + 2, lambda i: i - i])
@pytest.mark.parametrize("start", [jnp.sin, jnp.zeros_like])
def test_a_loop_that_overwrites_rows(row, start):
    def f(x):
        def step(i, ys):
            return lax.dynamic_update_slice(ys, x[:1] * i, [row(i)], allow_negative_indices=False)

        return lax.fori_loop(0, 4, step, start(x)) @ x

    agree(lambda api, x: api.grad(f)(x), X)


def test_mixed_precision():
    def f(x):
        half = x.astype(jnp.bfloat16)
        return jnp.tanh(jnp.dot(half, half, preferred_element_type=jnp.float32))

    x = X.astype(np.float32)
    assert_close(run(ours.grad(f), x), run(jax.grad(f), x), rtol=0.02)


def test_apply_passes():
    def f(x):
        return {"y": jnp.sin(x) * 1 + jnp.sin(x)}

    cleaned = ours.apply_passes(f, "inline,enzyme-hlo-opt")
    assert jax.jit(cleaned).lower(X).as_text().count("stablehlo.sine") == 1
    assert_close(run(ours.jacrev(cleaned), X), run(jax.jacrev(f), X))
    assert ours.apply_passes(lambda x: (x * x).sum(), "inline")(3.0).item() == 9
    with pytest.raises(Error, match="must keep @main"):
        ours.apply_passes(jnp.sin, "enzyme-wrap{infn=main argTys=enzyme_dup retTys=enzyme_dup}")(X)
    with pytest.raises(Error, match="unknown pass"):
        ours.apply_passes(f, "no-such-pass")(X)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: ours.grad(jnp.sin)(X), TypeError, "scalar-output"),
        (lambda: ours.grad(jnp.sum, has_aux=True)(X), TypeError, "two-element"),
        (lambda: ours.vmap(jnp.sin, out_axes=None)(X), ValueError, "out_axes"),
    ],
)
def test_refusal(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
