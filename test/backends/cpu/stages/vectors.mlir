// RUN: enzyme-opt %s --enzyme-attach-target=vector-bits=256 --enzyme-cut-wide-vectors | FileCheck %s
// RUN: enzyme-opt %s --enzyme-convert-to-llvm | FileCheck %s --check-prefix=HALF

// CHECK-LABEL: @uneven(
// CHECK: llvm.fadd {{.*}} : vector<4xf64>
// CHECK-NEXT: llvm.fadd {{.*}} : vector<2xf64>
// CHECK-NOT: vector<6xf64>
llvm.func @uneven(%p: !llvm.ptr) {
  %x = llvm.load %p : !llvm.ptr -> vector<6xf64>
  %y = llvm.fadd %x, %x : vector<6xf64>
  llvm.store %y, %p : vector<6xf64>, !llvm.ptr
  llvm.return
}

// HALF-LABEL: @halves(
// HALF-NEXT: llvm.load {{.*}} -> vector<4xi16>
// HALF: llvm.func weak @__truncsfbf2(%{{.*}}: f32) -> bf16
// HALF-NOT: @__extendhfsf2
llvm.func @halves(%p: !llvm.ptr, %q: !llvm.ptr) {
  %x = llvm.load %p : !llvm.ptr -> vector<4xbf16>
  llvm.store %x, %q : vector<4xbf16>, !llvm.ptr
  llvm.return
}
