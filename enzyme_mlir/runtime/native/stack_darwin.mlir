// The part of stack.mlir that asks macOS.

func.func private @pthread_get_stackaddr_np(!p) -> i64
func.func private @pthread_get_stacksize_np(!p) -> i64

func.func @find_stack(%thread: !p) -> (i64, i64) {
  %top = call @pthread_get_stackaddr_np(%thread) : (!p) -> i64
  %size = call @pthread_get_stacksize_np(%thread) : (!p) -> i64
  return %top, %size : i64, i64
}
