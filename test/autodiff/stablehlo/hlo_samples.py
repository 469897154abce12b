"""JAX functions that between them reach every rule of StableHLO, by family."""

import jax
import jax.numpy as jnp
import numpy as np
from hlo_elementwise_samples import ELEMENTWISE, TIED, X, Y
from hlo_harness import Sample, cplx, from_text, lowered, real, sample, text
from jax import lax
from jax.scipy import linalg

M, V = real(4, 5), real(5)
REPEATS = np.array([2, 0, 2, 4, 9, 2])
"""Indices into five elements: one is thrice repeated and one is out of bounds."""


SHAPES = {
    "moves": sample(
        "broadcast_in_dim reshape transpose reverse slice concatenate",
        lambda x: (
            jnp.broadcast_to(x[:, None, :1], (4, 2, 2)),
            x.reshape(2, 2, 5).transpose(2, 0, 1)[::-1],
            jnp.concatenate([x[1::2, :4:3], x[:2] ** 2], 1),
        ),
        M,
    ),
    "pad": sample("pad", lambda x, c: lax.pad(x, c, [(1, -2, 1), (-1, 2, 0)]), M, real()),
    "barrier": sample(
        "optimization_barrier lanes:optimization_barrier",
        lambda x, y: lax.optimization_barrier((x * y, y)),
        X,
        Y,
    ),
    "permuting broadcast": text(
        "",
        "%r = stablehlo.broadcast_in_dim %a, dims = [2, 0]"
        " : (tensor<4x5xf64>) -> tensor<5x2x4xf64>",
        lambda x: jnp.stack([x.T] * 2, 1),
        M,
    ),
    "shardings": text(
        "sdy.sharding_constraint sdy.reshard custom_call lanes:custom_call",
        """%s = sdy.sharding_constraint %a <mesh<[]>, [{}]> : tensor<2xf64>
        %t = sdy.reshard %s <mesh<[]>, [{}]> : tensor<2xf64>
        %r = stablehlo.custom_call @Sharding(%t) {mhlo.sharding = "{replicated}"}
          : (tensor<2xf64>) -> tensor<2xf64>""",
        lambda x: x,
        X,
    ),
    "old spellings": text(
        "broadcast dot map get_tuple_element composite",
        """
%w = stablehlo.broadcast %b, sizes = [4] : (tensor<5xf64>) -> tensor<4x5xf64>
%m = "stablehlo.map"(%a, %w) ({
^bb0(%x: tensor<f64>, %y: tensor<f64>):
  %z = stablehlo.divide %x, %y : tensor<f64>
  stablehlo.return %z : tensor<f64>
}) {dimensions = array<i64: 0, 1>} : (tensor<4x5xf64>, tensor<4x5xf64>) -> tensor<4x5xf64>
%t = stablehlo.tuple %b, %m : tuple<tensor<5xf64>, tensor<4x5xf64>>
%g = stablehlo.get_tuple_element %t[1] : (tuple<tensor<5xf64>, tensor<4x5xf64>>) -> tensor<4x5xf64>
%s = stablehlo.composite "my.sine" %b {decomposition = @sine} : (tensor<5xf64>) -> tensor<5xf64>
%r = stablehlo.dot %g, %s : (tensor<4x5xf64>, tensor<5xf64>) -> tensor<4xf64>
// ---
func.func private @sine(%x: tensor<5xf64>) -> tensor<5xf64> {
  %y = stablehlo.sine %x : tensor<5xf64>
  return %y : tensor<5xf64>
}""",
        lambda x, y: (x / y) @ jnp.sin(y),
        M,
        V,
    ),
}


def position(x):
    """An index that differs within a batch, and may be out of bounds."""
    return (x * 640).astype(int) % 7


def scatters(x, u):
    at = x.at[REPEATS]
    return at.add(u), at.subtract(u), at.min(u), at.max(u), at.set(u)


def product_by_loop(x, u):
    for i, factor in zip(REPEATS, u, strict=True):
        x = x * jnp.where(jnp.arange(5) == i, factor, 1)
    return x


INDEXING = {
    "dynamic": sample(
        "dynamic_slice dynamic_update_slice",
        lambda x, u: (
            lax.dynamic_slice(x, (position(u[0, 0]), 1), (2, 2)),
            lax.dynamic_update_slice(x, u, (1, position(x[0, 0]))),
        ),
        M,
        real(2, 2),
    ),
    "gather": sample(
        "gather",
        lambda x: (
            x[REPEATS[:3], 1:3],
            x.at[:, REPEATS].get(mode="clip"),
            x.at[REPEATS].get(mode="fill", fill_value=0),
            jnp.take_along_axis(x, position(x[:, :2]) % 5, 1),
            jnp.asarray(V)[position(x[0]) % 5] * x[1],
        ),
        M,
    ),
    "scatter": sample("scatter", scatters, TIED, np.array([0.5, 0.5, 0.5, -0.1, 0.3, 0.2])),
    "scatter of windows": sample(
        "",
        lambda x, u: (
            x.at[np.array([3, 0]), 1:3].set(u, unique_indices=True),
            jax.vmap(lambda row, i, v: row.at[i].add(v))(
                x, position(x[:, :2]), jnp.tile(u, (2, 1))
            ),
        ),
        M,
        real(2, 2),
    ),
    "scatter of factors": sample(
        "expansion:scatter",
        lambda x, u: x.at[REPEATS].multiply(u),
        V,
        np.array([0.0, 0.0, 0.0, 0.7, 0.3, 0.2]),
        twin=product_by_loop,
    ),
    "scatter of unique factors": sample(
        "",
        lambda x, u: x.at[np.array([3, 0])].multiply(u, unique_indices=True),
        V,
        np.array([0.0, 0.4]),
    ),
    "sort": sample(
        "sort expansion:sort chlo.top_k expansion:chlo.top_k",
        lambda x: (jnp.sort(x, 0), lax.sort_key_val(x[0], x[1] ** 2), lax.top_k(x, 2)[0]),
        M,
    ),
}


def pool(x, start, combine, *how):
    return lax.reduce_window(x, start, combine, *how)


def windows_by_slices(x, combine):
    """Windows of 2 x 3 elements, two rows apart, at a stride of 1 x 2."""
    return combine(jnp.stack([x[i : i + 2, j : j + 3 : 2] for i in (0, 2) for j in range(3)]), 0)


def normalized(x, scale, offset, mean, variance):
    return (x - mean) * lax.rsqrt(variance + 0.125) * scale + offset


def training(x, scale, offset):
    return normalized(x, scale, offset, x.mean(0), x.var(0)), x.mean(0), x.var(0)


def batch_norm(op, twin, *args):
    def kinds(values):
        return ", ".join(f"tensor<{'4x' * (x.ndim - 1)}5xf64>" for x in values)

    results = jax.tree.leaves(jax.eval_shape(twin, *args))
    operands, attributes = (
        ", ".join(f"%{x}" for x in "abcde"[: len(args)]),
        "{epsilon = 0.125 : f32, feature_index = 1}",
    )
    body = f'%r:{len(results)} = "stablehlo.{op}"({operands}) {attributes}'
    body += f" : ({kinds(args)}) -> ({kinds(results)})"
    return text(op, body, twin, *args)


def batch_norm_gradient(x, scale, mean, variance, seed):
    unit = normalized(x, 1, 0, mean, variance)
    inner = seed - seed.mean(0) - unit * (seed * unit).mean(0)
    return normalized(inner, scale, 0, 0, variance), (seed * unit).sum(0), seed.sum(0)


DILATED = ((2, 3), (1, 2), "VALID", None, (2, 1))
REDUCTIONS = {
    "reduce": sample(
        "reduce",
        lambda x, t: (x.sum(0), x.max(1), x.min(), t.max(), t.min(), x[jnp.argmax(x[:, 0])]),
        M,
        TIED,
    ),
    "product": sample(
        "expansion:reduce", lambda x: jnp.prod(x, 1), np.array([[2.0, 0, 5], [0, 0, 5], [1, 2, 3]])
    ),
    "any body": lowered(
        "",
        lambda x, c: lax.reduce(x, c * 0, lambda a, b: a + b + a * b / 8, (0, 1)),
        real(2, 3),
        real(),
        twin=lambda x, c: 8 * (jnp.prod(1 + x / 8) - 1),
    ),
    "two inputs": lowered(
        "",
        lambda x, y: lax.reduce((x, y), (0.0, 1.0), lambda a, b: (a[0] + b[0], a[1] * b[1]), (0,)),
        V,
        V * 2,
        twin=lambda x, y: (x.sum(), y.prod()),
    ),
    "pooling": sample(
        "reduce_window select_and_scatter",
        lambda x: (
            pool(x, -np.inf, lax.max, (2, 3), (2, 1), "SAME"),
            pool(x.round(1) + (x - lax.stop_gradient(x)), np.inf, lax.min, (2, 2), (1, 1), "VALID"),
            pool(x, 0.0, lax.add, (2, 3), (2, 1), ((1, 0), (2, 1)), (1, 2), (2, 1)),
        ),
        M,
    ),
    "dilated windows": sample(
        "expansion:reduce_window",
        lambda x: (pool(x, -np.inf, lax.max, *DILATED), pool(x, 1.0, lax.mul, *DILATED)),
        M,
        twin=lambda x: (windows_by_slices(x, jnp.max), windows_by_slices(x, jnp.prod)),
    ),
    "cumulative": sample(
        "",
        lambda x: (jnp.cumsum(x), jnp.cumprod(x), lax.cummax(x), lax.cumlogsumexp(x, reverse=True)),
        TIED,
    ),
    "inference": batch_norm("batch_norm_inference", normalized, M, V, V * 2, V / 2, V * V),
    "training": batch_norm("batch_norm_training", training, M, V, V * 2),
    "batch norm gradient": batch_norm(
        "batch_norm_grad", batch_norm_gradient, M, V, V / 2, V * V, M * M
    ),
}


def convolve(strides, padding, **options):
    return lambda x, k: lax.conv_general_dilated(x, k, strides, padding, **options)


def positive(x):
    return x @ x.conj().T + 2 * jnp.eye(len(x))


def solves(a, b):
    a = a + 2 * jnp.eye(2)
    return (
        linalg.solve_triangular(a, b, lower=True),
        linalg.solve_triangular(a, b, trans="C", unit_diagonal=True),
        lax.linalg.triangular_solve(a, b.T, left_side=False, transpose_a=True),
    )


REVERSED = """%r = stablehlo.convolution(%a, %b) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0],
  window = {stride = [2], pad = [[1, 0]], reverse = [true]}
  {batch_group_count = 1, feature_group_count = 1}
  : (tensor<1x2x5xf64>, tensor<1x2x2xf64>) -> tensor<1x1x3xf64>"""
LOWER = "%r = stablehlo.cholesky %a, lower = true : tensor<4x4xf64>"
UPPER = """%u = stablehlo.cholesky %a, lower = false : tensor<2x2xcomplex<f64>>
%r = "stablehlo.triangular_solve"(%u, %b) {left_side = false, lower = false,
  unit_diagonal = false, transpose_a = #stablehlo<transpose ADJOINT>}
  : (tensor<2x2xcomplex<f64>>, tensor<1x2xcomplex<f64>>) -> tensor<1x2xcomplex<f64>>"""


def upper_cholesky(*args):
    factor_and_solve = from_text(UPPER, args[1])

    def twin(a, b):
        factor = jnp.linalg.cholesky(jnp.triu(a) + jnp.triu(a, 1).conj().T)
        return lax.linalg.triangular_solve(factor, b, left_side=False, lower=True)

    def with_real_diagonal(a, b):
        return factor_and_solve(jnp.where(jnp.eye(2), a.real, a), b)

    return Sample("", with_real_diagonal, args, twin)


PRODUCTS = {
    "dot": sample(
        "dot_general",
        lambda x, y: lax.dot_general(x, y, (((3, 0), (0, 2)), ((2,), (1,)))),
        real(2, 4, 5, 2),
        real(2, 5, 2, 4, seed=1),
    ),
    "complex dot": sample("", jnp.matmul, cplx(4, 2), cplx(2, 5)),
    "convolution": sample(
        "convolution",
        convolve(
            (2, 1),
            ((1, 2), (-1, 1)),
            lhs_dilation=(1, 2),
            rhs_dilation=(2, 1),
            dimension_numbers=("NHWC", "HWIO", "NCHW"),
        ),
        real(2, 5, 4, 2),
        real(2, 3, 2, 1),
    ),
    "feature groups": sample(
        "", convolve((2,), "SAME", feature_group_count=2), real(1, 4, 5), real(4, 2, 2)
    ),
    "batch groups": sample(
        "", convolve((1,), "VALID", batch_group_count=2), real(4, 2, 5), real(4, 2, 2)
    ),
    "reversal": text(
        "expansion:convolution",
        REVERSED,
        lambda x, k: convolve((2,), ((1, 0),))(x, k[..., ::-1]),
        real(1, 2, 5),
        real(1, 2, 2),
    ),
    "fft": sample(
        "fft",
        lambda x, z: (
            jnp.fft.fft2(z),
            jnp.fft.ifft(z),
            jnp.fft.rfft2(x),
            jnp.fft.rfft(x[:, :4]),
            jnp.fft.irfft(z, 6),
            jnp.fft.irfft2(z, (2, 7)),
        ),
        real(2, 5),
        cplx(2, 4),
    ),
    "cholesky": sample(
        "cholesky",
        lambda x: jnp.tril(from_text(LOWER, x)(positive(x))[0]),
        real(4, 4),
        twin=lambda x: jnp.linalg.cholesky(positive(x)),
    ),
    "solves": sample("triangular_solve", solves, cplx(2, 2), cplx(2, 1)),
    "upper cholesky": upper_cholesky(cplx(2, 2) + 3 * np.eye(2), cplx(1, 2)),
}


def recurrence(h, xs):
    return lax.scan(lambda c, x: ((c[1], jnp.tanh(c[0] * x + c[1])), c[0] ** 2), (h, h / 2), xs)


def until_large(x):
    return lax.while_loop(lambda v: v.sum() < 4, lambda v: v * jnp.cos(x) + x + 0.7, x)


def unrolled(x):
    v = x
    for _ in range(6):
        v = jnp.where(v.sum() < 4, v * jnp.cos(x) + x + 0.7, v)
    return v


IF = """%p = stablehlo.compare GT, %a, %b : (tensor<f64>, tensor<f64>) -> tensor<i1>
%r = "stablehlo.if"(%p) ({
  %x = stablehlo.multiply %a, %b : tensor<f64>
  stablehlo.return %x : tensor<f64>
}, {
  stablehlo.return %b : tensor<f64>
}) : (tensor<i1>) -> tensor<f64>"""

CONTROL = {
    "if": text("if", IF, lambda x, y: jnp.where(x > y, x * y, y), np.array(0.5), np.array(0.499)),
    "case": sample(
        "case",
        lambda x: lax.switch(position(x[0]) % 3, [jnp.sin, jnp.square, lambda v: v[::-1]], x),
        X,
    ),
    "scan": sample("while before_reverse:scf.for", recurrence, X, real(4, 2)),
    "data-dependent while": sample("before_reverse:scf.while", until_large, X, twin=unrolled),
}

SAMPLES = ELEMENTWISE | SHAPES | INDEXING | REDUCTIONS | PRODUCTS | CONTROL
