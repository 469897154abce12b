// RUN: enzyme-opt %s --enzyme-expand=memory-budget=4K --Rpass=checkpointed 2>&1 | FileCheck %s

#carry = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>]
#result = [#enzyme<activity enzyme_activenoneed>]

// CHECK-DAG: :[[@LINE+2]]:11: remark: checkpointed when the tape would exceed the memory budget of 4,096 bytes{{$}}
func.func private @converge(%x: f64, %least: f64) -> f64 {
  %last = scf.while (%y = %x) : (f64) -> f64 {
    %more = arith.cmpf ogt, %y, %least : f64
    scf.condition(%more) %y : f64
  } do {
  ^bb0(%y: f64):
    %next = math.sin %y : f64
    scf.yield %next : f64
  }
  return %last : f64
}
// CHECK-DAG: :[[@LINE+4]]:13: remark: not checkpointed, however large its tape: only the run tells its size
func.func private @in_branch(%x: f64, %least: f64) -> f64 {
  %any = arith.cmpf ogt, %x, %least : f64
  %result = scf.if %any -> f64 {
    %last = scf.while (%y = %x) : (f64) -> f64 {
      %next = math.sin %y : f64
      %more = arith.cmpf ogt, %next, %least : f64
      scf.condition(%more) %next : f64
    } do {
    ^bb0(%y: f64):
      scf.yield %y : f64
    }
    scf.yield %last : f64
  } else {
    scf.yield %x : f64
  }
  return %result : f64
}
// CHECK-DAG: :[[@LINE+3]]:11: remark: checkpointed when {{.*}} bytes, by a guess
func.func private @in_loop(%x: f64, %steps: index) -> f64 {
  %least = arith.constant 0.5 : f64
  %last = affine.for %t = 0 to %steps iter_args(%y = %x) -> f64 {
    %raised = math.exp %y : f64
    %next = func.call @converge(%raised, %least) : (f64, f64) -> f64
    affine.yield %next : f64
  }
  return %last : f64
}

// A loop without effects is counted first, and the loop that then replaces it has the checkpoints.
// CHECK: func.func private @converge.{{.*}}schedule
func.func @main(%x: f64, %n: index) -> (f64, f64, f64) {
  %a = enzyme.autodiff @converge(%x, %x, %x) {activity = #carry, ret_activity = #result}
      : (f64, f64, f64) -> f64
  %b = enzyme.autodiff @in_branch(%x, %x, %x) {activity = #carry, ret_activity = #result}
      : (f64, f64, f64) -> f64
  %c = enzyme.autodiff @in_loop(%x, %n, %x) {activity = #carry, ret_activity = #result}
      : (f64, index, f64) -> f64
  return %a, %b, %c : f64, f64, f64
}
