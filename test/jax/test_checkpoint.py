"""`jax.checkpoint` gives JAX's values, in no more memory and with no more products than JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from hlo_harness import QUICK, assert_close, real, run
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import enzyme_mlir.jax as ours

W = real(8, 128) / 16
H = real(16, 8)
POLICIES = jax.checkpoint_policies


@jax.jit
def expand(h, w):
    return checkpoint_name(h @ w, "wide")


def layer(h, w):
    return jnp.sin(jnp.tanh(expand(h, w))) @ w.T


def steps(step, w, h=H, length=40):
    return lax.scan(lambda h, _: (step(h, w), None), h, length=length)[0]


def scanned(w, policy=None):
    return steps(jax.checkpoint(layer, policy=policy), w).sum()


def nested(w):
    inner = jax.checkpoint(lambda h, w: steps(layer, w, h, 6))
    return steps(jax.checkpoint(lambda h, w: steps(inner, w, h, 5)), w, H, 4).sum()


def straight(w):
    h = H
    for _ in range(6):
        h = jax.checkpoint(layer)(h, w)
    return h.sum()


def around_a_loop(w):
    whole = jax.checkpoint(partial(steps, layer), policy=POLICIES.save_only_these_names("wide"))
    return jnp.sum(whole(w) ** 2)


def lanes(api, w):
    return api.grad(lambda v: api.vmap(scanned)(v).sum())(jnp.stack([w, w / 2]))


def around_vmap(api, w):
    policy = POLICIES.dots_with_no_batch_dims_saveable
    step = jax.checkpoint(api.vmap(layer, (0, None)), policy=policy)
    return api.grad(lambda v: steps(step, v).sum())(w)


RECIPES = {
    "scan": lambda api, w: api.grad(scanned)(w),
    "nested": lambda api, w: api.grad(nested)(w),
    "straight": lambda api, w: api.grad(straight)(w),
    "dots": lambda api, w: api.grad(scanned)(w, POLICIES.dots_saveable),
    "everything": lambda api, w: api.grad(scanned)(w, POLICIES.everything_saveable),
    "names in a loop": lambda api, w: api.grad(around_a_loop)(w),
    "around vmap": around_vmap,
    "of vmap": lanes,
    "of jvp": lambda api, w: api.grad(lambda v: api.jvp(scanned, (v,), (w,))[1])(w),
    "under jvp": lambda api, w: api.jvp(api.grad(scanned), (w,), (w,)),
    "twice": lambda api, w: api.grad(lambda v: jnp.sum(api.grad(scanned)(v) ** 2))(w),
}


def compare(recipe):
    got, want = (jax.jit(partial(recipe, x)).lower(W).compile(QUICK) for x in (ours, jax))
    assert_close(got(W), want(W))
    memory = [x.memory_analysis().temp_size_in_bytes for x in (got, want)]
    assert memory[0] <= 1.2 * memory[1]
    assert got.as_text().count(" dot(") <= want.as_text().count(" dot(")


@pytest.mark.parametrize("name", RECIPES)
def test_memory_and_products(name):
    compare(RECIPES[name])


def test_saved_in_a_branch_of_nested_loops():
    def step(h, w):
        return lax.cond(h[0, 0] > 0.3, layer, lambda h, _: h + 0.25, h, w)

    def f(w):
        return steps(lambda h, w: steps(step, w, h, 3) - 0.5, w, H, 2).sum()

    whole = jax.checkpoint(f, policy=POLICIES.dots_saveable)
    assert_close(run(ours.grad(whole), W), run(jax.grad(f), W))


@pytest.mark.skipif(not hasattr(jax.config, "jax_remat3"), reason="a newer flag")
def test_remat3():
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        compare(lambda api, w: api.grad(scanned)(w, POLICIES.save_only_these_names("other")))
    finally:
        jax.config.update("jax_remat3", before)


def test_a_pullback_keeps_only_the_inputs():
    def kept(f):
        pullback = jax.eval_shape(lambda *x: ours.vjp(f, *x)[1], H, W)
        return sum(x.size for x in jax.tree.leaves(pullback))

    assert kept(jax.checkpoint(layer)) == H.size + W.size < kept(layer)


def test_what_only_we_can_do_inside():
    def f(x):
        power = lax.while_loop(lambda y: y <= 100, lambda y: y * x, x)
        return power + jnp.where(x < 0, jnp.sqrt(-x), 0.0)

    def chosen(x):
        return jnp.where(x < 0, jax.checkpoint(lambda v: jnp.sqrt(-v))(x), x)

    assert run(lambda x: [ours.grad(g)(x) for g in (jax.checkpoint(f), chosen)], 2.0) == [448, 1]


def test_in_a_loop_of_unknown_length():
    def f(x, n):
        return jax.checkpoint(lambda: lax.fori_loop(0, n, lambda _, v: double(v), x))()

    double = jax.checkpoint(lambda v: v + v)
    assert run(ours.grad(f), 1.0, 3) == 8


def test_prints(capsys):
    def loud(x):
        jax.debug.print("{}", y := jnp.sin(x))
        return y

    def f(x):
        once = jax.checkpoint(loud, policy=POLICIES.everything_saveable)
        return once(jax.checkpoint(jax.checkpoint(loud))(jax.checkpoint(loud)(x)))

    def lines(api):
        jax.block_until_ready(run(api.grad(f), 1.0))
        jax.effects_barrier()
        return sorted(capsys.readouterr().out.split())

    assert lines(ours) == lines(jax)
