"""Every `math` op links and is accurate, for each float type, as a scalar and in vectors."""

import math
import re

import ml_dtypes
import numpy as np
import pytest

import enzyme_mlir

DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
SAME_NAME = (
    "ceil cbrt cos cosh exp exp2 expm1 floor log log10 log1p log2 sin sinh sqrt tan tanh trunc"
)
UNARY = {
    **{name: getattr(np, name) for name in SAME_NAME.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in "cos cosh sin sinh tan tanh".split()},
    "absf": np.abs,
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "roundeven": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
OPS = {
    **{f"math.{name} %x : T": function for name, function in UNARY.items()},
    "math.atan2 %x, %two : T": lambda x: np.arctan2(x, 2),
    "math.powf %two, %x : T": lambda x: 2**x,
    "math.copysign %two, %x : T": lambda x: np.copysign(2, x),
    "math.fma %x, %two, %two : T": lambda x: 2 * x + 2,
    "math.clampf %x to [%half, %two] : T": lambda x: np.clip(x, 0.5, 2),
    "math.fpowi %x, %three : T, I": lambda x: x**3,
    "math.fpowi %x, %minus : T, I": lambda x: x**-5,
    "arith.remf %x, %two : T": lambda x: np.fmod(x, 2),
    "arith.divf %two, %x : T": lambda x: 2 / x,
    "arith.maximumf %two, %x : T": lambda x: np.maximum(x, 2),
}
POINTS = [-2.5, -0.75, -1e-3, -0.0, 1e-12, 0.5, 1.5, 3.25, 9.0, np.inf, -np.inf, np.nan]


def ulps(found, wanted, dtype):
    """Return the error of each result in units of the last place. Specials must agree exactly."""
    with np.errstate(all="ignore"):
        found, rounded = np.asarray(found, np.longdouble), wanted.astype(float).astype(dtype)
        unit = np.spacing(np.abs(rounded)).astype(np.longdouble)
        is_same = (found == rounded.astype(float)) | (np.isnan(found) & np.isnan(wanted))
        errors = np.abs(found - wanted) / unit
        return np.where(np.isfinite(errors), errors, np.where(is_same, 0, np.inf))


@pytest.mark.parametrize("element", DTYPES)
@pytest.mark.parametrize("shape", ["{}", "tensor<12x{}>", "vector<3x4x{}>"])
def test_every_op(element, shape):
    type_, integer, dtype = shape.format(element), shape.format("i32"), DTYPES[element]
    constant = "arith.constant " + ("{}" if shape == "{}" else "dense<{}>")
    lines = [f"%r{k} = {op.replace('T', type_).replace('I', integer)}" for k, op in enumerate(OPS)]
    result_types = ", ".join([type_] * len(OPS))
    function = enzyme_mlir.compile(f"""func.func @f(%x: {type_}) -> ({result_types}) {{
      %half = {constant.format(0.5)} : {type_}
      %two = {constant.format(2.0)} : {type_}
      %three = {constant.format(3)} : {integer}
      %minus = {constant.format(-5)} : {integer}
      {chr(10).join(lines)}
      return {", ".join(f"%r{k}" for k in range(len(OPS)))} : {result_types}
    }}""")["f"]
    x = np.array(POINTS, dtype)
    if shape == "{}":
        results = np.array([function(point) for point in x]).T
    else:
        results = function(x.reshape(3, 4) if "vector" in shape else x)
    for (op, reference), found in zip(OPS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            wanted = reference(x.astype(float))
        assert found.dtype == dtype
        assert ulps(found.ravel().astype(float), wanted, dtype).max() <= 3, op


@pytest.mark.parametrize("element", DTYPES)
def test_classification(element):
    floats, masks = f"tensor<12x{element}>", "tensor<12xi1>"
    names = ["isnan", "isinf", "isfinite", "isnormal"]
    function = enzyme_mlir.compile(f"""func.func @f(%x: {floats}) -> ({", ".join([masks] * 4)}) {{
      {" ".join(f"%{name} = math.{name} %x : {floats}" for name in names)}
      return {", ".join(f"%{name}" for name in names)} : {", ".join([masks] * 4)}
    }}""")["f"]
    x = np.array([*POINTS[:-4], ml_dtypes.finfo(DTYPES[element]).smallest_subnormal, *POINTS[-3:]])
    x = x.astype(DTYPES[element])
    wide = x.astype(float)
    is_normal = np.isfinite(wide) & (np.abs(wide) >= float(ml_dtypes.finfo(x.dtype).tiny))
    wanted = [np.isnan(wide), np.isinf(wide), np.isfinite(wide), is_normal]
    np.testing.assert_array_equal(function(x), wanted)


@pytest.mark.parametrize(("element", "bits"), [("f16", 11), ("bf16", 8)])
def test_narrowing_rounds_once(element, bits):
    function = enzyme_mlir.compile(f"""func.func @f(%x: f64, %i: i64) -> (f64, {element}) {{
      %narrow = arith.truncf %x : f64 to {element}
      %wide = arith.extf %narrow : {element} to f64
      %converted = arith.sitofp %i : i64 to {element}
      return %wide, %converted : f64, {element}
    }}""")["f"]
    tie = 1 + 2.0**-bits
    cases = {tie: 1, tie + 1e-12: 2 * tie - 1, -tie + 1e-12: -1, 1e300: np.inf, 1e-300: 0}
    assert {x: function(x, 0)[0] for x in cases} == cases
    assert np.isnan(function(np.nan, 0)[0])
    assert float(function(0.0, -12)[1]) == -12


def test_integer_ops():
    function = enzyme_mlir.compile("""func.func @f(%a: i32, %b: i32) -> (i32, i32, i32, i32) {
      %p = math.ipowi %a, %b : i32
      %f = arith.floordivsi %a, %b : i32
      %c = arith.ceildivsi %a, %b : i32
      %n = math.ctpop %b : i32
      return %p, %f, %c, %n : i32, i32, i32, i32
    }""")["f"]
    assert function(-7, 3) == (-343, -3, -2, 2)


COMPLEX_OPS = {
    **{
        f"{name} %z": getattr(np, name)
        for name in "conj cos exp expm1 log log1p sin sqrt tan tanh".split()
    },
    "rsqrt %z": lambda z: 1 / np.sqrt(z),
    "sign %z": lambda z: z / abs(z),
    "neg %z": np.negative,
    "div %w, %z": lambda z: (2 - 1j) / z,
    "pow %z, %w": lambda z: z ** (2 - 1j),
}


@pytest.mark.parametrize(("element", "tolerance"), [("f32", 2e-6), ("f64", 4e-15)])
def test_complex_ops(element, tolerance):
    type_ = f"complex<{element}>"
    lines = [f"%r{k} = complex.{op} : {type_}" for k, op in enumerate(COMPLEX_OPS)]
    result_types = ", ".join([*[type_] * (len(lines) + 1), element, element])
    function = enzyme_mlir.compile(f"""
    func.func @f(%z: {type_}, %w: {type_}, %n: i32) -> ({result_types}) {{
      {chr(10).join(lines)}
      %power = complex.powi %z, %n : {type_}, i32
      %abs = complex.abs %z : {type_}
      %angle = complex.angle %z : {type_}
      return {", ".join(f"%r{k}" for k in range(len(lines)))}, %power, %abs, %angle : {result_types}
    }}""")["f"]
    for z in (0.5 + 0.25j, -1.5 + 2j):
        wanted = [*(f(z) for f in COMPLEX_OPS.values()), z**3, abs(z), np.angle(z)]
        np.testing.assert_allclose(function(z, 2 - 1j, 3), wanted, rtol=tolerance)


def sample_points(name, dtype):
    """Return arguments of every size, and many where `name` is hardest to get right."""
    rng, count = np.random.default_rng(0), 40_000
    everywhere = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    turns = rng.integers(0, 2 ** rng.integers(1, 32, count)) * (np.pi / 2)
    range_ = np.log(np.finfo(dtype).smallest_subnormal) * rng.uniform(-1.01, 1.01, count)
    hard = {"exp": range_, "log": rng.uniform(0.5, 2, count), "tanh": rng.normal(0, 0.4, count)}
    parts = [POINTS, rng.normal(0, 10, count - len(POINTS)), hard.get(name, turns)]
    return np.concatenate([*(np.array(part, dtype) for part in parts), everywhere])


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="no wider type to compare with")
@pytest.mark.parametrize("element", ["f32", "f64"])
@pytest.mark.parametrize("form", ["vectors", "loop"])
@pytest.mark.parametrize(
    ("name", "bound"), [("exp", 1.5), ("log", 1.5), ("sin", 2), ("cos", 2), ("tanh", 3)]
)
def test_stated_accuracy(name, bound, form, element):
    held = element if form == "loop" else f"vector<8x{element}>"
    program = enzyme_mlir.compile(f"""func.func @f(%x: tensor<?x{held}>) -> tensor<?x{held}> {{
      %r = linalg.map {{ math.{name} }} ins(%x : tensor<?x{held}>) outs(%x : tensor<?x{held}>)
      return %r : tensor<?x{held}>
    }}""")
    x = sample_points(name, DTYPES[element])
    found = program["f"](x if form == "loop" else x.reshape(-1, 8)).ravel()
    with np.errstate(all="ignore"):
        wanted = getattr(np, name)(x.astype(np.longdouble))
    assert ulps(found, wanted, x.dtype).max() <= bound
    zeros = x == 0
    np.testing.assert_array_equal(np.signbit(found[zeros]), np.signbit(wanted[zeros]))


@pytest.mark.parametrize("name", ["exp", "log", "sin", "cos", "tanh"])
def test_scalar_loops_become_vector_code(name):
    program = enzyme_mlir.compile(f"""func.func @f(%x: tensor<?xf32>) -> tensor<?xf32> {{
      %r = math.{name} %x : tensor<?xf32>
      return %r : tensor<?xf32>
    }}""")
    text = program.text("llvm")
    assert f"llvm.{name}.v" not in text
    assert re.search(r"call .*@(llvm\.fma\.v|enzyme\.\w+\.variant)", text.partition("@f(")[2])
