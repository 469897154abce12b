// RUN: enzyme-opt %s --enzyme-emit-entries --cse | FileCheck %s
// RUN: not enzyme-opt %s --enzyme-emit-entries --enzyme-emit-entries 2>&1 | FileCheck %s --check-prefix=TWICE

// TWICE: emit-entries.mlir:{{.*}} error: this module has its entries already

// CHECK:      func.func private @f(
// CHECK-NOT:  enzyme.entry =
// CHECK:      func.func private @unmarked
// CHECK:      func.func @enzyme.entry(%[[FRAME:.*]]: !llvm.ptr) -> tensor<?xf64>
// CHECK-SAME:   enzyme.entry = "f", enzyme.entry_type = (i8, f32, tensor<?xf64>) -> (f32, tensor<?xf64>)
// CHECK:        %[[N:.*]] = memref.load %{{.*}}[] : memref<i8>
// CHECK:        llvm.getelementptr %[[FRAME]][4]
// CHECK:        %[[X:.*]] = memref.load %{{.*}}[] : memref<f32>
// CHECK:        %[[T:.*]] = "enzyme.read"{{.*}}enzyme.immutable
// CHECK:        %[[R:.*]]:2 = call @f(%[[N]], %[[X]], %[[T]])
// CHECK:        llvm.getelementptr %[[FRAME]][24]
// CHECK:        memref.store %[[R]]#0
// CHECK-NEXT:   return %[[R]]#1
func.func @f(%n: i8, %x: f32, %t: tensor<?xf64>) -> (f32, tensor<?xf64>)
    attributes {enzyme.entry = "f"} {
  return %x, %t : f32, tensor<?xf64>
}

func.func @unmarked() {
  return
}
