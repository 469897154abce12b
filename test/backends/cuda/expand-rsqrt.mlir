// RUN: enzyme-opt %s --enzyme-expand-rsqrt | FileCheck %s

// CHECK: %[[ROOT:.*]] = math.sqrt %arg0
// CHECK: arith.divf %{{.*}}, %[[ROOT]]
// CHECK: math.rsqrt %arg0 fastmath<afn>
func.func @f(%x: f32) -> (f32, f32) {
  %exact = math.rsqrt %x : f32
  %estimate = math.rsqrt %x fastmath<afn> : f32
  return %exact, %estimate : f32, f32
}
