"""JAX functions that between them reach every elementwise rule of StableHLO and CHLO."""

import jax.numpy as jnp
import numpy as np
from hlo_harness import Sample, cplx, from_text, lowered, real, sample, text
from jax import lax
from jax.scipy import special

X, Y, Z, W = real(2), real(2, seed=1), cplx(2), cplx(2, seed=1)
TIED = np.array([0.5, 0.25, 0.5, 0.0, 0.0])


def each(functions, *args):
    """One sample that applies each function, which is named by its claim, to the same arguments."""
    return sample(" ".join(functions), lambda *x: [f(*x) for f in functions.values()], *args)


UNARY = {
    "negate": jnp.negative,
    "chlo.square": jnp.square,
    "sqrt": jnp.sqrt,
    "rsqrt": lax.rsqrt,
    "exponential": jnp.exp,
    "exponential_minus_one": jnp.expm1,
    "log": jnp.log,
    "log_plus_one": jnp.log1p,
    "logistic": lax.logistic,
    "sine": jnp.sin,
    "cosine": jnp.cos,
    "tan": jnp.tan,
    "tanh": jnp.tanh,
    "abs": lambda x: jnp.abs(x - 0.6),
}
INVERSE = {
    "chlo.asin": jnp.arcsin,
    "chlo.acos": jnp.arccos,
    "chlo.sinh": jnp.sinh,
    "chlo.cosh": jnp.cosh,
    "chlo.atanh": jnp.arctanh,
}
BINARY = {
    "add": jnp.add,
    "subtract": jnp.subtract,
    "multiply": jnp.multiply,
    "divide": jnp.divide,
    "power": jnp.power,
}
OTHER_BINARY = {
    "atan2": jnp.arctan2,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "remainder": jnp.fmod,
    "next_after": lambda x, y: x + 0 * y,
}
SPECIAL = {
    "cbrt": jnp.cbrt,
    "chlo.erf": special.erf,
    "chlo.erf_inv": special.erfinv,
    "chlo.lgamma": special.gammaln,
}


def integers(x):
    i = (x * 1000).astype(jnp.int32)
    bits = (i & 85) | (~i ^ (i << 2)), i >> 1, lax.shift_right_logical(i, i % 3)
    steps = jnp.ceil(9 * x), jnp.floor(9 * x), jnp.round(9 * x), lax.round(9 * x), jnp.sign(x)
    flags = jnp.isfinite(x), jnp.signbit(x), lax.population_count(i), lax.clz(i)
    return x * sum(part.astype(float) for part in (*bits, *steps, *flags)) / 4000


def together(samples):
    """One sample for several that have the same arguments, which saves compilations."""
    claims = " ".join(one.claims for one in samples)
    function, twin = (
        lambda *x, f=f: [getattr(one, f)(*x) for one in samples] for f in ("function", "twin")
    )
    return Sample(claims, function, samples[0].args, twin)


SHORTER = "%r = stablehlo.reduce_precision %a, format = e11m50 : tensor<2xf64>"


def unary_text(op, twin, x=X):
    kind = f"tensor<{len(x)}x{'complex<f64>' if np.iscomplexobj(x) else 'f64'}>"
    return text(op, f'%r = "{op}"(%a) : ({kind}) -> {kind}', twin, x)


def broadcasting(name, twin):
    kinds = "(tensor<2xf64>, tensor<2x3xf64>) -> tensor<2x3xf64>"
    op = f'"chlo.broadcast_{name}"(%a, %b) {{broadcast_dimensions = array<i64: 0>}} : {kinds}'
    return text(
        f"chlo.broadcast_{name}", f"%r = {op}", lambda x, y: twin(x[:, None], y), X, real(2, 3)
    )


def logical_broadcasts():
    twins = {
        "and": lax.bitwise_and,
        "or": lax.bitwise_or,
        "xor": lax.bitwise_xor,
        "shift_left": lax.shift_left,
    }
    twins |= {
        name: getattr(lax, name) for name in ("shift_right_arithmetic", "shift_right_logical")
    }
    kinds = "(tensor<2xi32>, tensor<i32>) -> tensor<2xi32>"
    lines = [
        "%k = stablehlo.constant dense<3> : tensor<i32>",
        "%v0 = stablehlo.constant dense<[5, 14]> : tensor<2xi32>",
    ]
    lines += [f'%v{i + 1} = "chlo.broadcast_{x}"(%v{i}, %k) : {kinds}' for i, x in enumerate(twins)]
    lines += [
        """%p = "chlo.broadcast_compare"(%v4, %k)
          {comparison_direction = #chlo<comparison_direction GT>}
          : (tensor<2xi32>, tensor<i32>) -> tensor<2xi1>
        %s = "chlo.broadcast_select"(%p, %a, %b)
          : (tensor<2xi1>, tensor<2xf64>, tensor<f64>) -> tensor<2xf64>
        %r = "chlo.broadcast_complex"(%s, %b)
          : (tensor<2xf64>, tensor<f64>) -> tensor<2xcomplex<f64>>"""
    ]
    value = jnp.array([5, 14], jnp.int32)
    for twin in list(twins.values())[:4]:
        value = twin(value, np.int32(3))
    claims = " ".join(f"chlo.broadcast_{x}" for x in [*twins, "compare", "select", "complex"])
    return text(
        claims, "\n".join(lines), lambda x, y: jnp.where(value > 3, x, y) + 1j * y, X, real()
    )


INFINITIES = """
%p = chlo.is_inf %a : tensor<2xf64> -> tensor<2xi1>
%n = chlo.is_neg_inf %a : tensor<2xf64> -> tensor<2xi1>
%q = chlo.is_pos_inf %a : tensor<2xf64> -> tensor<2xi1>
%o = stablehlo.or %p, %n : tensor<2xi1>
%any = stablehlo.or %o, %q : tensor<2xi1>
%r = stablehlo.select %any, %b, %a : tensor<2xi1>, tensor<2xf64>"""

ELEMENTWISE = {
    "real": each(UNARY, X),
    "complex": each(UNARY, Z),
    "inverse": each(INVERSE, X),
    "complex inverse": each(INVERSE, Z),
    "hyperbolic": together(
        [unary_text(f"chlo.{x}", getattr(lax, x), X + 1) for x in ("acosh", "asinh")]
    ),
    "complex hyperbolic": together(
        [unary_text(f"chlo.{x}", getattr(lax, x), Z) for x in ("acosh", "asinh")]
    ),
    "binary": each(BINARY, X, Y),
    "jumps": lowered(
        "atan2 remainder clamp bitcast_convert",
        lambda x, y: (
            lax.atan2(x, y),
            lax.rem(5 * x, y),
            lax.clamp(y / 2, x, y),
            x * jnp.signbit(x - y),
        ),
        X,
        Y,
    ),
    "complex binary": each(BINARY, Z, W),
    "special": each(SPECIAL, X),
    "polygamma": text(
        "chlo.polygamma chlo.zeta",
        """
%n = stablehlo.constant dense<2.0> : tensor<2xf64>
%p = chlo.polygamma %n, %a : tensor<2xf64>, tensor<2xf64> -> tensor<2xf64>
%z = chlo.zeta %n, %a : tensor<2xf64>, tensor<2xf64> -> tensor<2xf64>
%r = stablehlo.add %p, %z : tensor<2xf64>""",
        lambda x: special.polygamma(2, x) + special.polygamma(1, x),
        X + 1,
    ),
    "bessel": unary_text("chlo.bessel_i1e", special.i1e, np.array([0.7, -9.0, 39.0, 41.0, -300.0])),
    "chlo": together(
        [
            unary_text("chlo.erfc", special.erfc),
            unary_text("chlo.digamma", special.digamma),
            unary_text("chlo.tan", jnp.tan),
            unary_text("chlo.atan", jnp.arctan),
        ]
    ),
    "conj": unary_text("chlo.conj", jnp.conj, Z),
    "parts": sample(
        "real imag complex convert",
        lambda x, z: (lax.complex(x, z.real) * z.imag, x.astype(complex) * z, jnp.angle(z)),
        X,
        Z,
    ),
    "complex sign": lowered("expansion:sign", jnp.sign, Z, twin=lambda z: z / jnp.abs(z)),
    "nudges": sample(
        "reduce_precision chlo.next_after",
        lambda x: jnp.nextafter(from_text(SHORTER, x)(x)[0], 2.0),
        X,
        twin=lambda x: x,
    ),
    "ties": sample(
        "maximum minimum select compare",
        lambda x, y: (
            jnp.maximum(x, y),
            jnp.minimum(x, 0.25),
            jnp.abs(x),
            lax.select(y[0] > 0, x, y),
            jnp.where(x > y, x, y * y),
        ),
        TIED,
        np.array([0.5, 0.1, 0.7, 0.0, 0.3]),
    ),
    "integers": sample(
        "and or not xor shift_left shift_right_arithmetic shift_right_logical popcnt"
        " count_leading_zeros ceil floor round_nearest_afz round_nearest_even sign"
        " is_finite",
        integers,
        X,
    ),
    "scalar operands": text(
        "expansion:clamp expansion:select",
        """%o = stablehlo.constant dense<0.6> : tensor<f64>
        %p = stablehlo.compare LT, %b, %o : (tensor<f64>, tensor<f64>) -> tensor<i1>
        %c = stablehlo.clamp %b, %a, %o : (tensor<f64>, tensor<2xf64>, tensor<f64>) -> tensor<2xf64>
        %r = stablehlo.select %p, %c, %a : tensor<i1>, tensor<2xf64>""",
        lambda x, low: jnp.clip(x, low, 0.6),
        np.array([0.1, 0.5]),
        np.array(0.3),
    ),
    "fma": text(
        "fma",
        '%r = "stablehlo.fma"(%a, %b, %a)'
        " : (tensor<2xf64>, tensor<2xf64>, tensor<2xf64>) -> tensor<2xf64>",
        lambda x, y: x * y + x,
        X,
        Y,
    ),
    "mulhi": sample("chlo.mulhi", lambda x: x * lax.mulhi(*[(1e6 * x).astype("uint32")] * 2), X),
    "infinities": text(
        "chlo.is_inf chlo.is_neg_inf chlo.is_pos_inf", INFINITIES, lambda x, y: x, X, Y
    ),
    "logical broadcasts": logical_broadcasts(),
    "broadcasts": together(
        [broadcasting(name, twin) for name, twin in (BINARY | OTHER_BINARY).items()]
    ),
    "broadcast orders": text(
        "chlo.broadcast_polygamma chlo.broadcast_zeta",
        """
%n = stablehlo.constant dense<2.0> : tensor<f64>
%p = "chlo.broadcast_polygamma"(%n, %a) : (tensor<f64>, tensor<2xf64>) -> tensor<2xf64>
%z = "chlo.broadcast_zeta"(%n, %a) : (tensor<f64>, tensor<2xf64>) -> tensor<2xf64>
%r = stablehlo.add %p, %z : tensor<2xf64>""",
        lambda x: special.polygamma(2, x) + special.polygamma(1, x),
        X + 1,
    ),
}
