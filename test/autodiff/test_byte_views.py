"""Floats that are copied as bytes have the right gradient, or the call fails."""

import pytest

import enzyme_mlir

SNAPSHOT = """
!bytes = memref<8xi8>
func.func @f(%x: f64, %weight: f64) -> f64 {
  %c0 = arith.constant 0 : index
  %first = memref.alloca() : !bytes
  %second = memref.alloca() : !bytes
  %original = memref.view %first[%c0][] : !bytes to memref<f64>
  %copy = memref.view %second[%c0][] : !bytes to memref<f64>
  memref.store %x, %original[] : memref<f64>
  memref.copy %first, %second : !bytes to !bytes
  %a = memref.load %original[] : memref<f64>
  %b = memref.load %copy[] : memref<f64>
  %square = arith.mulf %b, %b : f64
  %y = math.fma %weight, %a, %square : f64
  return %y : f64
}"""


def test_adjoints_are_never_added_as_bytes():
    gradient = enzyme_mlir.gradient(enzyme_mlir.compile(SNAPSHOT)["f"])
    assert gradient(3.0, 0.0) == 6
    with pytest.raises(enzyme_mlir.Error, match="copied as integers"):
        gradient(3.0, 1.0)


@pytest.mark.parametrize(
    "read",
    ["memref.load %whole[] : memref<f64>", "func.call @get(%whole) : (memref<f64>) -> f64"],
    ids=["load", "call"],
)
def test_another_float_type_at_an_offset_that_only_a_run_shows(read):
    program = enzyme_mlir.compile(f"""
    func.func private @get(%m: memref<f64>) -> f64 attributes {{no_inline}} {{
      %v = memref.load %m[] : memref<f64>
      return %v : f64
    }}
    func.func @f(%x: f32, %i: index, %j: index) -> f64 {{
      %bytes = memref.alloca() : memref<16xi8>
      %pair = memref.view %bytes[%i][] : memref<16xi8> to memref<2xf32>
      %whole = memref.view %bytes[%j][] : memref<16xi8> to memref<f64>
      linalg.fill ins(%x : f32) outs(%pair : memref<2xf32>)
      %y = {read}
      return %y : f64
    }}""")
    with pytest.raises(enzyme_mlir.Error, match=r":11:.*reads as f64 what was written as f32"):
        enzyme_mlir.gradient(program["f"])(3.0, 0, 0)
