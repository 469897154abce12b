"""Loops keep their shape through our transforms: counted, and unrolled at the very end."""

import re

import jax
import jax.numpy as jnp
import pytest
from hlo_harness import QUICK, assert_close, real, run
from jax import lax

import enzyme_mlir.jax as ours

XS = real(7, 3)


def agree(recipe, *args):
    assert_close(*(run(lambda *x, api=api: recipe(api, *x), *args) for api in (ours, jax)))


def recurrence(xs, **options):
    def step(h, x):
        h = jnp.sin(h * x + 1)
        return h, h * h

    h, ys = lax.scan(step, xs[0], xs, **options)
    return jnp.sum(h) + jnp.sum(jnp.cos(ys) * xs)


def test_unrolled_scans():
    def f(xs):
        options = [(2, False), (3, True), (4, False), (True, True), (9, False)]
        return sum(recurrence(xs, unroll=by, reverse=back) for by, back in options)

    agree(lambda api, xs: api.jvp(api.value_and_grad(f), (xs,), (xs,)), XS)


@pytest.mark.parametrize(("unroll", "loops", "sines"), [(2, 2, 3), (True, 0, 7)])
def test_both_sweeps_are_unrolled(unroll, loops, sines):
    text = jax.jit(ours.grad(lambda xs: recurrence(xs, unroll=unroll))).lower(XS).as_text()
    assert text.count("stablehlo.while") == loops
    assert sum("stablehlo.cosine" in x and "<3xf64>" in x for x in text.splitlines()) == sines


def test_a_carry_varies_in_every_iteration():
    doubled = jax.custom_jvp(lambda x: x)
    doubled.defjvp(lambda xs, ts: (2 * xs[0], ts[0]))

    def f(x):
        def step(carry, _):
            return doubled(carry) * x, None

        options = [(1, 1), (1, 4), (2, True), (5, 2)]
        return sum(lax.scan(step, 1.0, length=n, unroll=by)[0] for n, by in options)

    agree(lambda api, x: (api.jvp(f, (x,), (x,)), api.value_and_grad(f)(x)), 0.7)


def test_counters():
    """Each of these has a tape of one entry for each iteration, and so two loops."""
    loops = [
        (jnp.int32(9), lambda i: i > 2, lambda i: i - 2),
        (jnp.uint8(250), lambda i: i <= 254, lambda i: i + 1),
        (jnp.uint32(4), lambda i: i != 0, lambda i: i - 1),
        (jnp.int8(-100), lambda i: jnp.greater_equal(50, i), lambda i: i + 75 - 25),
    ]

    def f(x, is_traced):
        for first, test, advance in loops:
            state = first.dtype.type(first), x

            def body(state, advance=advance):
                return advance(state[0]), jnp.sin(state[1] + state[0] / 64)

            if is_traced:
                state = lax.while_loop(lambda s, test=test: test(s[0]), body, state)
            while not is_traced and test(state[0]):
                state = body(state)
            x = state[1] * (1 + state[0] / 512)
        return x

    loops = [(jax.device_get(first)[()], *rest) for first, *rest in loops]
    gradient = ours.grad(lambda x: f(x, True))
    assert jax.jit(gradient).lower(0.5).as_text().count("stablehlo.while") == 2 * len(loops)
    assert_close(run(gradient, 0.5), jax.grad(f)(0.5, False), 1e-6)


def test_invariants_leave_the_loop():
    """But not those whose adjoints must not be summed first."""
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, seed: (jnp.clip(seed, -0.01, 0.01),))

    def f(w):
        def step(h, x):
            return jnp.sin(h * jax.nn.softplus(w) + x * jnp.exp(w.sum() / 9) + clipped(w)), None

        return lax.scan(step, w, XS)[0].sum()

    def rounded(w):
        return lax.scan(lambda c, _: (c, w.astype(jnp.bfloat16)), 0, length=600)[1].sum(dtype=float)

    agree(lambda api, w: (api.grad(f)(w), api.grad(rounded)(w)), XS[0])
    text = jax.jit(ours.grad(f)).lower(XS[0]).as_text()
    bodies = re.findall(r"^    \} do \{.*?^    \}", text, re.DOTALL | re.MULTILINE)
    assert [body.count("exponential") for body in bodies] == [0, 0]


def test_a_long_while_loop():
    """Its length is below one stretch, between two, and beyond what the checkpoints can hold."""

    def f(x, n):
        state = lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * x), (0.0, 1.0))
        return state[1]

    gradient, x = jax.jit(ours.grad(f), compiler_options=QUICK), 1.0001
    for n in (0.0, 1.0, 63.0, 64.0, 65.0, 200.0, 9001.0):
        assert gradient(x, n) == pytest.approx(n * x ** (n - 1), 1e-10)
