// RUN: enzyme-opt %s --enzyme-mark-parallel-accesses | FileCheck %s
// RUN: enzyme-opt %s --enzyme-lower-to-llvm=disable=enzyme-predictive-commoning \
// RUN:   | FileCheck %s --check-prefix=LLVM
!m = memref<?x?xf64>
!v = memref<?xf64>

// LLVM: #[[GROUP:.*]] = #llvm.access_group
// LLVM: #[[PARALLEL:.*]] = #llvm.loop_annotation<{{.*}}parallelAccesses = #[[GROUP]]>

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

// Accesses along a row stay in their order.
// CHECK-LABEL: func.func @consecutive(
// CHECK: enzyme.parallel_accesses
func.func @consecutive(%a: !m, %x: f64, %i: index, %k: index, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %j = %c1 to %n step %c1 {
    memref.store %x, %a[%i, %j] : !m
    %y = memref.load %a[%k, %j] : !m
    memref.store %y, %a[%i, %j] : !m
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

// LLVM would join the two stores, and so move the first past a load that may read what it wrote.
// CHECK-LABEL: func.func @interleaved(
// CHECK-NOT: enzyme.parallel_accesses
func.func @interleaved(%a: !m, %x: f64, %i: index, %k: index, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %j = %c1 to %n step %c1 {
    %even = arith.addi %j, %j : index
    %odd = arith.addi %even, %c1 : index
    memref.store %x, %a[%i, %even] : !m
    %y = memref.load %a[%k, %even] : !m
    memref.store %y, %a[%i, %odd] : !m
  }
  return
}
