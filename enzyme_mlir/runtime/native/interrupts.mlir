// Ending a call from outside. Compiled code does not poll: another thread *nudges* its guard, and
// the call gets a signal. One that Python has made on its main thread then runs Python's pending
// handlers, and leaves if one raises, as it does when a check fails. A worker of the pool just
// leaves. Nothing nudges any other call.
//
// To leave is safe anywhere in a program's own code, which takes no locks. The runtime and foreign
// functions run behind a *shield*, and a nudge waits for that to be lowered.

// Its fields are whole words: MLIR folds offsets before the machine's data layout is known.
!guard = !llvm.struct<(
  i64,  // 0: its exposure, which is 1 in a program's own code and 1 less for each shield
  i64,  // 1: whether a nudge is due
  i64,  // 2: whether the next call of its thread is to take it
  i64   // 3: its thread
)>

llvm.mlir.global internal @main_guard(#llvm.zero) : !guard

func.func private @pthread_self() -> i64
func.func private @pthread_kill(i64, i32) -> i32
func.func private @sigrelse(i32) -> i32
func.func private @signal(i32, !p) -> !p
func.func private @PyEval_SaveThread() -> !p
func.func private @PyEval_RestoreThread(!p)
func.func private @PyGILState_Ensure() -> i32
func.func private @PyGILState_Release(i32)
func.func private @PyErr_CheckSignals() -> i32

func.func @exposure(%guard: !p) -> i64 {
  %exposure = llvm.load %guard atomic monotonic {alignment = 8} : !p -> i64
  return %exposure : i64
}

func.func @set_exposure(%guard: !p, %exposure: i64) {
  llvm.fence syncscope("singlethread") seq_cst
  llvm.store %exposure, %guard atomic monotonic {alignment = 8} : i64, !p
  llvm.fence syncscope("singlethread") seq_cst
  return
}

func.func private @is_exposed(%guard: !p) -> i1 {
  %one = arith.constant 1 : i64
  %exposure = call @exposure(%guard) : (!p) -> i64
  %is = arith.cmpi eq, %exposure, %one : i64
  return %is : i1
}

func.func private @is_due(%guard: !p) -> i1 {
  %at = llvm.getelementptr %guard[0, 1] : (!p) -> !p, !guard
  %due = llvm.load %at atomic monotonic {alignment = 8} : !p -> i64
  %is = arith.trunci %due : i64 to i1
  return %is : i1
}

func.func private @set_due(%guard: !p, %is: i1) {
  %at = llvm.getelementptr %guard[0, 1] : (!p) -> !p, !guard
  %due = arith.extui %is : i1 to i64
  llvm.store %due, %at atomic monotonic {alignment = 8} : i64, !p
  return
}

// Begins a program's own code. A nudge that a worker has left was meant for an earlier loop.
func.func @expose(%guard: !p) {
  %one = arith.constant 1 : i64
  %false = arith.constant false
  %main = llvm.mlir.addressof @main_guard : !p
  %is_other = llvm.icmp "ne" %guard, %main : !p
  scf.if %is_other {
    func.call @set_due(%guard, %false) : (!p, i1) -> ()
  }
  call @set_exposure(%guard, %one) : (!p, i64) -> ()
  return
}

// On the main thread, says whether its next call is to take the main guard, and returns the former
// answer. Elsewhere returns false.
func.func private @offer_main_guard(%is_offered: i1) -> i1 {
  %false = arith.constant false
  %main = llvm.mlir.addressof @main_guard : !p
  %thread_at = llvm.getelementptr %main[0, 3] : (!p) -> !p, !guard
  %main_thread = llvm.load %thread_at : !p -> i64
  %thread = call @pthread_self() : () -> i64
  %is_main = arith.cmpi eq, %thread, %main_thread : i64
  %was_offered = scf.if %is_main -> i1 {
    %at = llvm.getelementptr %main[0, 2] : (!p) -> !p, !guard
    %was = llvm.load %at : !p -> i1
    llvm.store %is_offered, %at : i1, !p
    scf.yield %was : i1
  } else {
    scf.yield %false : i1
  }
  return %was_offered : i1
}

// Runs a call under the main guard if that is offered to it, and else under one of its own.
func.func @run_guarded(%arena: !p, %body: !p, %frame: !p) -> i32 {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %false = arith.constant false
  %own = llvm.alloca %one x !guard : (i64) -> !p
  llvm.store %zero, %own : i64, !p
  %main = llvm.mlir.addressof @main_guard : !p
  %is_offered = call @offer_main_guard(%false) : (i1) -> i1
  %guard = llvm.select %is_offered, %main, %own : i1, !p
  call @set_due(%guard, %false) : (!p, i1) -> ()
  %status = call @run(%arena, %guard, %body, %frame) : (!p, !p, !p, !p) -> i32
  return %status : i32
}

// All that Python adds to a call of an entry: Ctrl-C, and the release of the GIL.
func.func @_mlir_enzyme_call_from_python(%entry: !p, %frame: !p) -> i32 {
  %true = arith.constant true
  %false = arith.constant false
  %state = call @PyEval_SaveThread() : () -> !p
  %0 = call @offer_main_guard(%true) : (i1) -> i1
  %status = llvm.call %entry(%frame) : !p, (!p) -> i32
  %1 = call @offer_main_guard(%false) : (i1) -> i1
  call @PyEval_RestoreThread(%state) : (!p) -> ()
  return %status : i32
}

func.func @raise_shields(%guard: !p, %count: i64) {
  %old = call @exposure(%guard) : (!p) -> i64
  %new = arith.subi %old, %count : i64
  call @set_exposure(%guard, %new) : (!p, i64) -> ()
  return
}

func.func @lower_shields(%guard: !p, %count: i64) {
  %old = call @exposure(%guard) : (!p) -> i64
  %new = arith.addi %old, %count : i64
  call @set_exposure(%guard, %new) : (!p, i64) -> ()
  %is_due = call @is_due(%guard) : (!p) -> i1
  scf.if %is_due {
    func.call @attend(%guard) : (!p) -> ()
  }
  return
}

func.func @_mlir_enzyme_shield(%count: i64) {
  %call, %arena, %guard = call @current() : () -> (!p, !p, !p)
  call @raise_shields(%guard, %count) : (!p, i64) -> ()
  return
}

func.func @_mlir_enzyme_unshield(%count: i64) {
  %call, %arena, %guard = call @current() : () -> (!p, !p, !p)
  call @lower_shields(%guard, %count) : (!p, i64) -> ()
  return
}

// Returns the guard of a worker's call, which other threads may nudge from now on.
func.func @_mlir_enzyme_enrol() -> !p attributes {passthrough = #seldom} {
  %call, %arena, %guard = call @current() : () -> (!p, !p, !p)
  %thread = call @pthread_self() : () -> i64
  %thread_at = llvm.getelementptr %guard[0, 3] : (!p) -> !p, !guard
  llvm.store %thread, %thread_at : i64, !p
  return %guard : !p
}

// Answers a nudge from behind a shield, with 0 or the status to leave with. What a handler raises
// stays with the thread, and ctypes raises it when the call has left.
func.func @_mlir_enzyme_answer() -> i32 attributes {passthrough = #seldom} {
  %false = arith.constant false
  %fine = arith.constant 0 : i32
  %interrupted = arith.constant -2 : i32
  %main = llvm.mlir.addressof @main_guard : !p
  %call, %arena, %guard = call @current() : () -> (!p, !p, !p)
  %is_due = call @is_due(%guard) : (!p) -> i1
  %is_main = llvm.icmp "eq" %guard, %main : !p
  %is_pythons_turn = arith.andi %is_due, %is_main : i1
  %leaves = scf.if %is_pythons_turn -> i1 {
    %gil = func.call @PyGILState_Ensure() : () -> i32
    %checked = func.call @PyErr_CheckSignals() : () -> i32
    func.call @set_due(%guard, %false) : (!p, i1) -> ()
    func.call @PyGILState_Release(%gil) : (i32) -> ()
    %has_raised = arith.cmpi ne, %checked, %fine : i32
    scf.yield %has_raised : i1
  } else {
    scf.yield %is_due : i1
  }
  %status = arith.select %leaves, %interrupted, %fine : i32
  return %status : i32
}

// Answers a nudge, unless a shield is up.
func.func private @attend(%guard: !p) attributes {passthrough = #seldom} {
  %fine = arith.constant 0 : i32
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %signal = arith.constant #SIGNAL
  %is_exposed = call @is_exposed(%guard) : (!p) -> i1
  scf.if %is_exposed {
    func.call @set_exposure(%guard, %zero) : (!p, i64) -> ()
    // The signal is blocked while its handler runs, and a jump out of that would leave it so.
    %0 = func.call @sigrelse(%signal) : (i32) -> i32
    %status = func.call @_mlir_enzyme_answer() : () -> i32
    %leaves = arith.cmpi ne, %status, %fine : i32
    scf.if %leaves {
      func.call @_mlir_enzyme_fail(%status) : (i32) -> ()
    }
    func.call @set_exposure(%guard, %one) : (!p, i64) -> ()
  }
  return
}

llvm.func @on_signal(%number: i32) attributes {passthrough = #seldom} {
  %innermost = func.call @innermost() : () -> !p
  %is_in_call = func.call @is_set(%innermost) : (!p) -> i1
  scf.if %is_in_call {
    %call, %arena, %guard = func.call @current() : () -> (!p, !p, !p)
    func.call @attend(%guard) : (!p) -> ()
  }
  llvm.return
}

func.func @_mlir_enzyme_nudge(%guard: !p) attributes {passthrough = #seldom} {
  %true = arith.constant true
  call @set_due(%guard, %true) : (!p, i1) -> ()
  %is_exposed = call @is_exposed(%guard) : (!p) -> i1
  llvm.fence seq_cst
  scf.if %is_exposed {
    %thread_at = llvm.getelementptr %guard[0, 3] : (!p) -> !p, !guard
    %thread = llvm.load %thread_at : !p -> i64
    %number = arith.constant #SIGNAL
    %0 = func.call @pthread_kill(%thread, %number) : (i64, i32) -> i32
  }
  return
}

// Installs the handler, and returns the main thread's guard.
func.func @_mlir_enzyme_watch(%main_thread: i64) -> !p attributes {passthrough = #seldom} {
  %zero = arith.constant 0 : i64
  %guard = llvm.mlir.addressof @main_guard : !p
  %thread_at = llvm.getelementptr %guard[0, 3] : (!p) -> !p, !guard
  llvm.store %main_thread, %thread_at : i64, !p
  call @set_exposure(%guard, %zero) : (!p, i64) -> ()
  %number = arith.constant #SIGNAL
  %handler = llvm.mlir.addressof @on_signal : !p
  %0 = call @signal(%number, %handler) : (i32, !p) -> !p
  return %guard : !p
}
