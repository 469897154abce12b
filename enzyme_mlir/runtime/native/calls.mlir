// A call of compiled code: what it has allocated, and the way out of it when a check fails.

// It lies on the stack. A thread finds its innermost one under `#KEY`.
!call = !llvm.struct<(
  !p,               // 0: the first of the blocks that it has allocated and not freed
  !p,               // 1: its arena
  !p,               // 2: its guard against interrupts
  array<128 x i64>  // 3: room for the `jmp_buf` of any C library
)>
// The status of a call for which the runtime itself finds no memory.
#no_memory = -1 : i32

func.func private @pthread_getspecific(i64) -> !p
func.func private @pthread_setspecific(i64, !p) -> i32
func.func private @_setjmp(!p) -> i32 attributes {passthrough = ["returns_twice"]}
func.func private @_longjmp(!p, i32) attributes {passthrough = ["noreturn"]}

// Returns the thread's innermost call, or null.
func.func @innermost() -> !p {
  %key = arith.constant #KEY
  %call = call @pthread_getspecific(%key) : (i64) -> !p
  return %call : !p
}

// Returns that call, which must exist, with its arena and its guard.
func.func @current() -> (!p, !p, !p) {
  %call = call @innermost() : () -> !p
  %arena_at = llvm.getelementptr %call[0, 1] : (!p) -> !p, !call
  %guard_at = llvm.getelementptr %call[0, 2] : (!p) -> !p, !call
  %arena = llvm.load %arena_at : !p -> !p
  %guard = llvm.load %guard_at : !p -> !p
  return %call, %arena, %guard : !p, !p, !p
}

// Calls `body(frame)`, frees what that leaves, and returns 0 or the status that it failed with.
func.func @run(%arena: !p, %guard: !p, %body: !p, %frame: !p) -> i32
    attributes {passthrough = ["noinline"]} {
  %fine = arith.constant 0 : i32
  %one = arith.constant 1 : i64
  %null = llvm.mlir.zero : !p
  %call = llvm.alloca %one x !call : (i64) -> !p
  %arena_at = llvm.getelementptr %call[0, 1] : (!p) -> !p, !call
  %guard_at = llvm.getelementptr %call[0, 2] : (!p) -> !p, !call
  %jump = llvm.getelementptr %call[0, 3] : (!p) -> !p, !call
  llvm.store %null, %call : !p, !p
  llvm.store %arena, %arena_at : !p, !p
  llvm.store %guard, %guard_at : !p, !p
  %shielded = call @exposure(%guard) : (!p) -> i64
  %key = arith.constant #KEY
  %outer = call @innermost() : () -> !p
  %entered = call @pthread_setspecific(%key, %call) : (i64, !p) -> i32
  %status = call @_setjmp(%jump) : (!p) -> i32
  %is_fine = arith.cmpi eq, %status, %fine : i32
  scf.if %is_fine {
    func.call @expose(%guard) : (!p) -> ()
    llvm.call %body(%frame) : !p, (!p) -> ()
  }
  call @set_exposure(%guard, %shielded) : (!p, i64) -> ()
  %left = call @pthread_setspecific(%key, %outer) : (i64, !p) -> i32
  call @sweep(%arena, %call, %is_fine) : (!p, !p, i1) -> ()
  return %status : i32
}

// What every entry does with its body.
func.func @_mlir_enzyme_enter(%body: !p, %frame: !p) -> i32 {
  %arena = call @take_arena() : () -> !p
  %is_taken = call @is_set(%arena) : (!p) -> i1
  %status = scf.if %is_taken -> i32 {
    %returned = func.call @run_guarded(%arena, %body, %frame) : (!p, !p, !p) -> i32
    func.call @return_arena(%arena) : (!p) -> ()
    scf.yield %returned : i32
  } else {
    %no_memory = arith.constant #no_memory
    scf.yield %no_memory : i32
  }
  return %status : i32
}

// Runs a part of the current call, from behind a shield, and catches its failure.
func.func @_mlir_enzyme_attempt(%body: !p, %frame: !p) -> i32 attributes {passthrough = #seldom} {
  %call, %arena, %guard = call @current() : () -> (!p, !p, !p)
  %status = call @run(%arena, %guard, %body, %frame) : (!p, !p, !p, !p) -> i32
  return %status : i32
}

func.func @_mlir_enzyme_fail(%status: i32) attributes {passthrough = #seldom} {
  %zero = arith.constant 0 : i64
  %call, %arena, %guard = call @current() : () -> (!p, !p, !p)
  call @set_exposure(%guard, %zero) : (!p, i64) -> ()
  %jump = llvm.getelementptr %call[0, 3] : (!p) -> !p, !call
  call @_longjmp(%jump, %status) : (!p, i32) -> ()
  llvm.unreachable
}

func.func @_mlir_memref_to_llvm_aligned_alloc(%alignment: i64, %bytes: i64) -> !p {
  %one = arith.constant 1 : i64
  %call, %arena, %guard = call @current() : () -> (!p, !p, !p)
  call @raise_shields(%guard, %one) : (!p, i64) -> ()
  %data = call @obtain(%arena, %call, %alignment, %bytes) : (!p, !p, i64, i64) -> !p
  call @lower_shields(%guard, %one) : (!p, i64) -> ()
  return %data : !p
}

// The caller's buffers come with a null allocation, so freeing one does nothing.
func.func @_mlir_memref_to_llvm_free(%data: !p) {
  %one = arith.constant 1 : i64
  %is_ours = call @is_set(%data) : (!p) -> i1
  scf.if %is_ours {
    %call, %arena, %guard = func.call @current() : () -> (!p, !p, !p)
    func.call @raise_shields(%guard, %one) : (!p, i64) -> ()
    func.call @give_back(%arena, %data) : (!p, !p) -> ()
    func.call @lower_shields(%guard, %one) : (!p, i64) -> ()
  }
  return
}

// Lets the result whose address is at `data_at` outlive the call, and returns its owner. A tensor
// comes with its size, and is copied unless it has a block to itself. A memref comes with -1.
// The shield stays up, so that no interrupt comes between this and the return.
func.func @_mlir_enzyme_keep(%data_at: !p, %bytes: i64) -> !p attributes {passthrough = #seldom} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %call, %arena, %guard = call @current() : () -> (!p, !p, !p)
  call @raise_shields(%guard, %one) : (!p, i64) -> ()
  %is_tensor = arith.cmpi sge, %bytes, %zero : i64
  %data = llvm.load %data_at : !p -> !p
  %owner = call @count_result(%call, %data, %is_tensor) : (!p, !p, i1) -> !p
  %is_owned = call @is_set(%owner) : (!p) -> i1
  %must_copy = arith.cmpi ugt, %is_tensor, %is_owned : i1
  cf.cond_br %must_copy, ^allocate, ^done(%owner : !p)
^allocate:
  %room = arith.maxui %bytes, %one : i64
  %copy = call @obtain(%arena, %call, %one, %room) : (!p, !p, i64, i64) -> !p
  %is_made = call @is_set(%copy) : (!p) -> i1
  cf.cond_br %is_made, ^copy, ^fail
^fail:
  %no_memory = arith.constant #no_memory
  call @_mlir_enzyme_fail(%no_memory) : (i32) -> ()
  llvm.unreachable
^copy:
  "llvm.intr.memcpy"(%copy, %data, %bytes) <{isVolatile = false}> : (!p, !p, i64) -> ()
  llvm.store %copy, %data_at : !p, !p
  %new_owner = call @count_result(%call, %copy, %is_tensor) : (!p, !p, i1) -> !p
  cf.br ^done(%new_owner : !p)
^done(%kept: !p):
  return %kept : !p
}
