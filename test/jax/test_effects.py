"""Prints, callbacks and checks act as under JAX's transforms: as often, and in the same order."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hlo_harness import assert_close, run
from jax import lax
from jax.experimental import checkify, io_callback

import enzyme_mlir.jax as ours
from enzyme_mlir import Error

X = np.array([0.3, 0.7])
_heard = []


def note(tag, x):
    _heard.append((tag, np.round(x, 9).tolist()))


def say(tag, x):
    jax.debug.callback(partial(note, tag), x, ordered=True)
    return x


def heard(function, *args):
    """Return the results of a call, and what it said."""
    _heard.clear()
    results = jax.block_until_ready(function(*args))
    jax.effects_barrier()
    return results, list(_heard)


def assert_same(got, want):
    assert got[1] == want[1]
    assert_close(got[0], want[0])


def agree(recipe, *args):
    assert_same(*(heard(run, partial(recipe, api), *args) for api in (ours, jax)))


@jax.custom_vjp
def tapped(x):
    return x


tapped.defvjp(lambda x: (say("forward", x), None), lambda _, seed: (say("backward", seed),))


@jax.custom_jvp
def doubled(x):
    return 2 * say("function", x)


doubled.defjvp(lambda xs, ts: (doubled(say("rule", *xs)), 2 * ts[0]))


def talkative(x):
    def step(c, k):
        c = lax.cond(k > 0, lambda c: jnp.sin(say("branch", c)), jnp.square, c)
        return jax.jit(lambda c: say("jit", c) * x)(c), None

    lax.while_loop(lambda i: say("test", i) < 1, lambda i: say("body", i) + 1, 0)
    return doubled(lax.scan(step, x, jnp.arange(2))[0]) * x


def test_ordered_effects_in_control_flow():
    agree(lambda api, x: (api.vmap(api.grad(talkative))(x), api.hessian(talkative)(x[0])), X)


def test_loops_carry_the_token():
    """A CPU would keep the order without it."""
    text = jax.jit(ours.vmap(talkative)).lower(X).as_text()
    loops = [line for line in text.splitlines() if "stablehlo.while" in line]
    assert loops
    assert all("!stablehlo.token" in line for line in loops)


def test_a_pullback_acts_at_each_call():
    def recipe(api, x):
        _, pullback = api.vjp(
            lambda v: lax.scan(lambda c, _: (tapped(c * v), c), v, length=2)[0], x
        )
        api.vjp(tapped, x)
        return pullback(say("between", 1.0)), pullback(2.0)

    agree(recipe, 0.5)


def test_two_kinds_of_ordered_effect_eagerly():
    def f(x):
        io_callback(partial(note, "io"), None, lax.stop_gradient(x), ordered=True)
        return say("print", x) ** 2

    slope, said = heard(ours.grad(f), 3.0)
    assert (slope, sorted(said)) == (6, [("io", 3), ("print", 3)])


def python_loop(test, body, state):
    while test(state):
        state = body(state)
    return state


def test_a_reversed_loop_acts_once_in_each_iteration():
    def f(loop, x, n):
        def body(v):
            return lax.fori_loop(0, n, lambda _, w: say("inner", w) * x, doubled(tapped(v)))

        return loop(lambda v: say("test", v) < 5, body, x)

    want = heard(jax.grad(partial(f, python_loop)), 1.1, 2)
    assert_same(heard(run, ours.grad(partial(f, lax.while_loop)), 1.1, 2), want)


def drawn():
    return io_callback(lambda: note("drawn", 0) or np.float64(1), jax.ShapeDtypeStruct((), float))


def test_what_cannot_be_silenced_never_runs_twice():
    def f(x):
        return lax.while_loop(lambda v: v < 3, lambda v: v * x + drawn(), x)

    with pytest.raises(Error, match="cannot repeat 'io_callback'") as caught:
        ours.grad(f)(1.1)
    assert caught.value.position[:2] == (__file__, drawn.__code__.co_firstlineno + 1)

    def recipe(api, x):
        pair = api.vmap(lambda v: (v * v * drawn(), v))
        return api.grad(lambda v: v * f(1.1))(x[0]), jax.grad(lambda v: pair(v)[0].sum())(x)

    agree(recipe, X)


def test_error_if_in_a_reversed_loop():
    def f(x):
        return lax.while_loop(lambda v: v < 5, lambda v: eqx.error_if(v, v == 4, "four") * x, x)

    slope = ours.grad(f)
    assert slope(3.0) == 6
    with pytest.raises(Exception, match="four"):
        jax.block_until_ready(slope(2.0))


def checked(x):
    def body(v):
        checkify.check(v != 4, "{} in step of {x}", v, x=x)
        lax.cond(v > 2, lambda: checkify.debug_check(v < 3, "large"), lambda: None)
        return say("step", v) * x

    checkify.check(x != 2.5, "outside")
    return lax.while_loop(lambda v: v < 5, body, x)


def test_the_first_failure_wins():
    slopes = jax.jit(checkify.checkify(ours.grad(checked)))
    value = jax.jit(checkify.checkify(lambda x: jax.jvp(checked, (x,), (1.0,))[1]))
    for x in (2.0, 2.5, 2.9, 3.5):
        ((error, got), said), ((expected, want), heard_from_jax) = heard(slopes, x), heard(value, x)
        assert error.get() == expected.get()
        assert_same((got, said), (want, heard_from_jax))


def positive(x):
    checkify.check(x > 0, "{} is not positive", x)
    checkify.debug_check(x > 9, "small")
    return x**3


def test_checks_under_vmap_and_a_further_derivative():
    def recipe(api, x):
        slope = checkify.checkify(api.grad(positive))
        again = api.grad(lambda v: slope(v)[::-1], has_aux=True)
        return checkify.checkify(api.vmap(api.grad(positive)))(x)[::-1], api.vmap(again)(x)

    for got, want in zip(*(run(partial(recipe, api), X - 0.5) for api in (ours, jax)), strict=True):
        assert_close(got[0], want[0])
        assert got[1].get() == want[1].get()


def test_checks_without_checkify():
    assert ours.grad(positive)(2.0) == 12
    with pytest.raises(checkify.JaxRuntimeError, match=r"-1\.0 is not positive"):
        ours.grad(positive)(-1.0)
    with pytest.raises(ValueError, match="not functionalized"):
        run(ours.grad(positive), 2.0)


def test_a_checkpoint_repeats_prints_but_no_io():
    block = jax.checkpoint(lambda x: jnp.sin(say("block", x * x)))
    agree(lambda api, x: api.grad(lambda v: tapped(block(v)))(x), 0.5)
    assert heard(run, ours.grad(jax.checkpoint(lambda x: x * x * drawn())), 2.0) == (
        4,
        [("drawn", 0)],
    )


def test_automatic_checks_repeat_nothing_and_see_what_a_rule_closes_over():
    def f(x, k):
        scaled = jax.custom_vjp(lambda v: say("function", v))
        scaled.defvjp(lambda v: (say("forward", v), None), lambda _, g: (say("seed", g) / k,))
        return scaled(x)

    (error, _), said = heard(run, checkify.checkify(ours.grad(f), checkify.all_checks), 3.0, 0.0)
    assert (error.get(), said) == ("division by zero", [("forward", 3), ("seed", 1)])


def test_automatic_checks_in_loops_that_jax_cannot_reverse():
    def f(x, i):
        return lax.while_loop(lambda v: v < 3, lambda v: 2 * v + jnp.arange(3.0)[i], x)

    slopes = checkify.checkify(ours.vmap(ours.grad(f)), checkify.index_checks)
    assert "index 5 is out of bounds" in run(slopes, X, np.array([1, 5]))[0].get()


def counting(ref, x):
    def step(c, _):
        ref[...] += lax.stop_gradient(c)
        return c * x * ref[...], None

    return lax.scan(step, x, length=2)[0]


def accumulating(ref, x):
    ref[...] += jnp.sin(x) * ref[...]
    return ref[...] * x


def test_refs_from_outside():
    def recipe(api, x):
        one, row, tangent = jax.new_ref(1.0), jax.new_ref(x), jax.new_ref(2.0)
        return (
            api.grad(lambda v: (counting(one, v), v), has_aux=True)(x[0]),
            api.vmap(api.grad(counting, 1))(row, x),
            api.jvp(accumulating, (one, x[0]), (tangent, 1.0)),
            jax.grad(lambda v: api.vmap(accumulating)(jax.new_ref(v), v).sum())(x),
            [ref[...] for ref in (one, row, tangent)],
        )

    agree(recipe, X)


def test_a_ref_reaches_an_opaque_equation():
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("i",))
    mapped = jax.shard_map(accumulating, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    got = run(lambda x: ours.jvp(lambda v: mapped(jax.new_ref(v), v), (x,), (x,)), X)
    assert_close(got, jax.jvp(lambda v: (v + jnp.sin(v) * v) * v, (X,), (X,)))
    shared = jax.new_ref(1.0)
    assert_close(run(ours.vmap(partial(stashed, shared)), X), X)


@jax.custom_vjp
def stashed(ref, x):
    return x


def stash(ref, seed):
    ref[...] = 10 * ref[...] + seed
    return None, seed


stashed.defvjp(lambda ref, x: (x, ref), stash)


def test_a_backward_rule_writes_to_a_ref():
    def recipe(api, x):
        passed, captured = jax.new_ref(1.0), jax.new_ref(1.0)
        closing = jax.custom_vjp(lambda v: v)
        closing.defvjp(lambda v: (v, None), lambda _, seed: stash(captured, seed)[1:])

        def f(v):
            return closing(lax.scan(lambda c, _: (stashed(passed, c * v), None), v, length=2)[0])

        _, pullback = api.vjp(f, x)
        return passed[...], pullback(1.0), pullback(2.0), passed[...], captured[...]

    agree(recipe, 0.5)
    with pytest.raises(Error, match="only use a whole Ref from outside"):
        ours.grad(lambda x: stashed(jax.new_ref(0.0), x))(1.0)
