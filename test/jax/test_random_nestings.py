"""Random programs under random nestings of transforms, against JAX on a twin that it can take.

ENZYME_JAX_SEEDS=100:400 runs other seeds than the few of the suite.
"""

import os
import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hlo_harness import assert_close, real, run
from jax import lax

import enzyme_mlir.jax as ours

SIZE = 3
MOST_ITERATIONS = 4
POLICIES = (
    None,
    jax.checkpoint_policies.dots_saveable,
    jax.checkpoint_policies.everything_saveable,
)

by_jvp = jax.custom_jvp(jnp.sin)
by_jvp.defjvp(lambda xs, ts: (by_jvp(*xs), by_jvp(xs[0] + np.pi / 2) * ts[0]))
by_vjp = jax.custom_vjp(jnp.sin)
by_vjp.defvjp(lambda x: (by_vjp(x), jnp.cos(x)), lambda slope, seed: (slope * seed,))


class Writer:
    """Writes functions `(api, v, w) -> vector`. With JAX for `api`, each is the twin.

    That has no `while_loop`, no `custom_vjp`, and no NaN on the unused side of a `where`.
    """

    def __init__(self, rng, reversals, may_discard_nan):
        self.rng, self.may_discard_nan = rng, may_discard_nan
        self.room = 2 - reversals
        """For loops of unknown length and inner transforms, which each multiply the code."""

    def block(self, depth):
        kinds = [self.arithmetic, self.masked]
        if depth:
            kinds += [self.branch, self.scan, self.wrapped, self.sum]
            kinds += [self.loop, self.nested] * bool(self.room)
        steps = [self.rng.choice(kinds)(depth - 1) for _ in range(self.rng.randint(1, 2))]

        def call(api, v, w):
            for step in steps:
                v = step(api, v, w)
            return v

        return call

    def costly_block(self, depth):
        self.room -= 1
        made = self.block(depth)
        self.room += 1
        return made

    def elementwise(self):
        return self.rng.choice(
            [
                lambda api, v, w: jnp.tanh(v * w[0]),
                lambda api, v, w: v * w[1] / (1 + v * v),
                lambda api, v, w: jax.nn.softplus(v - w[2]) * v / 2,
                lambda api, v, w: jnp.maximum(v, w[1] / 2) - jax.nn.relu(v - 0.3) / 2,
                lambda api, v, w: (by_jvp if api is ours else jnp.sin)(2 * v),
                lambda api, v, w: (by_vjp if api is ours else jnp.sin)(v + w[0]),
                lambda api, v, w: jnp.exp(-v * v) * lax.stop_gradient(v) + w[2, 0],
            ]
        )

    def arithmetic(self, _):
        return self.rng.choice(
            [
                *(self.elementwise() for _ in range(4)),
                lambda api, v, w: jnp.sin(w @ v),
                lambda api, v, w: jnp.cumsum(v)[::-1] / 2 - v.mean(),
                lambda api, v, w: v.at[jnp.argmax(v)].multiply(w[jnp.argmin(v), 0]),
                lambda api, v, w: v.at[1:].add(v[:2] * w[0, 1:]) / 2,
                lambda api, v, w: jnp.linalg.solve(w + 3 * jnp.eye(SIZE), v),
                lambda api, v, w: jax.nn.softmax(v * w[1]) + jnp.sort(v) / 2,
            ]
        )

    def masked(self, _):
        inside, other, bound = self.elementwise(), self.elementwise(), self.rng.uniform(-0.2, 0.6)
        spread = self.rng.choice([lambda y, w: y, lambda y, w: jnp.outer(y, w[0]) @ w[1]])

        def call(api, v, w):
            is_kept = v > bound + 0.1
            is_bare = api is ours and self.may_discard_nan
            root = jnp.sqrt((v if is_bare else jnp.where(is_kept, v, 1)) - bound)
            return jnp.where(is_kept, spread(inside(api, root, w) * root, w), other(api, v, w))

        return call

    def sum(self, depth):
        first, second = self.block(depth), self.block(0)
        return lambda api, v, w: first(api, v, w) * jnp.cos(second(api, v, w)) + v / 4

    def branch(self, depth):
        sides = [self.block(depth) for _ in range(self.rng.randint(2, 3))]

        def call(api, v, w):
            index = jnp.floor(7 * v[0]).astype(int) % len(sides)
            return lax.switch(index, [partial(x, api) for x in sides], v, w)

        return call

    def scan(self, depth):
        body, rng = self.block(depth), self.rng
        length, weight = rng.randint(1, SIZE), rng.choice([0, 0.5])
        options = {"reverse": rng.random() < 0.3, "unroll": rng.choice([1, 1, 2, True])}

        def call(api, v, w):
            def step(state, row):
                return (body(api, state[1] + row / 4, w), state[0]), state[0] * row

            (last, _), stacked = lax.scan(step, (v, jnp.ones(SIZE)), w[:length], **options)
            return last + weight * stacked.mean(0) if weight else last

        return call

    def loop(self, depth):
        body, is_counted = self.costly_block(depth), self.rng.random() < 0.4

        def call(api, v, w):
            limit = jnp.floor(9 * v[1]).astype(int) % (MOST_ITERATIONS + 1)

            def goes_on(state):
                return (state[0] < limit) & (is_counted or state[1].sum() < 1.7)

            def step(state):
                return state[0] + 1, body(api, state[1], w) + state[0] / 8

            if api is ours and is_counted:
                return lax.fori_loop(0, limit, lambda i, u: step((i, u))[1], v)
            if api is ours:
                return lax.while_loop(goes_on, step, (0, v))[1]

            def padded(_, state):
                return lax.cond(goes_on(state), step, lambda x: x, state)

            return lax.fori_loop(0, MOST_ITERATIONS, padded, (0, v))[1]

        return call

    def wrapped(self, depth):
        body = self.block(depth)
        wrap = self.rng.choice([jax.jit, *(partial(jax.checkpoint, policy=x) for x in POLICIES)])
        return lambda api, v, w: wrap(partial(body, api))(v, w)

    def nested(self, depth):
        body, transform = self.costly_block(depth), self.rng.choice(TRANSFORMS)
        return lambda api, v, w: jnp.tanh(transform(api, partial(body, api))(v, w))


def gradient(api, f):
    def call(v, w):
        dv, dw = api.grad(lambda *x: jnp.sin(f(*x)).sum(), (0, 1))(v, w)
        return dv + dw @ v

    return call


def tangent(api, f):
    return lambda v, w: sum(api.jvp(f, (v, w), (w[0], w.T)))


def pullback(api, f):
    return lambda v, w: (lambda y, back: y + back(w[1])[0])(*api.vjp(lambda u: f(u, w), v))


def linearized(api, f):
    return lambda v, w: (lambda y, push: y + push(w[2], w))(*api.linearize(f, v, w))


def jacobian(name, api, f):
    return lambda v, w: getattr(api, name)(f)(v, w) @ w[0]


def mapped(api, f):
    return lambda v, w: api.vmap(f, (0, None))(jnp.stack([v, w[0] - v]), w).prod(0)


REVERSALS = [gradient, gradient, pullback, partial(jacobian, "jacrev")]
TRANSFORMS = [*REVERSALS, tangent, linearized, mapped, mapped, partial(jacobian, "jacfwd")]
SEEDS = range(*map(int, os.environ.get("ENZYME_JAX_SEEDS", "1:9").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_program(seed):
    rng = random.Random(seed)
    transforms = [rng.choice(TRANSFORMS) for _ in range(rng.choice([1, 2, 2]))]
    is_ours = [True, seed % 5 < 3]
    may_discard_nan = is_ours[1] or not any(x in REVERSALS for x in transforms[1:])
    program = Writer(rng, sum(x in REVERSALS for x in transforms), may_discard_nan).block(2)

    def recipe(api, v, w):
        f = partial(program, api)
        for transform, is_own in zip(transforms, is_ours, strict=False):
            f = transform(api if is_own else jax, f)
        return f(v, w)

    given = real(SIZE, low=-1, seed=seed), real(SIZE, SIZE, low=-1, seed=seed)
    assert_close(run(partial(recipe, ours), *given), run(partial(recipe, jax), *given), 1e-7)
