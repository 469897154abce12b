// RUN: enzyme-opt %s --enzyme-refuse-for-cuda --split-input-file --verify-diagnostics | FileCheck %s

// CHECK: module {
// CHECK-NEXT: func.func @wrapped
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
