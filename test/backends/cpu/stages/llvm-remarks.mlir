// RUN: enzyme-opt %s --enzyme-finish-llvm --Rpass 2>&1 | FileCheck %s --implicit-check-not=remark:

// CHECK: kernel.c:3:5: remark: not vectorized: it calls a function that has no vector form (in @f)
// CHECK: module {
module attributes {enzyme.source_loops = [loc("kernel.c":3:5)]} {
  llvm.func @step(i64) -> i1

  llvm.func @f(%n: i64) {
    llvm.br ^again loc("kernel.c":3:5)
  ^again:
    %more = llvm.call @step(%n) : (i64) -> i1
    llvm.cond_br %more, ^again, ^done
  ^done:
    llvm.br ^unlisted
  ^unlisted:
    %still = llvm.call @step(%n) : (i64) -> i1
    llvm.cond_br %still, ^unlisted, ^end
  ^end:
    llvm.return
  }
}
