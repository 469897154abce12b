"""Neural networks. The first three also serve the tests, which take them `small`."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.xla_path.program import Program, integers, normal, weights


def _cross_entropy(logits: Any) -> Any:
    labels = jnp.arange(len(logits))[:, None] % logits.shape[1]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels, 1).mean()


def convolutional(small: bool = False, dtype: Any = np.float32) -> Program:
    """Two convolutions, with max pooling, mean pooling and dropout."""
    count, size, depth = (2, 4, 1) if small else (32, 32, 16)
    parameters = weights(
        dtype,
        images=(count, size, size, 2),
        first=(3, 3, 2, depth),
        second=(3, 3, depth, 2 * depth),
        last=(size * size * depth // 8, 10),
    )
    window, layout = (1, 2, 2, 1), ("NHWC", "HWIO", "NHWC")

    def loss(p: Any) -> Any:
        x = lax.conv_general_dilated(p["images"], p["first"], (1, 1), "SAME", None, None, layout)
        x = lax.reduce_window(jax.nn.relu(x), -np.inf, lax.max, window, window, "VALID")
        x = lax.conv_general_dilated(x, p["second"], (1, 1), "SAME", None, None, layout)
        x = lax.reduce_window(jnp.tanh(x), 0.0, lax.add, window, window, "VALID") / 4
        x = jnp.where(jax.random.bernoulli(jax.random.key(0), 0.8, x.shape), x / 0.8, 0)
        return _cross_entropy(x.reshape(count, -1) @ p["last"])

    return Program(loss, (parameters,))


def embedding(small: bool = False, dtype: Any = np.float32) -> Program:
    """The mean of looked-up rows, some of them repeated, and a classifier."""
    count, length, words, depth = (2, 5, 4, 2) if small else (256, 64, 20_000, 128)
    tokens = np.random.default_rng(1).integers(words, size=(count, length))

    def loss(p: Any) -> Any:
        return _cross_entropy(jnp.asarray(p["table"])[tokens].mean(1) @ p["last"])

    return Program(loss, (weights(dtype, table=(words, depth), last=(depth, 10)),))


def transformer(small: bool = False, dtype: Any = np.float32) -> Program:
    """One block: layer norms, causal attention with several heads, and a GELU network."""
    count, length, heads, depth = (1, 5, 2, 4) if small else (8, 128, 4, 128)
    parameters = weights(
        dtype,
        tokens=(count, length, depth),
        attend=(depth, 3 * depth),
        merge=(depth, depth),
        up=(depth, 4 * depth),
        down=(4 * depth, depth),
    )

    def norm(x: Any) -> Any:
        centred = x - x.mean(-1, keepdims=True)
        return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)

    def loss(p: Any) -> Any:
        x = p["tokens"]
        q, k, v = jnp.split((norm(x) @ p["attend"]).reshape(count, length, heads, -1), 3, -1)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * (depth // heads) ** -0.5
        shares = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e9))
        x = x + jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape) @ p["merge"]
        x = x + jax.nn.gelu(norm(x) @ p["up"]) @ p["down"]
        return (x**2).mean()

    return Program(loss, (parameters,))


def _layers(*sizes: int) -> list[Any]:
    return [
        (normal(m, n, seed=i) * m**-0.5, normal(n, seed=i) / 8)
        for i, (m, n) in enumerate(pairwise(sizes))
    ]


def _perceptron(layers: Any, x: Any, activation: Any) -> Any:
    for w, b in layers[:-1]:
        x = activation(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def _classify(logits: Any, labels: Any) -> Any:
    return -(jax.nn.one_hot(labels, logits.shape[-1]) * jax.nn.log_softmax(logits)).sum(-1).mean()


def relu_mlp() -> Program:
    """A classifier with two hidden layers."""

    def loss(layers: Any, images: Any, labels: Any) -> Any:
        return _classify(_perceptron(layers, images, jax.nn.relu), labels)

    arguments = _layers(256, 128, 128, 10), normal(128, 256), integers(10, 128)
    return Program(loss, arguments, ("grad", "jvp", "hvp", "per-example grad"))


def dropout_mlp() -> Program:
    """A regression with ELU, dropout and Huber's loss."""

    def loss(layers: Any, x: Any, y: Any, keep: Any) -> Any:
        found = _perceptron(layers, x, lambda h: jnp.where(keep, jax.nn.elu(h) / 0.9, 0))
        error = jnp.abs(found - y)
        return jnp.where(error < 1, error**2 / 2, error - 0.5).mean()

    data = normal(256, 64), normal(256, 4), integers(10, 256, 256) > 0
    return Program(loss, (_layers(64, 256, 256, 4), *data), ("grad", "hvp"))


def mixed_precision() -> Program:
    """Weights in `f32`, and products and activations in `bf16`."""

    def loss(layers: Any, x: Any, labels: Any) -> Any:
        layers, x = jax.tree.map(lambda a: a.astype(jnp.bfloat16), (layers, x))
        return _classify(_perceptron(layers, x, jax.nn.silu).astype(jnp.float32), labels)

    return Program(loss, (_layers(256, 256, 256, 10), normal(256, 256), integers(10, 256)))


def graph_network() -> Program:
    """Two rounds of messages along the edges of a graph, with attention."""
    nodes, edges, depth = 1000, 8000, 32

    def loss(p: Any, h: Any, senders: Any, receivers: Any, labels: Any) -> Any:
        for name in ("first", "second"):
            messages = jnp.concatenate([h[senders], h[receivers]], -1) @ p[name]
            scores = jax.nn.leaky_relu(messages @ p["score"])
            scores = jnp.exp(scores - jax.ops.segment_max(scores, receivers, nodes)[receivers])
            shares = scores / jax.ops.segment_sum(scores, receivers, nodes)[receivers]
            h = h + jnp.tanh(jax.ops.segment_sum(shares * messages, receivers, nodes))
        return _classify(h @ p["last"], labels)

    wide = (2 * depth, depth)
    parameters = weights(first=wide, second=wide, score=(depth, 1), last=(depth, 7))
    ends = integers(nodes, edges), integers(nodes, edges, seed=1)
    return Program(loss, (parameters, normal(nodes, depth), *ends, integers(7, nodes)))


def recurrent() -> Program:
    """A GRU over padded sequences."""
    length, count, depth = 50, 16, 64

    def loss(p: Any, xs: Any, lengths: Any) -> Any:
        def step(h: Any, given: Any) -> Any:
            t, x = given
            z, r = jnp.split(jax.nn.sigmoid(jnp.concatenate([x, h], -1) @ p["gates"]), 2, -1)
            new = (1 - z) * h + z * jnp.tanh(jnp.concatenate([x, r * h], -1) @ p["cell"])
            return jnp.where((t < lengths)[:, None], new, h), None

        h, _ = lax.scan(step, jnp.zeros((count, depth)), (jnp.arange(length), xs))
        return _cross_entropy(h @ p["last"])

    parameters = weights(gates=(2 * depth, 2 * depth), cell=(2 * depth, depth), last=(depth, 10))
    return Program(loss, (parameters, normal(length, count, depth), integers(length, count) + 1))


def physics_informed() -> Program:
    """A network is fitted to Poisson's equation: the gradient of a Laplacian."""

    def loss(layers: Any, points: Any, api: Any) -> Any:
        def residual(x: Any) -> Any:
            curvature = api.hessian(lambda x: _perceptron(layers, x, jnp.tanh)[0])(x)
            return jnp.trace(curvature) + jnp.prod(jnp.sin(np.pi * x))

        return jnp.mean(api.vmap(residual)(points) ** 2)

    return Program(loss, (_layers(2, 32, 32, 1), normal(1024, 2)), ("nested grad",))


def radiance_field() -> Program:
    """Volume rendering, whose transmittance is a cumulative product."""

    def loss(layers: Any, points: Any, gaps: Any, pixels: Any) -> Any:
        field = _perceptron(layers, points, jax.nn.relu)
        alpha = 1 - jnp.exp(-jax.nn.softplus(field[..., 0]) * gaps)
        shares = alpha * jnp.cumprod(1 - alpha + 1e-10, -1)
        colours = (shares[..., None] * jax.nn.sigmoid(field[..., 1:])).sum(-2)
        return jnp.mean((colours - pixels) ** 2) + jnp.cumsum(shares, -1).var()

    data = normal(128, 64, 3), abs(normal(128, 64)) / 16, normal(128, 3)
    return Program(loss, (_layers(3, 16, 4), *data))


TESTED = convolutional, embedding, transformer
PROGRAMS = (
    *TESTED,
    *(relu_mlp, dropout_mlp, mixed_precision, graph_network, recurrent),
    *(physics_informed, radiance_field),
)
