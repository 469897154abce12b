"""Each kernel's values, tangents and gradients, over seeded random shapes and options.

Set NN_SEEDS to try more seeds.
"""

import os

import numpy as np
import pytest
from nn_support import WIDTH, assert_agrees

import enzyme_mlir
from enzyme_mlir import nn

jnp = pytest.importorskip("jax.numpy")
lax = pytest.importorskip("jax.lax")

ROUNDS = int(os.environ.get("NN_SEEDS", 1))


def width_of(seed):
    return WIDTH if seed % 2 else 1


def maybe_dynamic(rng, shape, axes):
    return [None if k in axes and rng.random() < 0.5 else x for k, x in enumerate(shape)]


def random_windows(rng, rank, *, pads_fit):
    """Return the extents of an image, a window, and the options of its slide."""
    window = rng.integers(1, 4, rank) + (rank == 1)
    stride, dilation = rng.integers(1, 4, rank), rng.integers(1, 3, rank)
    padding = [tuple(rng.integers(0, k if pads_fit else 4, 2).tolist()) for k in window]
    space = (window - 1) * dilation + rng.integers(2, 5, rank)
    slide = {"stride": stride.tolist(), "padding": padding, "dilation": dilation.tolist()}
    return space.tolist(), window.tolist(), slide


@pytest.mark.parametrize("seed", range(3 * ROUNDS))
def test_conv(seed, monkeypatch):
    if seed % 2 == 0:  # These images then count as large.
        monkeypatch.setattr(nn.convolution_loops, "_GROUP_WINDOWS", 1)
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    space, taps, slide = random_windows(rng, rank, pads_fit=False)
    # Each of these picks other loops: unit strides, long rows, and few channels in a group.
    if seed % 5 in (0, 4):
        slide["stride"] = [1] * rank
        slide["padding"] = [tuple(rng.integers(0, k, 2).tolist()) for k in taps]
    if seed % 4 == 0:
        space[-1] += 40
    inputs, outputs = [(3, 5), (1, 2), (2, 4), (2, 1), (1, 6), (3, 4)][seed % 6]
    groups, flipped = int(rng.integers(1, 4)), seed % 4 < 2
    alpha, beta = [(1, 0), (1, 0), (-0.5, 1), (3, 0.25)][rng.integers(4)]
    x = rng.standard_normal((rng.choice([1, 2, 11]), groups * inputs, *space))
    w = rng.standard_normal((groups * outputs, inputs, *taps))
    options = {"groups": groups, "flipped": flipped, "alpha": alpha, "beta": beta, **slide}
    kernel = nn.conv("f", maybe_dynamic(rng, x.shape, [0]), w.shape, dtype="f64", **options)

    def reference(y, x, w):
        w = w if flipped else jnp.flip(w, range(2, w.ndim))
        stride, padding, dilation = slide.values()
        found = lax.conv_general_dilated(x, w, stride, padding, None, dilation, None, groups)
        return alpha * found + beta * y

    y = rng.standard_normal((len(x), *kernel.shape[1:]))
    assert_agrees(kernel, reference, [y, x, w], width=width_of(seed))


def unfold(x, window, slide, filler):
    """Stack the taps of all windows on a new first axis."""
    x = jnp.pad(x, [(0, 0), (0, 0), *slide["padding"]], constant_values=filler)
    steps = list(zip(x.shape[2:], window, slide["stride"], slide["dilation"], strict=True))

    def cells(tap):
        pairs = zip(tap, steps, strict=True)
        return x[..., *(slice(t * d, n - (k - 1 - t) * d, s) for t, (n, k, s, d) in pairs)]

    return jnp.stack([cells(tap) for tap in np.ndindex(*window)])


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize(("kind", "first"), [("max", 1), ("mean", 0), ("mean", 2), ("lp", 1)])
def test_pool(kind, first, seed):
    seed += first
    rng = np.random.default_rng([seed, len(kind)])
    space, window, slide = random_windows(rng, seed % 3 + 1, pads_fit=True)
    x = rng.standard_normal((2, 3, *space))
    p, count_padding = [2, 3.5, 1][seed % 3], seed % 3 == 2
    extra = {"max": {}, "mean": {"count_padding": count_padding}, "lp": {"p": p}}[kind]
    emit = getattr(nn, f"{kind}_pool")
    kernel = emit("f", maybe_dynamic(rng, x.shape, [0]), window, dtype="f64", **slide, **extra)

    def reference(y, x):
        if kind == "max":
            return unfold(x, window, slide, -np.inf).max(0)
        if kind == "lp":
            return unfold(abs(x) ** p, window, slide, 0).sum(0) ** (1 / p)
        counts = unfold(jnp.ones_like(x), window, slide, int(count_padding)).sum(0)
        return unfold(x, window, slide, 0).sum(0) / counts

    y = rng.standard_normal((len(x), *kernel.shape[1:]))
    assert_agrees(kernel, reference, [y, x], width=width_of(seed))


def random_lookup(rng):
    """Return a table, its indices with repeats, the rows that they address, and the options."""
    depth, dtype = int(rng.integers(1, 3)), rng.choice(["i32", "i64", "index"]).item()
    table = rng.standard_normal(rng.integers(2, 4, depth + rng.integers(3)))
    count = [(9,), (2, 5)][rng.integers(2)]
    where = tuple(rng.integers(0, extent, count) for extent in table.shape[:depth])
    indices = np.stack(where, -1) if depth > 1 else where[0]
    indices = indices.astype(np.int32 if dtype == "i32" else np.int64)
    shapes = maybe_dynamic(rng, table.shape, range(4)), maybe_dynamic(rng, indices.shape, [0])
    return table, indices, where, shapes, {"dtype": "f64", "index_dtype": dtype, "depth": depth}


@pytest.mark.parametrize("seed", range(1, 1 + ROUNDS))
def test_gather(seed):
    rng = np.random.default_rng(seed)
    src, indices, where, shapes, options = random_lookup(rng)
    floats = [rng.standard_normal(src[where].shape), src]
    kernel = nn.gather("f", *shapes, **options)
    assert_agrees(kernel, lambda dst, src: src[where], floats, [indices], width_of(seed))


OPS = ["add", "subtract", "multiply", "max", "min", "mean"]


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("op", OPS)
def test_scatter(op, seed):
    seed += OPS.index(op)
    rng = np.random.default_rng([seed, OPS.index(op)])
    dst, indices, where, shapes, options = random_lookup(rng)
    src = rng.standard_normal(dst[where].shape)

    def reference(dst, src):
        if op == "multiply":  # JAX differentiates a product only where no index repeats.
            for at in np.ndindex(where[0].shape):
                place = tuple(x[at] for x in where)
                dst = dst.at[place].set(dst[place] * src[at])
            return dst
        if op == "mean":
            return dst.at[where].add(src / jnp.zeros_like(dst).at[where].add(1)[where])
        return getattr(dst.at[where], op)(src)

    kernel = nn.scatter("f", *shapes, op, **options)
    assert_agrees(kernel, reference, [dst, src], [indices], width_of(seed))


@pytest.mark.parametrize("seed", range(1, 1 + ROUNDS))
def test_dropout(seed):
    rng = np.random.default_rng(seed)
    y, x = rng.standard_normal((2, 3, 4, 5))
    p, axes = rng.uniform(0.2, 0.7), [None, (0, 2), (1,)][seed % 3]
    kernel = nn.dropout("f", maybe_dynamic(rng, x.shape, range(3)), p, dtype="f64", axes=axes)
    enzyme_mlir.compile(kernel.text)["f"](mask := np.empty_like(x), np.ones_like(x), seed)
    assert_agrees(
        kernel, lambda y, x: jnp.where(mask != 0, x / (1 - p), 0), [y, x], [seed], width_of(seed)
    )
