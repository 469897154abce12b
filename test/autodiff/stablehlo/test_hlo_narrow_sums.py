"""The sums in a derivative of StableHLO are made in f32. In bf16 they would end at 256."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hlo_harness import run

import enzyme_mlir.jax as ours

N = 768
ONES = np.ones(N, jnp.bfloat16)


def stepping(w):
    def step(state):
        return state[0] + 1, state[1] + w

    return jax.lax.while_loop(lambda state: state[0] * w[0] < N, step, (np.float32(0), 0 * w))[1]


USES = {
    "broadcast": lambda w: w * ONES,
    "product": lambda w: ONES[:, None] @ w,
    "wide product": lambda w: jnp.dot(ONES[:, None], w, preferred_element_type=jnp.float32),
    "convolution": lambda w: jax.lax.conv(ONES[None, None], w[None, None], [1], "VALID"),
    "gather": lambda w: w[np.zeros(N, int)],
    "scan": lambda w: jax.lax.scan(lambda total, x: (total + x * w, None), 0 * w, ONES)[0],
    "while": stepping,
    "windows": lambda w: jax.lax.reduce_window(w, -np.inf, jax.lax.max, [N], [1], [(N - 1, N - 1)]),
}


@pytest.mark.parametrize("name", USES)
def test_a_weight_with_many_uses(name):
    gradient = run(ours.grad(lambda w: USES[name](w).astype(jnp.float32).sum()), ONES[:1])
    np.testing.assert_array_equal(gradient, ONES[:1] * N, strict=True)


def test_products_keep_their_narrow_operands():
    gradient = jax.jit(ours.jacrev(USES["product"]))
    products = [x for x in gradient.lower(ONES[:1]).as_text().splitlines() if "dot_general" in x]
    assert products
    assert all(line.count("xbf16>") >= 2 for line in products)
