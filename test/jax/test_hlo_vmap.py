"""`vmap` means what that of JAX does: where lanes diverge, and with a named axis."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hlo_harness import assert_close, real, run
from jax import lax
from jax.experimental import io_callback

import enzyme_mlir.jax as ours
from enzyme_mlir.autodiff.batch.batch_mode import Batch

X = np.array([0.1, 0.6, 0.9, 0.35])
N = np.array([3, 0, 5, 1])


@pytest.fixture(autouse=True)
def looped(monkeypatch):
    """The names of the ops that ran lane by lane. A test that expects some must clear it."""
    found, fallback = [], Batch.lane_by_lane

    def record(driver, op):
        found.append(op.name)
        fallback(driver, op)

    monkeypatch.setattr(Batch, "lane_by_lane", record)
    yield found
    assert not found


def agree(recipe, *args):
    assert_close(run(partial(recipe, ours), *args), run(partial(recipe, jax), *args))


def grow(x, limit=3.0):
    return lax.while_loop(lambda v: v < limit, lambda v: v * (1 + x) + jnp.sin(v) / 4, x)


def divergent(x, n, table):
    def nested(i, v):
        return lax.cond(v > 0.7, lambda: v / grow(x, v + i), lambda: jax.nn.relu(v) + table[i])

    branches = [jnp.sin, grow, lambda v: jnp.linalg.det(v + table[:4].reshape(2, 2))]
    return (
        grow(x),
        lax.fori_loop(0, n, nested, x),
        lax.fori_loop(n, 4, lambda i, v: v * table[i] + 1j, 1j),
        lax.switch(n, branches, x),
        lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 2, ~s[1], 7.0), (0, True, 1.0)),
    )


def test_divergent_lanes_run_in_lockstep():
    def recipe(api, xs, ns, table):
        inner = api.vmap(divergent, (0, None, None))
        return (
            api.vmap(divergent, (0, 0, None))(xs, ns, table),
            api.vmap(inner, (None, 0, None))(xs, ns[:3], table),
            api.jvp(
                lambda *x: api.vmap(divergent, (0, 0, None))(x[0], ns, x[1])[:4], *[(xs, table)] * 2
            ),
        )

    agree(recipe, X, N, real(5))


def test_gradients_of_loops_that_differ_in_length():
    """JAX reverses none of them, and gives its forward derivatives."""

    def f(x, n, table):
        return sum(jnp.abs(y) for y in divergent(x, n, table)[:4])

    def recipe(api, gradient, xs, ns, table):
        def total(xs, table):
            return api.vmap(f, (0, 0, None))(xs, ns, table).sum()

        each = api.vmap(gradient(f, (0, 2)), (0, 0, None))
        return gradient(total, (0, 1))(xs, table), each(xs, ns, table)

    got = run(partial(recipe, ours, ours.grad), X, N, real(5))
    assert_close(got, run(partial(recipe, jax, jax.jacfwd), X, N, real(5)))


def test_lanes_share_one_schedule_of_checkpoints():
    def f(x, n):
        return lax.fori_loop(0, n, lambda i, v: v + jnp.cos(v * x + i) / 999, x)

    counts, gradient = np.array([9000, 0, 4100, 70]), ours.vmap(ours.grad(f))
    assert_close(run(gradient, X, counts), run(jax.vmap(jax.jacfwd(f)), X, counts))
    lines = jax.jit(gradient).lower(X, counts).as_text().splitlines()
    stacks = [x for x in lines if "x65x" in x or "<65x" in x]
    assert stacks
    assert not any("select" in x or "scatter" in x for x in stacks)


@jax.custom_vjp
def root(x, scale):
    return scale * jnp.sqrt(x)


def _root_backward(given, seed):
    def slopes(x, scale, seed):
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.stack([seed * scale / 2 / np.sqrt(x), seed * np.sqrt(x)], -1)

    like = jax.ShapeDtypeStruct((*seed.shape, 2), seed.dtype)
    both = jax.pure_callback(slopes, like, *given, seed, vmap_method="broadcast_all")
    return both[..., 0], both[..., 1]


root.defvjp(lambda *given: (root(*given), given), _root_backward)


def test_an_idle_lane_adds_no_nan_and_keeps_no_loop_going():
    def f(x, w):
        def shrink(step):
            return lax.while_loop(lambda v: v > 0, lambda v: step(v) - 0.75, x)

        return (
            lax.cond(x > 0.5, lambda: root(x - 0.5, w), lambda: x)
            + shrink(lambda v: w * jnp.sqrt(v))
            + shrink(lambda v: root(v, 0.9))
            + lax.cond(x > 0.5, lambda: grow(x - 0.5), lambda: x)
            + lax.cond(x > 1, lambda: grow(-w), lambda: x)
        )

    got = run(ours.grad(lambda xs, w: ours.vmap(f, (0, None))(xs, w).sum(), (0, 1)), X, 0.8)
    dx, dw = run(partial(lax.map, lambda x: ours.grad(f, (0, 1))(x, 0.8)), X)
    assert_close(got, (dx, dw.sum()))


def test_effects_act_in_idle_lanes():
    def recipe(api, xs, ns, w):
        def note(name, *values):
            jax.debug.callback(lambda *x: seen[api].append((name, *map(float, x))), *values)

        def f(x, n):
            lax.cond(x > 0.5, lambda: note("then", w), lambda: note("else"))
            lax.fori_loop(0, n, lambda i, _: (note("for", i), note("shared", w)), (None, None))
            return lax.while_loop(lambda v: v < 1, lambda v: (note("while", v), 2 * v)[1], x)

        return api.vmap(f)(xs, ns)

    seen = {ours: [], jax: []}
    agree(recipe, X, N, 2.0)
    jax.effects_barrier()
    assert sorted(seen[ours]) == sorted(seen[jax])


def test_io_happens_only_in_the_lanes_that_reach_it(looped):
    """JAX refuses this."""

    def f(x):
        lax.cond(
            x > 0.5, lambda: io_callback(lambda v: seen.append(float(v)), None, x), lambda: None
        )
        return x

    seen = []
    run(ours.vmap(f), X).block_until_ready()
    jax.effects_barrier()
    assert sorted(seen) == [0.6, 0.9]
    assert looped.pop() == "scf.if"


@jax.custom_jvp
def replicated(w):
    return w


replicated.defjvp(lambda ws, ts: (replicated(*ws), lax.pmean(*ts, "i")))


def collectives(x, w):
    lane, size = lax.axis_index("i"), lax.axis_size("i")
    rotated = lax.ppermute(x, "i", [(k, (k + 1) % size) for k in range(size)])
    centred = x - lax.pmean(x, "i")
    return (
        centred * lax.rsqrt(lax.pmean(centred**2, "i") + 1e-3) * replicated(w),
        rotated * lane + lax.psum(w, "i") + lax.pmax(lax.stop_gradient(x), "i"),
        lax.all_gather(w, "i") * lax.all_gather(x * x, "i"),
        lax.all_to_all(x * jnp.arange(size) + lane, "i", 0, 0) ** 2,
        lax.psum_scatter(x * jnp.arange(size), "i"),
        lax.scan(lambda v, _: (jnp.sin(lax.psum(v, "i") + lane), v), w, length=2)[1],
        lax.cond(x > 0.5, lambda: lax.psum(x * w, "i"), lambda: w * lax.axis_index("i")),
        jax.checkpoint(lambda: w * lax.axis_index("i"))(),
    )


def loss(x, w):
    return sum(jnp.sum(jnp.cos(y)) for y in collectives(x, w))


def test_named_axes():
    def recipe(api, xs, w):
        over = partial(api.vmap, in_axes=(0, None), axis_name="i")
        return (
            over(collectives)(xs, w),
            over(api.grad(loss, (0, 1)))(xs, w),
            api.grad(lambda *x: over(loss)(*x).sum(), (0, 1))(xs, w),
            jax.vmap(api.grad(loss, (0, 1)), None, axis_name="i", axis_size=2)(w, w),
        )

    agree(recipe, X, 0.8)


def test_nested_names_and_loops_that_lanes_agree_on():
    def f(x):
        both = lax.psum(x * lax.axis_index("j"), ("i", "j")) + lax.axis_index("i")
        settled = lax.while_loop(lambda v: lax.pmax(v, "j") < 3, lambda v: 2 * v, x)
        pulled = lax.while_loop(lambda v: v < 2, lambda v: v + lax.pmean(v, "i"), x)
        return both, settled, pulled, lax.fori_loop(0, lax.axis_index("j"), lambda k, v: v + k, 1)

    def recipe(api, xs):
        def nest(outer, inner):
            return outer.vmap(inner.vmap(f, axis_name="j"), 1, axis_name="i")(xs)

        return nest(api, api), nest(jax, api), nest(api, jax)

    agree(recipe, real(3, 2))


def test_which_results_have_lanes():
    def f(x, w):
        pair = jax.checkpoint(lambda a, b: lax.optimization_barrier((a, lax.psum(a * b, "i"))))
        step = jax.checkpoint(lambda s, _: (pair(*s), s[1]))
        (y, shared), history = lax.scan(step, (x, w), length=2)
        swapped = lax.cond(shared > 1, lambda: (y, w), lambda: (w, shared))
        return (y, swapped[0]), (shared, history, swapped[1], grow(lax.pmean(x, "i")))

    def recipe(api, xs, w):
        summed = api.vmap(jnp.sin, out_axes=None, sum_match=True)(xs)
        return api.vmap(f, (0, None), (0, None), "i")(xs, w), summed

    agree(recipe, X, 0.3)


def test_scans_stack_their_lanes_behind_time():
    def f(x):
        def outer(carry, row):
            return lax.scan(lambda v, y: (jnp.sin(v * y), v + y), carry, row, reverse=True)

        last, ys = lax.scan(outer, x, x * real(3, 5))
        return last + jnp.sum(ys * ys[::-1])

    def recipe(api, xs):
        return api.vmap(api.vmap(api.value_and_grad(f)))(xs)

    agree(recipe, real(2, 4))
    text = jax.jit(partial(recipe, ours)).lower(real(2, 4)).as_text()
    updates = [x for x in text.splitlines() if "dynamic_update_slice" in x and "x2x4xf64" in x]
    assert any(x.endswith("<3x5x2x4xf64>") for x in updates)


def test_mapped_starts_do_not_copy_a_shared_table():
    def recipe(api, table, ns):
        window = api.vmap(lambda n: lax.dynamic_slice(table, [2 * n - 1, n], [2, 3]))(ns)
        return window, api.vmap(partial(lax.dynamic_update_slice, table))(2 * window, [ns, ns])

    agree(recipe, real(7, 3), N)
    rows = jax.jit(ours.vmap(lambda table, n: table[n], (None, 0))).lower(real(7, 3), N)
    assert "4x7x3" not in rows.as_text()


@pytest.mark.parametrize("size", [0, 1])
def test_small_batches(size):
    def f(x, n):
        row = x * jnp.arange(4.0)
        picked = row[jnp.array([n, 0])], lax.dynamic_slice(row, [n], [2]), row.at[n].set(2)
        return picked, grow(x), jnp.convolve(row, row), lax.psum(x, "i"), lax.axis_index("i")

    agree(lambda api, *x: api.vmap(f, axis_name="i")(*x), X[:size], N[:size])
