// RUN: enzyme-opt %s --enzyme-make-entries --split-input-file --verify-diagnostics | FileCheck %s

// CHECK: func.func private @f(
// CHECK: func.func @f.entry(%[[X:.*]]: memref<?xf64> {llvm.noalias}, %[[A:.*]]: f64)
// CHECK-SAME: enzyme.entry = "f", enzyme.signature = (tensor<?xf64>, f64) -> tensor<?xf64>
// CHECK-NEXT: %[[T:.*]] = {{.*}}enzyme.read{{.*}}%[[X]]
// CHECK-NEXT: call @f(%[[T]], %[[A]])
func.func @f(%x: tensor<?xf64>, %a: f64) -> tensor<?xf64> {
  return %x : tensor<?xf64>
}

// -----

// expected-error @below {{a CUDA program cannot pass !llvm.ptr to or from @f}}
func.func @f(%x: !llvm.ptr) {
  return
}

// -----

// CHECK: module {
// CHECK-NEXT: func.func private @wrapped
module {
  module {
    func.func @wrapped() {
      return
    }
  }
}

// -----

func.func private @beside()
// expected-error @below {{a CUDA program is one module, with none nested in it}}
module {}
