// How far down its stack a thread may recurse. `@find_stack`, in the file for this system, returns
// the top and the size of a thread's stack, or zeros.

func.func private @pthread_self() -> !p
func.func private @pthread_getspecific(i64) -> i64
func.func private @pthread_setspecific(i64, i64) -> i32

// interrupts.mlir
func.func private @_mlir_enzyme_shield(i64)
func.func private @_mlir_enzyme_unshield(i64)

// Returns the lowest address at which a recursion may have a frame. Each thread asks the system
// once. A stack that it does not describe has the limit 0.
func.func @_mlir_enzyme_stack_limit() -> i64 {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %four = arith.constant 4 : i64
  // This is left for what the last frame calls, or a quarter of the stack if that is less.
  %most_reserved = arith.constant 0x100000 : i64
  // This is used of a stack that has no limit.
  %most_used = arith.constant 0x40000000 : i64
  %key = arith.constant #KEY
  %known = call @pthread_getspecific(%key) : (i64) -> i64
  %is_known = arith.cmpi ne, %known, %zero : i64
  %limit = scf.if %is_known -> i64 {
    scf.yield %known : i64
  } else {
    func.call @_mlir_enzyme_shield(%one) : (i64) -> ()
    %thread = func.call @pthread_self() : () -> !p
    %top, %size = func.call @find_stack(%thread) : (!p) -> (i64, i64)
    %quarter = arith.divui %size, %four : i64
    %reserve = arith.minui %quarter, %most_reserved : i64
    %rest = arith.subi %size, %reserve : i64
    %usable = arith.minui %rest, %most_used : i64
    %found = arith.subi %top, %usable : i64
    %0 = func.call @pthread_setspecific(%key, %found) : (i64, i64) -> i32
    func.call @_mlir_enzyme_unshield(%one) : (i64) -> ()
    scf.yield %found : i64
  }
  return %limit : i64
}
