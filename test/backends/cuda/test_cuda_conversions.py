"""Narrow floats and rounding modes in kernels."""

import ml_dtypes
import numpy as np
from cuda_support import Emulated


def test_rounding_modes():
    emulated = Emulated("""func.func @f(%x: tensor<?xf64>) -> (tensor<?xf32>, tensor<?xbf16>) {
      %down = arith.truncf %x downward : tensor<?xf64> to tensor<?xf32>
      %up = arith.truncf %x upward : tensor<?xf64> to tensor<?xbf16>
      %square = arith.mulf %up, %up : tensor<?xbf16>
      return %down, %square : tensor<?xf32>, tensor<?xbf16>
    }""")
    down, square = emulated.program["f"](np.array([1 - 1e-12, 1 + 1e-12, 1e300]))
    assert down.tolist() == [1 - 2.0**-24, 1, np.finfo(np.float32).max]
    np.testing.assert_array_equal(square, np.array([1, 1 + 2.0**-6, np.inf], ml_dtypes.bfloat16))
