"""Outside `jit`, a function is compiled once for each shape, and no result is ever stale."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hlo_harness import assert_close, real
from jax import lax

import enzyme_mlir.jax as ours

X = real(3)


@pytest.fixture
def compilations():
    found = []

    def listen(event, *_, **__):
        found.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield found
    jax.monitoring.unregister_event_duration_listener(listen)


def test_later_calls_compile_nothing(compilations):
    seen = []

    reversed_by = jax.custom_vjp(lambda rate, x: x, nondiff_argnums=(0,))
    reversed_by.defvjp(lambda rate, x: (x, None), lambda rate, _, seed: (-rate * seed,))

    def loss(x, rate, row, data):
        x = jax.checkpoint(lambda v: v * rate)(reversed_by(rate, x))
        jax.debug.callback(lambda value: seen.append(value), x[0])
        y = lax.scan(lambda c, v: (jnp.sin(c) * v, None), jnp.take(x, row) * rate, data)[0]
        return jax.nn.softplus(y) + jax.nn.relu(x) @ data

    def all_of(api, step):
        given = X + step, 0.5 + step, step, X * step
        mapped = api.vmap(jax.nn.relu)(jnp.asarray(X - step))
        return api.grad(loss)(*given), api.hessian(loss)(*given), mapped

    all_of(ours, 0)
    compilations.clear()
    got = [all_of(ours, step) for step in (1, 2)]
    assert not compilations
    jax.effects_barrier()
    assert len(seen) == 6
    assert_close(got[1], jax.jit(lambda: all_of(jax, 2))())


def test_what_python_computes_is_never_stale():
    state = {"number": 1.0, "table": np.ones(3), "power": 2, "slope": 1.0, "curve": 1.0}

    @jax.custom_jvp
    def inner(x):
        return x

    @jax.custom_jvp
    def outer(x):
        return x

    inner.defjvp(lambda xs, ts: (inner(*xs), state["curve"] * ts[0]))
    outer.defjvp(lambda xs, ts: (outer(*xs), state["slope"] * inner(*xs) * ts[0]))

    def f(x):
        looped = lax.fori_loop(0, 2, lambda _, v: v * state["table"] * state["number"], x)
        return outer(looped ** state["power"]).sum()

    def check():
        number, table, power, slope, curve = state.values()
        scale = (table * number) ** (2 * power)
        first, second = scale * power * X ** (power - 1), scale * power * (power - 1)
        second = curve * first**2 + scale * X**power * second * X ** (power - 2)
        assert_close(ours.grad(f)(X), slope * scale * X**power * first)
        assert_close(jnp.diag(ours.hessian(f)(X)), slope * second)

    check()
    for name in state:
        state[name] += 1
        check()


def test_a_callback_is_that_of_this_call():
    def count():
        calls = 0

        def note():
            nonlocal calls
            calls += 1

        ours.grad(lambda x: jax.debug.callback(note) or x)(1.0)
        jax.effects_barrier()
        return calls

    assert [count(), count()] == [1, 1]


def test_the_caches_keep_no_arguments():
    x, data = jnp.asarray(X + 1), jnp.asarray(X + 2)
    ours.grad(lambda v: jax.nn.relu(v) @ data)(x)  # noqa: F821
    alive = weakref.ref(x), weakref.ref(data)
    del x, data
    gc.collect()
    assert [x() for x in alive] == [None, None]


def test_a_pullback_owns_the_numpy_arrays_that_it_needs():
    buffer = np.ones(3)
    _, pullback = ours.vjp(lambda x: x * jnp.array(buffer), X)
    buffer[:] = 4
    assert_close(pullback(X), (X,))


def test_a_rule_keeps_only_what_the_first_call_closed_over():
    def closed_over():
        scale, f = jnp.asarray(X + 1), jax.custom_vjp(lambda x: x)
        f.defvjp(lambda x: (x, None), lambda _, seed: (scale * seed,))
        ours.grad(lambda x: f(x).sum())(X)
        return weakref.ref(scale)

    _, second = closed_over(), closed_over()
    gc.collect()
    assert second() is None


def test_the_debugging_options_of_jax():
    with jax.debug_nans(True):
        assert ours.grad(jnp.sqrt)(4.0) == 0.25
        with pytest.raises(FloatingPointError, match="encountered in log"):
            ours.grad(lambda x: lax.log(-x))(1.0)
    with jax.debug_key_reuse(True):
        noisy = jax.jit(ours.grad(lambda x, key: x * jax.random.normal(key)))
        assert_close(noisy(1.0, jax.random.key(0)), jax.random.normal(jax.random.key(0)))


def test_an_error_about_a_tracer_names_the_function():
    def branching(x):
        return x if x > 0 else -x

    with pytest.raises(jax.errors.TracerBoolConversionError, match="function branching at"):
        ours.grad(branching)(1.0)


def test_threads():
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda n: ours.grad(lambda x: jax.nn.relu(x) ** n)(2.0), [2, 3] * 3)
    assert list(found) == [4, 12] * 3
