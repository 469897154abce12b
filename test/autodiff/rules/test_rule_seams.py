"""The formulas that choose between forms stay right where they switch, at 0 and at infinity."""

import math
from itertools import product

import numpy as np
import pytest
from llvm_effort import unoptimised
from range_references import mp

import enzyme_mlir

LARGE = 2.0**491
CURVES = {
    "math.tanh %x": (mp.tanh, [0, -0.0, 0.3, -20, 300]),
    "math.sinh %x": (mp.sinh, [0, 2, -2, 1.99, -700]),
    "math.cosh %x": (mp.cosh, [0, 2, -2, 1.99, -700]),
    "math.erf %x": (mp.erf, [0, 0.5, -0.5, -1e-3, 20, 32, -1e300]),
    "math.atan %x": (mp.atan, [0, 1e50, LARGE, -2 * LARGE, 1e300]),
    "math.asinh %x": (mp.asinh, [0, 1e50, -2 * LARGE, 1e300]),
    "math.cbrt %x": (mp.cbrt, [8, 1e-50]),
    "math.exp2 %x": (lambda x: 2**x, [0, 1024.25]),
    "math.atan2 %x, %c3": (lambda x: mp.atan2(x, 3), [0, 1, 2 * LARGE]),
    "arith.divf %c0, %x": (lambda x: 0 / x, [1e-50]),
    "arith.divf %tiny, %x": (lambda x: 2.0**-1070 / x, [2.0**-45, 2.0**-50]),
    "math.powf %c3, %x": (lambda x: 3**x, [0, 2, -520, 640]),
    **{f"math.powf %x, %c{n}": (lambda x, n=n: x**n, [0, -2, 1e-60, 1e-310]) for n in (0, 1, 3, 5)},
    "math.powf %x, %quarter": (lambda x: x**0.25, [1, 1e-50]),
    "math.fpowi %x, %five": (lambda x: x**5, [0, -2]),
}
CONSTANTS = """
    %tiny = arith.constant 0x0000000000000010 : f64
    %quarter = arith.constant 0.25 : f64
    %five = arith.constant 5 : i32
""" + "".join(f"%c{n} = arith.constant {n}.0 : f64\n" for n in (0, 1, 3, 5))
MODES = {"fwddiff": ("dup", "dupnoneed"), "autodiff": ("active", "activenoneed")}


def derivatives(ops, modes):
    """Compile `@d1`, `@d2` and so on. Each takes a number for each op, and returns one."""
    count = len(ops)
    kinds = ", ".join(["f64"] * count)

    def function(name, body, results):
        arguments = ", ".join(f"%x{k}: f64" for k in range(count))
        body += f"\nreturn {', '.join(results)} : {kinds}"
        return f"func.func @{name}({arguments}) -> ({kinds}) {{\n{CONSTANTS}{body}\n}}\n"

    lines = [
        f"%y{k} = {op.replace('%x', f'%x{k}')} : f64" + ", i32" * ("fpowi" in op)
        for k, op in enumerate(ops)
    ]
    text = function("d0", "\n".join(lines), [f"%y{k}" for k in range(count)])
    for order, mode in enumerate(modes):
        operands = [f"%x{k}, %c1" if mode == "fwddiff" else f"%x{k}" for k in range(count)]
        operands += ["%c1"] * count * (mode == "autodiff")
        given, returned = (
            ", ".join([f"#enzyme<activity enzyme_{x}>"] * count) for x in MODES[mode]
        )
        request = f"""%d:{count} = enzyme.{mode} @d{order}({", ".join(operands)})
            {{activity = [{given}], ret_activity = [{returned}]}}
            : ({kinds}, {kinds}) -> ({kinds})"""
        text += function(f"d{order + 1}", request, [f"%d#{k}" for k in range(count)])
    return enzyme_mlir.compile(text)


def exact(function, x, order):
    with mp.workprec(1500):
        step = (abs(mp.mpf(x)) or 1) * mp.mpf(2) ** -100
        return float(mp.diff(function, mp.mpf(x), order, h=step))


def test_higher_orders():
    with unoptimised():
        program = derivatives(list(CURVES), ["autodiff", "autodiff", "fwddiff"])
        for k, order in product(range(max(len(x) for _, x in CURVES.values())), (1, 2, 3)):
            row = [float(points[k % len(points)]) for _, points in CURVES.values()]
            for op, x, got in zip(CURVES, row, program[f"d{order}"](*row), strict=True):
                wanted = exact(CURVES[op][0], x, order)
                assert got == pytest.approx(wanted, rel=1e-12, abs=0 if x else 1e-15), (
                    op,
                    x,
                    order,
                )


def test_limits_at_infinity():
    limits = {f"math.{name} %x": 0 for name in "asinh atan cbrt erf erfc tanh".split()}
    limits |= {f"math.{name} %x": math.inf for name in "cosh exp2 sinh".split()}
    limits |= {"math.powf %x, %quarter": 0, "math.powf %x, %c1": 1, "math.powf %x, %c5": math.inf}
    slope = derivatives(list(limits), ["autodiff"])["d1"]
    assert dict(zip(limits, slope(*[math.inf] * len(limits)), strict=True)) == limits
    is_nan = dict(zip(limits, np.isnan(slope(*[math.nan] * len(limits))), strict=True))
    assert [op for op in limits if not is_nan[op]] == ["math.powf %x, %c1"]


@pytest.mark.parametrize("element", ["f16", "f32", "f64"])
def test_constant_powers(element):
    """These are multiplied out, and each product is rounded."""
    powers, dtype = (3, 7, 16, 33), np.dtype(f"float{element[1:]}")
    lines = [
        f"%n{n} = arith.constant {n} : i32\n%y{n} = math.fpowi %x, %n{n} : {element}, i32"
        for n in powers
    ]
    kinds = ", ".join([element] * len(powers))
    function = enzyme_mlir.compile(f"""func.func @f(%x: {element}) -> ({kinds}) {{
      {chr(10).join(lines)}
      return {", ".join(f"%y{n}" for n in powers)} : {kinds}
    }}""")["f"]
    for x in np.random.default_rng(0).uniform(0.8, 1.3, 200).astype(dtype):
        for n, got in zip(powers, function(x), strict=True):
            assert abs(float(got) - mp.mpf(float(x)) ** n) <= 1.5 * np.spacing(dtype.type(got))
    assert np.signbit(function(-0.0)).tolist() == [True, True, False, True]
    assert list(function(-math.inf)) == [-math.inf, -math.inf, math.inf, -math.inf]
