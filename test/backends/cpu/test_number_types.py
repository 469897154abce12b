"""Numbers of over 64 bits, integers that have a sign, and scalable vectors."""

import math
import platform

import numpy as np
import pytest

import enzyme_mlir


def test_division_of_128_bits():
    function = enzyme_mlir.compile("""func.func @f(%x: i64, %y: i64) -> (i64, i64) {
      %a = arith.extsi %x : i64 to i128
      %b = arith.extsi %y : i64 to i128
      %square = arith.muli %a, %a : i128
      %quotient = arith.divsi %square, %b : i128
      %remainder = arith.remui %square, %b : i128
      %q = arith.trunci %quotient : i128 to i64
      %r = arith.trunci %remainder : i128 to i64
      return %q, %r : i64, i64
    }""")["f"]
    x, y = 2**61 + 12345, 2**62 + 1
    assert function(x, y) == divmod(x * x, y)


@pytest.mark.parametrize("type_", ["f128", *["f80"] * (platform.machine() == "x86_64")])
def test_math_keeps_the_digits_of_a_wide_float(type_):
    function = enzyme_mlir.compile(f"""func.func @f(%x: f64, %n: i32) -> (f64, f64, f64) {{
      %wide = arith.extf %x : f64 to {type_}
      %sine = math.sin %wide : {type_}
      %tail = arith.subf %wide, %sine : {type_}
      %power = math.fpowi %wide, %n : {type_}, i32
      %growth = math.expm1 %power : {type_}
      %a = arith.truncf %tail : {type_} to f64
      %b = arith.truncf %power : {type_} to f64
      %c = arith.truncf %growth : {type_} to f64
      return %a, %b, %c : f64, f64, f64
    }}""")["f"]
    x = 2.0**-27
    assert x - math.sin(x) == 0
    assert function(x, 5) == pytest.approx((x**3 / 6, x**5, x**5), rel=0.01, abs=0)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="this CPU may have scalable vectors")
def test_scalable_vectors_are_refused():
    with pytest.raises(enzyme_mlir.Error, match="2:12: error: this CPU has no scalable vectors"):
        enzyme_mlir.compile("""func.func @f(%x: f64) -> f64 {
      %v = vector.broadcast %x : f64 to vector<[2]xf64>
      %y = vector.reduction <mul>, %v : vector<[2]xf64> into f64
      return %y : f64
    }""")


@pytest.mark.parametrize("extent", ["3", "?"])
def test_bitcasts_of_unsigned_integers(extent):
    floats, signless, unsigned = (f"tensor<{extent}x{x}>" for x in ("f32", "i32", "ui32"))
    function = enzyme_mlir.compile(f"""func.func @f(%x: {unsigned}, %y: {signless})
        -> ({floats}, {unsigned}) {{
      %a = tensor.bitcast %x : {unsigned} to {floats}
      %b = tensor.bitcast %y : {signless} to {unsigned}
      return %a, %b : {floats}, {unsigned}
    }}""")["f"]
    numbers = np.array([1.5, -2, 0], np.float32)
    a, b = function(numbers.view(np.uint32), numbers.view(np.int32))
    np.testing.assert_array_equal(a, numbers, strict=True)
    np.testing.assert_array_equal(b, numbers.view(np.uint32), strict=True)


def test_an_integer_power_is_lowered_again_for_other_strides():
    function = enzyme_mlir.compile("""!any = memref<?xi64, strided<[?], offset: ?>>
    func.func @f(%x: !any, %i: index) -> i64 {
      %v = memref.load %x[%i] : !any
      %y = math.ipowi %v, %v : i64
      return %y : i64
    }""")["f"]
    x = np.arange(2, 5)
    assert (function(x, 0), function(x[::-1], 0)) == (2**2, 4**4)


def test_a_cast_from_index_and_back_truncates():
    f = enzyme_mlir.compile("""func.func @f(%i: index) -> (index, index) {
      %byte = arith.index_castui %i : index to i8
      %low = arith.index_castui %byte : i8 to index
      %int = arith.index_cast %i : index to i32
      %long = arith.extsi %int : i32 to i64
      %back = arith.index_cast %long : i64 to index
      return %low, %back : index, index
    }""")["f"]
    assert f(2**32 + 257) == (1, 257)
