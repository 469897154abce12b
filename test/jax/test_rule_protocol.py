"""What a custom rule is given and may give: symbolic zeros, and values that are not floats."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hlo_harness import assert_close, real, run
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.experimental import hijax, pallas, primal_tangent_dtype, sparse

import enzyme_mlir.jax as ours

X = real(3)


def agree(recipe):
    assert_close(run(lambda x: recipe(ours, x), X), run(lambda x: recipe(jax, x), X))


def looped(f):
    def step(carry, row):
        return lax.cond(carry < 9, lambda v: jnp.tanh(f(v * row)), jnp.cos, carry), None

    return lambda x: lax.scan(step, x, X[:2])[0]


def is_zero(x):
    return isinstance(x, SymbolicZero)


pair = jax.custom_jvp(lambda a, b: (a * b, b + 1))


@partial(pair.defjvp, symbolic_zeros=True)
def _(operands, tangents):
    da, db = tangents
    return pair(*operands), (da if is_zero(da) else da * (operands[1] + is_zero(db)), db)


constant = jax.custom_jvp(lambda x: x)
constant.defjvp(lambda *_: pytest.fail("the operand does not vary"))


def test_a_result_whose_tangent_is_a_symbolic_zero_does_not_vary():
    def f(x):
        a, b = lax.fori_loop(0, 2, lambda _, state: jax.jit(pair)(*state), (x, 2.0))
        return a * constant(b)

    agree(lambda api, x: [api.vmap(d(looped(f)))(x) for d in (api.grad, api.jacfwd, api.hessian)])


def test_such_a_result_varies_in_the_next_derivative():
    def slope(api, y):
        return api.grad(lambda x: x * pair(x, y)[1])(1.5)

    agree(lambda api, x: api.grad(slope, 1)(api, x[0]))


def discrete(x):
    def forward(v, n, key):
        return f(v, n, key), (v, n, key, v > 0)

    def backward(saved, seeds):
        v, n, key, is_positive = saved
        return seeds[0] * v * n * jax.random.uniform(key) * is_positive, seeds[1], None

    f = jax.custom_vjp(lambda v, n, key: (v * n, n + 1, jax.random.split(key)[0]))
    f.defvjp(forward, backward)
    return f(*f(x, 2, jax.random.key(0)))[0]


def affine(x):
    """Its backward rule ignores its seed, and gives a gradient to an operand that is not used."""
    f = jax.custom_vjp(lambda a, b: a)
    f.defvjp(lambda a, b: (a, b), lambda b, seed: (seed + 1, 2 * b))
    return 0 * f(x, x * x) + f(1.0, jnp.sin(x)) + jnp.where(x > 99, f(x, x), x)


def kernel(x):
    def sine(given, made):
        made[...] = jnp.sin(given[...])

    f = jax.custom_jvp(pallas.pallas_call(sine, jax.ShapeDtypeStruct((3,), float), interpret=True))
    f.defjvps(lambda t, _, v: f(v + 1) * t)
    return (sparse.BCOO((x * X, np.array([[0, 1], [1, 1], [2, 0]])), shape=(3, 3)) @ f(x * X))[0]


def test_rules_of_other_kinds_in_loops_and_lanes():
    def f(x):
        # JAX 0.10.0 cannot save a key in a branch.
        return lax.fori_loop(0, 2, lambda _, v: discrete(v), looped(affine)(x) + looped(kernel)(x))

    agree(lambda api, x: api.vmap(api.value_and_grad(f))(x))


def test_a_dtype_whose_tangents_have_another():
    dtype = primal_tangent_dtype(jnp.int8, jnp.float64)
    pack = jax.custom_vjp(lambda v: lax.convert_element_type((9 * v).astype(jnp.int8), dtype))
    pack.defvjp(lambda v: (pack(v), v), lambda v, seed: (v * seed,))
    unpack = jax.custom_vjp(lambda v: lax.convert_element_type(v, jnp.int8).astype(float))
    unpack.defvjp(lambda v: (unpack(v), None), lambda _, seed: (3 * seed,))

    def f(x):
        return jnp.sin(x * looped(lambda v: unpack(pack(v)))(unpack(pack(jnp.exp(x)))))

    agree(lambda api, x: api.value_and_grad(api.grad(f))(x[0]))


@pytest.mark.skipif(not hasattr(hijax, "HiPrim"), reason="this JAX has another interface")
def test_a_hijax_type():
    scalar = jax.core.ShapedArray((), jnp.float64)

    @dataclass(frozen=True)
    class Packed:
        number: jax.Array

    @dataclass(frozen=True)
    class PackedType(hijax.HiType):
        def lo_ty(self):
            return [jax.core.ShapedArray((), jnp.int8)]

        def lower_val(self, value):
            return [value.number]

        def raise_val(self, number):
            return Packed(number)

        def to_tangent_aval(self):
            return scalar

        to_ct_aval = to_tangent_aval

    class Cast(hijax.HiPrim):
        def __init__(self, source, target):
            self.in_avals, self.out_aval, self.params = (source,), target, {"target": target}
            super().__init__()

        def expand(self, x):
            return x.number.astype(float) if self.target == scalar else Packed(jnp.int8(9 * x))

        def vjp_fwd(self, _, x):
            return self(x), None

        def vjp_bwd_retval(self, _, seed):
            return (3 * seed,)

    hijax.register_hitype(Packed, lambda _: PackedType())
    pack, unpack = Cast(scalar, PackedType()), Cast(PackedType(), scalar)

    def recipe(api, x):
        gradient = api.grad(lambda v, p: v * unpack(p) * unpack(pack(jnp.sin(v))), (0, 1))
        return gradient(x[0], pack(x[1]))

    agree(recipe)


def test_a_backward_rule_is_called_behind_one_that_gives_no_cotangent():
    state = jax.custom_vjp(lambda s: s)
    state.defvjp(lambda s: (s, s), lambda s, seed: (s + 10 + seed,))
    scaled = jax.custom_vjp(lambda x, s: x * s)
    scaled.defvjp(lambda x, s: (x * s, s), lambda s, seed: (seed * s, None))

    def f(x, s):
        looped, _ = lax.scan(lambda c, _: (scaled(c, 1 / state(s)), None), x, length=2)
        return scaled(looped, state(s)) + lax.stop_gradient(state(s))

    assert_close(run(ours.grad(f, (0, 1)), 2.0, 3.0), run(jax.grad(f, (0, 1)), 2.0, 3.0))


def test_a_backward_rule_may_give_a_wider_dtype():
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, seed: (2 * seed.astype(jnp.float32),))
    assert run(ours.grad(f), jnp.bfloat16(1)) == 2
