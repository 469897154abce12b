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

X = jnp.asarray(real(3))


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

    def loss(x, rate, row, data):
        jax.debug.callback(lambda value: seen.append(value), x[0])
        y = lax.scan(lambda c, v: (jnp.sin(c) * v, None), jnp.take(x, row) * rate, data)[0]
        return jax.nn.softplus(y) + jax.nn.relu(x) @ data

    def all_of(api, step):
        given = X + step, 0.5 + step, step, X * step
        return api.grad(loss)(*given), api.hessian(loss)(*given), api.vmap(jax.nn.relu)(X - step)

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
    x, data = X + 1, X + 2
    ours.grad(lambda v: jax.nn.relu(v) @ data)(x)  # noqa: F821
    alive = weakref.ref(x), weakref.ref(data)
    del x, data
    gc.collect()
    assert [x() for x in alive] == [None, None]


def test_threads():
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda n: ours.grad(lambda x: jax.nn.relu(x) ** n)(2.0), [2, 3] * 3)
    assert list(found) == [4, 12] * 3
