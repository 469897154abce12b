"""What a program is, and the transforms that it may be timed under."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

Function = Callable[..., Any]


class Program(NamedTuple):
    """A function is differentiated in its first argument. The others are data."""

    function: Function
    arguments: tuple[Any, ...]
    transforms: tuple[str, ...] = ("grad",)


def _jvp(api: Any, f: Function) -> Function:
    return lambda p, *data: api.jvp(lambda p: f(p, *data), (p,), (jax.tree.map(jax.lax.sin, p),))


def _per_example(api: Any, f: Function) -> Function:
    return lambda p, *data: api.vmap(lambda *one: api.grad(f)(p, *(x[None] for x in one)))(*data)


def _per_chain(api: Any, f: Function) -> Function:
    def chains(p: Any, *data: Any) -> Any:
        points = jax.tree.map(lambda x: jax.numpy.stack([x * (1 + i / 64) for i in range(8)]), p)
        return api.vmap(lambda p: api.grad(f)(p, *data))(points)

    return chains


def _nested(api: Any, f: Function) -> Function:
    """`f` takes derivatives itself, and is told with whose transforms."""
    return api.grad(lambda *given: f(*given, api=api))


TRANSFORMS: dict[str, Callable[[Any, Function], Function]] = {
    "grad": lambda api, f: api.value_and_grad(f),
    "jvp": _jvp,
    "jacfwd": lambda api, f: api.jacfwd(f),
    "jacrev": lambda api, f: api.jacrev(f),
    "hessian": lambda api, f: api.hessian(f),
    "hvp": lambda api, f: _jvp(api, api.grad(f)),
    "per-example grad": _per_example,
    "grad of 8 chains": _per_chain,
    "nested grad": _nested,
}


def normal(*shape: int, seed: int = 0) -> Any:
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def integers(limit: int, *shape: int, seed: int = 0) -> Any:
    return np.random.default_rng([seed, *shape]).integers(limit, size=shape, dtype=np.int32)


def weights(dtype: Any = np.float32, **shapes: tuple[int, ...]) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    return {
        name: (rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))).astype(dtype)
        for name, shape in shapes.items()
    }
