"""The checks of test_hlo_sharding.py, on four devices. With an address and a rank, it has two."""

import hashlib
import re
import sys
from collections import Counter
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hlo_harness import QUICK, assert_close, real, run
from jax import NamedSharding, P, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType

import enzyme_mlir.jax as ours
from enzyme_mlir.errors import Error

if sys.argv[1:]:
    ADDRESS, RANK = sys.argv[1:]
    jax.distributed.initialize(ADDRESS, 2, int(RANK), coordinator_bind_address=ADDRESS)

LINE = jax.make_mesh((4,), ("i",), (AxisType.Auto,))
GRID = jax.make_mesh((2, 2), ("i", "j"), (AxisType.Auto,) * 2)
TYPED = jax.make_mesh((4,), ("i",), (AxisType.Explicit,))
ROWS, WHOLE, RING = P("i"), P(), [(i, (i + 1) % 4) for i in range(4)]
W, X = real(4, 4), real(8, 4)
COLLECTIVE = r" (all-reduce|all-gather|reduce-scatter|collective-permute|all-to-all)\("


def manual(body, out=ROWS, given=(WHOLE, ROWS), mesh=LINE, **options):
    return jax.shard_map(body, mesh=mesh, in_specs=given, out_specs=out, **options)


def placed(array, spec, mesh=LINE):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)


def compiled(function, args):
    traced = jax.jit(function).trace(*args)
    lowered = traced.lower()
    executable = lowered.compile(QUICK)
    kinds = [(x.shape, x.sharding.spec, x.mat) for x in traced.jaxpr.out_avals]
    counts = Counter(re.findall(COLLECTIVE, executable.as_text()))
    return jax.tree.leaves(executable(*args)), kinds, counts, lowered.as_text()


def agree(recipe, function, args=(W, X), twin=None, mesh=None, extra=0):
    """Compare values, shardings, types and collectives. Return our StableHLO."""
    with jax.set_mesh(mesh) if mesh else nullcontext():
        got, kinds, counts, text = compiled(recipe(ours, function), args)
        want, their_kinds, their_counts, _ = compiled(recipe(jax, twin or function), args)
    assert kinds == their_kinds
    assert counts <= their_counts + Counter({"all-reduce": extra}), (counts, their_counts)
    for x, y in zip(got, want, strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)
        for a, b in zip(x.addressable_shards, y.addressable_shards, strict=True):
            np.testing.assert_allclose(a.data, b.data, rtol=1e-9, atol=1e-12, equal_nan=False)
    return text


def total(function):
    return lambda *args: jnp.sin(function(*args)).sum()


def gradient(api, function):
    return api.value_and_grad(total(function), (0, 1))


def hessian(api, function):
    return api.hessian(total(function))


def tangent(api, function):
    return lambda *args: api.jvp(function, args, args)


def batch(api, function):
    return lambda w, x: api.vmap(function, (0, None))(jnp.stack([w, 2 * w, w * w]), x)


def inside(api, loss):
    return manual(api.value_and_grad(loss, (0, 1)), (WHOLE, (WHOLE, ROWS)))


def layers(w, x):
    return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x @ w, length=3)[0]


def mean_loss(w, x):
    return lax.pmean(jnp.logaddexp(layers(w, x + lax.ppermute(x, "i", RING)), w[0]).sum(), "i")


def every_collective(w, x):
    y = jnp.tanh(x @ lax.all_gather(w, "i", tiled=True)) * (1 + lax.axis_index("i"))
    y -= lax.pmax(lax.stop_gradient(y.max()), "i")
    z = lax.psum_scatter(jnp.sin(y), "i", scatter_dimension=1, tiled=True)
    return lax.all_to_all(y * lax.ppermute(z, "i", RING), "i", 1, 0, tiled=True), jnp.exp(z)


def shard_map_inside():
    for check in (True, False):
        both = manual(every_collective, given=(ROWS, ROWS), check_vma=check)
        agree(gradient, lambda w, x, both=both: both(w, x)[0])
    halves = manual(lambda w, x: lax.psum(x @ w, "j") ** 2, ROWS, (P("j"), P("i", "j")), GRID)
    agree(hessian, halves)
    summed = manual(
        lambda w, x: lax.psum(jnp.sin(x @ w), "j"),
        WHOLE,
        (P(None, "j"), WHOLE),
        None,
        axis_names={"j"},
    )
    nested = manual(summed, mesh=None, axis_names={"i"})
    agree(tangent, nested, mesh=GRID)
    # JAX cannot lower this gradient.
    with jax.set_mesh(GRID):
        got = run(gradient(ours, nested), W, X)
    flat = gradient(jax, lambda w, x: jnp.sin(x @ w).reshape(8, 2, 2).sum(1))
    assert_close(got, run(flat, W, X))
    agree(batch, manual(layers))
    step = manual(lambda w, x: jnp.tanh(x @ w))
    agree(gradient, lambda w, x: lax.cond(w[0, 0] > 0, step, lambda _, x: x, w, x))


def discarded_across_the_boundary():
    def root(_, x):
        return jnp.sqrt(x - 0.5)

    def chosen(x, y):
        return jnp.where(x > 0.5, y, 0)

    def function(w, x):
        late = manual(ours.vmap(chosen), given=(ROWS, ROWS))(x, root(w, x))
        return chosen(x, manual(root)(w, x)) + late * w[0]

    safe = manual(lambda w, x: chosen(x, root(w, jnp.where(x > 0.5, x, 1))) * (1 + w[0]))
    agree(gradient, function, twin=safe)
    holed, product = np.where(np.arange(8)[:, None] == 2, np.nan, X), manual(lambda w, x: x @ w)
    masked = lambda w, x: chosen(x, product(w, x))  # noqa: E731
    agree(gradient, masked, (W, holed), lambda w, x: masked(w, jnp.where(x > 0, x, 0)))


def devices_that_part_ways():
    def step(w, y):
        return jnp.logaddexp(y * jnp.exp(w[0, 0]), w[0, 1])

    def loop(w, x):
        return lax.while_loop(lambda y: y.sum() < 50, partial(step, w), x)

    def masked(w, x):
        return lax.fori_loop(0, 20, lambda _, y: jnp.where(y.sum() < 50, step(w, y), y), x)

    agree(gradient, manual(loop), (W, X * np.arange(8)[:, None]), manual(masked))
    first = manual(lambda w, x: lax.cond(lax.axis_index("i") == 0, lambda: x @ w, lambda: x))
    agree(gradient, first, twin=manual(lambda w, x: jnp.where(lax.axis_index("i") == 0, x @ w, x)))
    mistyped = manual(lambda w, x: lax.while_loop(lambda y: y[0] < x[0, 0], jnp.exp, w[0]))
    with pytest.raises(Error, match=r"sharded_programs.py.*'while_loop'.*pcast"):
        gradient(ours, mistyped)(W, X)


def automatic_sharding():
    rows, args = NamedSharding(LINE, ROWS), (placed(W, WHOLE), placed(X, ROWS))
    agree(gradient, lambda w, x: jnp.tanh(lax.with_sharding_constraint(x @ w, rows)))
    agree(gradient, jax.jit(layers, out_shardings=rows))
    # The repair of a product that holds NaN has a sum, which runs only then.
    agree(gradient, lambda w, x: jnp.where(x > 0.5, jnp.log(x @ w), 0), args, extra=1)
    sine = custom_partitioning(lambda x: jnp.sin(x))
    sine.def_partition(
        lambda mesh, _, result: (mesh, jnp.sin, result.sharding, (result.sharding,)),
        sharding_rule="i j -> i j",
    )
    agree(gradient, lambda w, x: sine(lax.stop_gradient(x)) @ w, args)


def explicit_sharding():
    x = placed(X, ROWS, TYPED)
    agree(gradient, layers, (placed(W, WHOLE, TYPED), x), mesh=TYPED)
    reduced = jax.device_put(W, NamedSharding(TYPED, P(reduced={"i"})))
    agree(gradient, lambda w, x: jnp.tanh(x @ w) @ w, (reduced, x), mesh=TYPED)
    with jax.set_mesh(TYPED):
        _, pullback = ours.vjp(layers, placed(W, WHOLE, TYPED), x)
    large = [x for x in jax.tree.leaves(pullback) if x.size > W.size]
    assert large and all(x.addressable_shards[0].data.size == x.size // 4 for x in large)
    assert max(x.size for x in large) == 3 * X.size


def training_steps():
    """Return a digest of the programs."""
    args = placed(W, WHOLE), placed(X, ROWS)
    # JAX sums the gradient of `w` in every iteration, and we do in one more op after the loop.
    texts = [
        agree(inside, mean_loss, args, extra=1),
        agree(gradient, manual(mean_loss, WHOLE), args, extra=1),
    ]
    return hashlib.sha256("".join(texts).encode()).hexdigest()


if sys.argv[1:]:
    print(training_steps())
else:
    shard_map_inside()
    discarded_across_the_boundary()
    devices_that_part_ways()
    automatic_sharding()
    explicit_sharding()
    print("agreed")
