// RUN: enzyme-opt %s --enzyme-drop-unused-functions --split-input-file --verify-diagnostics | FileCheck %s --implicit-check-not=@unused

// CHECK: func.func private @used
func.func private @used() { return }
func.func private @unused_callee() { return }
func.func private @unused() {
  call @unused_callee() : () -> ()
  return
}
func.func @main() {
  call @used() : () -> ()
  return
}

// -----

func.func private @refused(%x: memref<4xf64, affine_map<(i) -> (i floordiv 2)>>) { // expected-error {{needs a strided layout}}
  return
}
