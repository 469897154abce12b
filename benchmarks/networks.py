"""Gradients of neural networks by `enzyme_mlir.jax.grad` beside `jax.grad`, both under `jax.jit`.

python -m benchmarks.networks
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import enzyme_mlir.jax

Network = tuple[Callable[[Any], Any], Any]
"""A loss as a function of the parameters, and values for those."""

ROUNDS = 30


def _weights(dtype: Any, **shapes: tuple[int, ...]) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    return {
        name: (rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))).astype(dtype)
        for name, shape in shapes.items()
    }


def _cross_entropy(logits: Any) -> Any:
    labels = jnp.arange(len(logits))[:, None] % logits.shape[1]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels, 1).mean()


def convolutional(small: bool = False, dtype: Any = np.float32) -> Network:
    """Two convolutions, with max pooling, mean pooling and dropout."""
    count, size, depth = (2, 4, 1) if small else (32, 32, 16)
    weights = _weights(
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

    return loss, weights


def embedding(small: bool = False, dtype: Any = np.float32) -> Network:
    """The mean of looked-up rows, some of them repeated, and a classifier."""
    count, length, words, depth = (2, 5, 4, 2) if small else (256, 64, 20_000, 128)
    tokens = np.random.default_rng(1).integers(words, size=(count, length))

    def loss(p: Any) -> Any:
        return _cross_entropy(jnp.asarray(p["table"])[tokens].mean(1) @ p["last"])

    return loss, _weights(dtype, table=(words, depth), last=(depth, 10))


def transformer(small: bool = False, dtype: Any = np.float32) -> Network:
    """One block: layer norms, causal attention with several heads, and a GELU network."""
    count, length, heads, depth = (1, 5, 2, 4) if small else (8, 128, 4, 128)
    weights = _weights(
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

    return loss, weights


NETWORKS = {x.__name__: x for x in (convolutional, embedding, transformer)}


def main() -> None:
    """Print the median processor time of each gradient, which other work disturbs the least."""
    print("| Network | `jax.grad`, ms | Ours, ms | Ratio |\n| --- | --- | --- | --- |")
    for name, network in NETWORKS.items():
        loss, weights = network()
        weights = jax.device_put(weights)
        gradients = [jax.jit(api.grad(loss)) for api in (jax, enzyme_mlir.jax)]
        for want, got in zip(*(jax.tree.leaves(x(weights)) for x in gradients), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-3 * np.abs(want).max())
        times = np.zeros((ROUNDS, 2))
        for turn in times:
            for position, gradient in enumerate(gradients):
                start = time.process_time()
                jax.block_until_ready(gradient(weights))
                turn[position] = 1000 * (time.process_time() - start)
        theirs, ours = np.median(times, 0)
        print(f"| {name} | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
