"""The programs that the launcher's tests run."""

from pathlib import Path

from cuda_support import with_constants

SAMPLE = Path(__file__).parents[1] / "backends/cuda/Inputs/version1.cuda"
"""Saved by the first release: `@main(x, dy)` is `dy * 2 * x`, as a batch of any size."""

SOURCE = with_constants("""
memref.global "private" constant @offsets : memref<2xf64> = dense<[0.0, 1.0]>
func.func @main(%x: memref<?xf64, strided<[?], offset: ?>>, %y: memref<?xf64>, %a: f64)
    -> (tensor<?xf64>, index) { %c0 = arith.constant 0 : index %c1 = arith.constant 1 : index
  %n = memref.dim %y, %c0 : memref<?xf64>
  %offsets = memref.get_global @offsets : memref<2xf64>
  %one = memref.load %offsets[%c1] : memref<2xf64>
  %old = tensor.generate %n {
  ^bb0(%i: index):
    %v = memref.load %x[%i] : memref<?xf64, strided<[?], offset: ?>>
    tensor.yield %v : f64
  } : tensor<?xf64>
  scf.parallel (%i) = (%c0) to (%n) step (%c1) {
    %v = memref.load %x[%i] : memref<?xf64, strided<[?], offset: ?>>
    %w = math.fma %a, %v, %one : f64
    memref.store %w, %y[%i] : memref<?xf64>
  }
  return %old, %n : tensor<?xf64>, index
}
""")
