// The part of stack.mlir that asks Linux.

func.func private @pthread_getattr_np(!p, !p) -> i32
func.func private @pthread_attr_getstack(!p, !p, !p) -> i32
func.func private @pthread_attr_destroy(!p) -> i32

func.func @find_stack(%thread: !p) -> (i64, i64) {
  %fine = arith.constant 0 : i32
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %words = arith.constant 32 : i64
  %options = llvm.alloca %words x i64 : (i64) -> !p
  %bottom_at = llvm.alloca %one x i64 : (i64) -> !p
  %size_at = llvm.alloca %one x i64 : (i64) -> !p
  llvm.store %zero, %bottom_at : i64, !p
  llvm.store %zero, %size_at : i64, !p
  %status = call @pthread_getattr_np(%thread, %options) : (!p, !p) -> i32
  %is_found = arith.cmpi eq, %status, %fine : i32
  scf.if %is_found {
    %0 = func.call @pthread_attr_getstack(%options, %bottom_at, %size_at) : (!p, !p, !p) -> i32
    %1 = func.call @pthread_attr_destroy(%options) : (!p) -> i32
  }
  %bottom = llvm.load %bottom_at : !p -> i64
  %size = llvm.load %size_at : !p -> i64
  %top = arith.addi %bottom, %size : i64
  return %top, %size : i64, i64
}
