"""The gradient of sum(conv(x, w)) for a 3x3 filter from 5 to 7 channels, with x constant."""

import sys

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import enzyme_mlir
from enzyme_mlir import nn

IMAGES, FILTERS = (8, 5, 10, 10), (7, 5, 3, 3)

conv = nn.conv("conv", IMAGES, FILTERS)
Y, X, W = conv.types

SOURCE = f"""{conv}
func.func private @total(%x: {X}, %w: {W}) -> f32 {{
  %y = memref.alloc() : {Y}
  {conv.call("%y", "%x", "%w")}
  %sum = memref.alloca() : memref<f32>
  %zero = arith.constant 0.0 : f32
  memref.store %zero, %sum[] : memref<f32>
  linalg.reduce {{ arith.addf }} ins(%y : {Y}) outs(%sum : memref<f32>) dimensions = [0, 1, 2, 3]
  memref.dealloc %y : {Y}
  %result = memref.load %sum[] : memref<f32>
  return %result : f32
}}

func.func @gradient(%x: {X}, %w: {W}, %dw: {W}) {{
  %one = arith.constant 1.0 : f32
  enzyme.autodiff @total(%x, %w, %dw, %one) {{
    activity = [#enzyme<activity enzyme_const>, #enzyme<activity enzyme_dup>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  }} : ({X}, {W}, {W}, f32) -> ()
  return
}}
"""


def main() -> int:
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in (IMAGES, FILTERS))
    dw = np.zeros_like(w)
    enzyme_mlir.compile(SOURCE)["gradient"](x, w, dw)

    # Each tap's derivative is the sum of the elements that it meets. Convolution reverses the taps.
    sums = sliding_window_view(x, FILTERS[2:], (2, 3)).sum((0, 2, 3), np.float64)
    error = np.abs(dw - sums[:, ::-1, ::-1]).max() / np.abs(sums).max()
    print(f"The gradient has the shape {dw.shape}. From channel 0 to channel 0 it is:\n{dw[0, 0]}")
    print(f"Relative difference from the closed form: {error:.1e}")
    return 0 if error < 1e-5 else 1


if __name__ == "__main__":
    sys.exit(main())
