"""Maxima and minima at a tie."""

import numpy as np
import pytest

import enzyme_mlir


@pytest.mark.parametrize("type_", ["f64", "tensor<2xf64>"])
def test_a_constant_that_comes_first_takes_the_tie(type_):
    one = "1.0" if type_ == "f64" else "dense<1.0>"
    f = enzyme_mlir.compile(f"""func.func @f(%x: {type_}) -> ({type_}, {type_}) {{
      %one = arith.constant {one} : {type_}
      %bound = arith.negf %one : {type_}
      %first = arith.maximumf %bound, %x : {type_}
      %second = arith.maximumf %x, %bound : {type_}
      return %first, %second : {type_}, {type_}
    }}""")["f"]
    ones, tangents = 1.0 if type_ == "f64" else np.ones(2), enzyme_mlir.pushforward(f)
    for x, slopes in ((-2, [0, 0]), (-1, [0, 1]), (0, [1, 1])):
        assert np.array_equal(tangents(x * ones, ones), np.multiply.outer(slopes, ones))


@pytest.mark.parametrize("element", ["f64", "f32", "f16", "bf16"])
def test_minus_zero_is_below_plus_zero(element):
    f = enzyme_mlir.compile(f"""!t = tensor<4x{element}>
    func.func @f(%a: !t, %b: !t) -> (!t, !t) {{
      %most = arith.maximumf %a, %b : !t
      %least = arith.minimumf %a, %b : !t
      return %most, %least : !t, !t
    }}""")["f"]
    most, least = np.asarray(f([0.0, -0.0, np.nan, 1], [-0.0, 0.0, 1, np.nan]), float)
    assert np.signbit(most[:2]).tolist() == [False, False] and np.signbit(least[:2]).all()
    assert np.isnan([most[2:], least[2:]]).all()
