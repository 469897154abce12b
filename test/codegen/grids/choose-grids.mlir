// RUN: enzyme-opt %s --enzyme-choose-grids --cse --Rpass --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @nest
// CHECK: scf.for %[[K:.*]] = {{.*}} {
// CHECK-NEXT: arith.remui %[[K]]
// CHECK-NEXT: arith.divui %[[K]]
// CHECK-NOT: scf.for
// CHECK: } {enzyme.grid}
func.func @nest(%x: memref<?x?xf64>, %a: f64, %m: index, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %m step %c1 {
    scf.for %j = %c0 to %n step %c1 {
      memref.store %a, %x[%i, %j] : memref<?x?xf64>
    }
  }
  return
}

// CHECK-LABEL: @sum
// CHECK: memref.atomic_rmw addf
// CHECK: } {enzyme.grid}
func.func @sum(%x: memref<?xf64> {llvm.noalias}, %start: f64, %n: index) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %sum = scf.for %i = %c0 to %n step %c1 iter_args(%total = %start) -> f64 {
    %a = memref.load %x[%i] : memref<?xf64>
    %next = arith.addf %total, %a : f64
    scf.yield %next : f64
  } {enzyme.parallel}
  return %sum : f64
}

// Threads take the columns, and each meets the rows in their order.
// CHECK-LABEL: @scatter
// CHECK: scf.for
// CHECK: scf.for %{{.*}} = %c0 to %arg3
// CHECK: } {enzyme.grid}
func.func @scatter(%x: memref<?x?xf64> {llvm.noalias}, %keys: memref<?xindex> {llvm.noalias},
    %a: f64, %m: index, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %m step %c1 {
    %k = memref.load %keys[%i] : memref<?xindex>
    scf.for %j = %c0 to %n step %c1 {
      memref.store %a, %x[%k, %j] : memref<?x?xf64>
    }
  }
  return
}

// CHECK-LABEL: @in_order
// CHECK-NOT: enzyme.{{grid|parallel}}
func.func @in_order(%x: memref<?xf64>, %a: f64, %n: index, %more: i1) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  // expected-remark @below {{not on a grid: iterations depend on one another through the store at line 62 and the load at line 61}}
  scf.for %i = %c1 to %n step %c1 {
    %before = arith.subi %i, %c1 : index
    %b = memref.load %x[%before] : memref<?xf64>
    memref.store %b, %x[%i] : memref<?xf64>
  }
  // expected-remark @below {{not on a grid: 9 iterations are too few for a launch}}
  scf.for %i = %c0 to %c9 step %c1 {
    memref.store %a, %x[%i] : memref<?xf64>
  }
  // expected-remark @below {{not on a grid: it is a sequential loop that carries values}}
  %sum = scf.for %i = %c0 to %n step %c1 iter_args(%total = %a) -> f64 {
    %next = arith.addf %total, %a : f64
    scf.yield %next : f64
  }
  // expected-remark @below {{not on a grid: it carries more than reductions and inserted slices}}
  %last = scf.for %i = %c0 to %n step %c1 iter_args(%b = %sum) -> f64 {
    %next = math.sin %b : f64
    scf.yield %next : f64
  } {enzyme.parallel}
  // expected-remark @below {{not on a grid: its trip count is not known when it starts}}
  scf.while : () -> () {
    scf.condition(%more)
  } do {
    scf.yield
  }
  return %last : f64
}

// CHECK-LABEL: @scratch
// CHECK: scf.for
// CHECK: %[[OWN:.*]] = memref.alloc() : memref<f64>
// CHECK: memref.store %{{.*}}, %[[OWN]][]
// CHECK: memref.dealloc %[[OWN]]
// CHECK-NEXT: } {enzyme.grid}
func.func @scratch(%x: memref<?xf64>, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %shared = memref.alloca() : memref<f64>
  scf.for %i = %c0 to %n step %c1 {
    %a = memref.load %x[%i] : memref<?xf64>
    memref.store %a, %shared[] : memref<f64>
    %b = memref.load %shared[] : memref<f64>
    memref.store %b, %x[%i] : memref<?xf64>
  }
  return
}

// CHECK-LABEL: @captured_tensor
// CHECK: %[[BUFFER:.*]] = memref.alloc
// CHECK: enzyme.write{{.*}}%arg0, %[[BUFFER]]
// CHECK: scf.for %[[I:.*]] =
// CHECK-NEXT: memref.load %[[BUFFER]][%[[I]]]
// CHECK: } {enzyme.grid}
// CHECK: memref.dealloc %[[BUFFER]]
func.func @captured_tensor(%t: tensor<?xf64>, %y: memref<?xf64>, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %a = tensor.extract %t[%i] : tensor<?xf64>
    memref.store %a, %y[%i] : memref<?xf64>
  } {enzyme.parallel}
  return
}

// A rotation by one gives each iteration an element of its own.
// CHECK-LABEL: @rotation
// CHECK: memref.store
// CHECK-NEXT: } {enzyme.grid}
func.func @rotation(%x: memref<?xf64>, %a: f64, %m: index, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %next = arith.addi %i, %c1 : index
    %j = arith.remui %next, %n : index
    %old = memref.load %x[%j] : memref<?xf64>
    %new = arith.addf %old, %a fastmath<reassoc> : f64
    memref.store %new, %x[%j] : memref<?xf64>
  }
  return
}

// With another modulus, iterations may meet.
// CHECK-LABEL: @folding
// CHECK: memref.atomic_rmw addf
// CHECK-NEXT: } {enzyme.grid}
func.func @folding(%x: memref<?xf64>, %a: f64, %m: index, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %next = arith.addi %i, %c1 : index
    %j = arith.remui %next, %m : index
    %old = memref.load %x[%j] : memref<?xf64>
    %new = arith.addf %old, %a fastmath<reassoc> : f64
    memref.store %new, %x[%j] : memref<?xf64>
  }
  return
}

// A call without results may allocate what a loop frees.
func.func private @fill(%holder: memref<?xmemref<f64>>, %i: index) {
  %new = memref.alloc() : memref<f64>
  memref.store %new, %holder[%i] : memref<?xmemref<f64>>
  return
}

// CHECK-LABEL: @freeing
// CHECK-NOT: enzyme.grid
func.func @freeing(%n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %holder = memref.alloca(%n) : memref<?xmemref<f64>>
  call @fill(%holder, %c0) : (memref<?xmemref<f64>>, index) -> ()
  // expected-remark @+1 {{it frees a buffer that it did not allocate}}
  scf.for %i = %c0 to %n step %c1 {
    %held = memref.load %holder[%i] : memref<?xmemref<f64>>
    memref.dealloc %held : memref<f64>
  }
  return
}
