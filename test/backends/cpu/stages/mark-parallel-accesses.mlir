// RUN: enzyme-opt %s --enzyme-mark-parallel-accesses | FileCheck %s
// RUN: enzyme-opt %s --enzyme-lower-to-llvm | FileCheck %s --check-prefix=LLVM
!m = memref<?x?xf64>
!v = memref<?xf64>

// LLVM: #[[GROUP:.*]] = #llvm.access_group
// LLVM: #[[PARALLEL:.*]] = #llvm.loop_annotation<parallelAccesses = #[[GROUP]]>

// CHECK-LABEL: func.func @two_rows(
// CHECK: enzyme.parallel_accesses
// LLVM-LABEL: llvm.func @two_rows(
// LLVM: llvm.load {{.*}}access_groups = [#[[GROUP]]]
// LLVM: llvm.store {{.*}}access_groups = [#[[GROUP]]]
// LLVM: llvm.br {{.*}}loop_annotation = #[[PARALLEL]]
func.func @two_rows(%a: !m, %i: index, %k: index, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %j = %c1 to %n step %c1 {
    %x = memref.load %a[%k, %j] : !m
    memref.store %x, %a[%i, %j] : !m
  }
  return
}

// CHECK-LABEL: func.func @halves(
// CHECK: enzyme.parallel_accesses
func.func @halves(%a: !v, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %j = %c1 to %n step %c1 {
    %far = arith.addi %j, %n : index
    %x = memref.load %a[%far] : !v
    memref.store %x, %a[%j] : !v
  }
  return
}

// CHECK-LABEL: func.func @gather(
// CHECK: enzyme.parallel_accesses
func.func @gather(%a: !v, %b: !v {llvm.noalias}, %at: memref<?xindex>, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %j = %c1 to %n step %c1 {
    %k = memref.load %at[%j] : memref<?xindex>
    %x = memref.load %a[%k] : !v
    memref.store %x, %b[%j] : !v
  }
  return
}

// A recurrence, and two buffers that may overlap.
// CHECK-LABEL: func.func @dependent(
// CHECK-NOT: enzyme.parallel_accesses
// LLVM-LABEL: llvm.func @dependent(
// LLVM-NOT: access_groups
func.func @dependent(%a: !v, %b: !v, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %j = %c1 to %n step %c1 {
    %before = arith.subi %j, %c1 : index
    %x = memref.load %a[%before] : !v
    memref.store %x, %a[%j] : !v
  }
  scf.for %j = %c1 to %n step %c1 {
    %x = memref.load %a[%j] : !v
    memref.store %x, %b[%j] : !v
  }
  return
}
