// Each flag lowers its own ops and leaves the rest.
// RUN: enzyme-opt %s --convert-enzyme-to-memref | grep -o 'enzyme\.[a-z_]*' | FileCheck %s --check-prefixes=ATOMIC,BINOMIAL,CONCAT --implicit-check-not=enzyme
// RUN: enzyme-opt %s --lower-affine-atomic-rmw | grep -o 'enzyme\.[a-z_]*' | FileCheck %s --check-prefixes=FILL,BINOMIAL,CONCAT --implicit-check-not=enzyme
// RUN: enzyme-opt %s --lower-enzyme-binomial-progress | grep -o 'enzyme\.[a-z_]*' | FileCheck %s --check-prefixes=FILL,ATOMIC,CONCAT --implicit-check-not=enzyme
// RUN: enzyme-opt %s --enzyme-batch-to-tensor --flatten-enzyme-caches | grep -o 'enzyme\.[a-z_]*' | FileCheck %s --check-prefixes=FILL,ATOMIC,BINOMIAL --implicit-check-not=enzyme
// RUN: enzyme-opt %s --enzyme-lower-to-llvm | FileCheck %s --check-prefix=LLVM --implicit-check-not=enzyme.

// LLVM: llvm.func @f
func.func @f(%x: f64, %m: memref<4xf64>, %i: index) -> (index, tensor<2xf64>) {
  // FILL: enzyme.fill_zero
  enzyme.fill_zero %m : memref<4xf64>
  // ATOMIC: enzyme.affine_atomic_rmw
  %old = enzyme.affine_atomic_rmw addf %x, %m, (affine_map<(d) -> (d)>) [%i] : (f64, memref<4xf64>) -> f64
  // BINOMIAL: enzyme.binomial_progress
  %n = enzyme.binomial_progress %i, %i : index
  // CONCAT: enzyme.concat
  %xs = enzyme.concat(%x, %old) : (f64, f64) -> tensor<2xf64>
  return %n, %xs : index, tensor<2xf64>
}
