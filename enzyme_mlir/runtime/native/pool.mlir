// The threads that share the pieces of a parallel loop.
//
// One loop runs at a time. Its caller takes pieces from the front and the workers take them from
// the back, so a thread tends to meet the same data again, and the caller never waits for a worker
// that has not begun. A loop that finds the pool busy, with another call or with a loop around it,
// runs its pieces in order by itself.

// The task, its context, and the first index, the end and the step of the pieces.
!loop = !llvm.struct<(!p, !p, i64, i64, i64)>

// What all threads write, in a cache line of its own.
!progress = !llvm.struct<(
  i64,            // 0: the first open piece, and above bit 32 the end of the open pieces
  i64,            // 1: how many pieces are unfinished
  i64,            // 2: all ones, or a status and above bit 32 the rank of the failure
  array<5 x i64>
)>

!pool = !llvm.struct<(
  i64,              // 0: whether it is busy
  i64,              // 1: how many workers it has started
  i64,              // 2: how many of them sleep
  array<16 x i64>,  // 3: room for the mutex of any C library
  array<16 x i64>   // 4: and for the condition that workers sleep on
)>

llvm.mlir.global internal @pool(#llvm.zero) {alignment = 64} : !pool
llvm.mlir.global internal @loop(#llvm.zero) {alignment = 64} : !loop
llvm.mlir.global internal @progress(#llvm.zero) {alignment = 64} : !progress
// The guard of each worker that has begun, by its number from 1.
llvm.mlir.global internal @guards(#llvm.zero) : !llvm.array<128 x !p>

func.func private @pthread_attr_init(!p) -> i32
func.func private @pthread_attr_setstacksize(!p, i64) -> i32
func.func private @pthread_attr_destroy(!p) -> i32
func.func private @pthread_create(!p, !p, !p, !p) -> i32
func.func private @pthread_mutex_init(!p, !p) -> i32
func.func private @pthread_mutex_lock(!p) -> i32
func.func private @pthread_mutex_unlock(!p) -> i32
func.func private @pthread_cond_init(!p, !p) -> i32
func.func private @pthread_cond_wait(!p, !p) -> i32
func.func private @pthread_cond_broadcast(!p) -> i32
func.func private @sched_yield() -> i32

// calls.mlir and interrupts.mlir
func.func private @_mlir_enzyme_enter(!p, !p) -> i32
func.func private @_mlir_enzyme_attempt(!p, !p) -> i32
func.func private @_mlir_enzyme_fail(i32)
func.func private @_mlir_enzyme_shield(i64)
func.func private @_mlir_enzyme_unshield(i64)
func.func private @_mlir_enzyme_enrol() -> !p
func.func private @_mlir_enzyme_nudge(!p)
func.func private @_mlir_enzyme_answer() -> i32

// Begins without workers. So does a forked child, which may have been made in the middle of a loop.
func.func @_mlir_enzyme_start_pool() attributes {passthrough = #seldom} {
  %zero = arith.constant 0 : i64
  %null = llvm.mlir.zero : !p
  %blank = llvm.mlir.zero : !pool
  %pool = llvm.mlir.addressof @pool : !p
  %open_at = llvm.mlir.addressof @progress : !p
  %mutex = llvm.getelementptr %pool[0, 3] : (!p) -> !p, !pool
  %wake = llvm.getelementptr %pool[0, 4] : (!p) -> !p, !pool
  llvm.store %blank, %pool : !pool, !p
  llvm.store %zero, %open_at : i64, !p
  %0 = call @pthread_mutex_init(%mutex, %null) : (!p, !p) -> i32
  %1 = call @pthread_cond_init(%wake, %null) : (!p, !p) -> i32
  return
}

func.func private @pair(%high: i32, %low: i32) -> i64 {
  %c32 = arith.constant 32 : i64
  %wide_high = arith.extui %high : i32 to i64
  %wide_low = arith.extui %low : i32 to i64
  %shifted = arith.shli %wide_high, %c32 : i64
  %word = arith.ori %shifted, %wide_low : i64
  return %word : i64
}

// Returns the word at `at`, with its high half and its low one.
func.func private @halves(%at: !p) -> (i64, i32, i32) {
  %c32 = arith.constant 32 : i64
  %word = llvm.load %at atomic seq_cst {alignment = 8} : !p -> i64
  %shifted = arith.shrui %word, %c32 : i64
  %high = arith.trunci %shifted : i64 to i32
  %low = arith.trunci %word : i64 to i32
  return %word, %high, %low : i64, i32, i32
}

func.func private @is_open() -> i1 {
  %open_at = llvm.mlir.addressof @progress : !p
  %word, %back, %front = call @halves(%open_at) : (!p) -> (i64, i32, i32)
  %is = arith.cmpi ult, %front, %back : i32
  return %is : i1
}

// The failure of the lowest rank counts. A piece has its number plus 1, and an interrupt has 0.
func.func private @report(%rank: i32, %status: i32) {
  %zero = arith.constant 0 : i32
  %has_failed = arith.cmpi ne, %status, %zero : i32
  scf.if %has_failed {
    %is_interrupt = arith.cmpi slt, %status, %zero : i32
    %true_rank = arith.select %is_interrupt, %zero, %rank : i32
    %failure = func.call @pair(%true_rank, %status) : (i32, i32) -> i64
    %progress = llvm.mlir.addressof @progress : !p
    %failure_at = llvm.getelementptr %progress[0, 2] : (!p) -> !p, !progress
    %0 = llvm.atomicrmw umin %failure_at, %failure seq_cst : !p, i64
  }
  return
}

llvm.func @run_piece(%piece_at: !p) {
  %number = llvm.load %piece_at : !p -> i32
  %piece = arith.extui %number : i32 to i64
  %loop_at = llvm.mlir.addressof @loop : !p
  %loop = llvm.load %loop_at : !p -> !loop
  %task = llvm.extractvalue %loop[0] : !loop
  %context = llvm.extractvalue %loop[1] : !loop
  %first = llvm.extractvalue %loop[2] : !loop
  %end = llvm.extractvalue %loop[3] : !loop
  %step = llvm.extractvalue %loop[4] : !loop
  %skipped = arith.muli %piece, %step : i64
  %start = arith.addi %first, %skipped : i64
  %next = arith.addi %start, %step : i64
  %stop = arith.minsi %next, %end : i64
  llvm.call %task(%start, %stop, %context) : !p, (i64, i64, !p) -> ()
  llvm.return
}

// Runs pieces until none is open. Those after a failed one are skipped.
func.func private @take_pieces(%from_front: i1) attributes {passthrough = ["noinline"]} {
  %c1 = arith.constant 1 : i32
  %one = arith.constant 1 : i64
  %piece_at = llvm.alloca %one x i32 : (i64) -> !p
  %run_piece = llvm.mlir.addressof @run_piece : !p
  %open_at = llvm.mlir.addressof @progress : !p
  %unfinished_at = llvm.getelementptr %open_at[0, 1] : (!p) -> !p, !progress
  %failure_at = llvm.getelementptr %open_at[0, 2] : (!p) -> !p, !progress
  cf.br ^look
^look:
  %word, %back, %front = call @halves(%open_at) : (!p) -> (i64, i32, i32)
  %is_open = arith.cmpi ult, %front, %back : i32
  cf.cond_br %is_open, ^claim, ^done
^claim:
  %last = arith.subi %back, %c1 : i32
  %piece = arith.select %from_front, %front, %last : i32
  %rank = arith.addi %piece, %c1 : i32
  %new_back = arith.select %from_front, %back, %last : i32
  %new_front = arith.select %from_front, %rank, %front : i32
  %rest = call @pair(%new_back, %new_front) : (i32, i32) -> i64
  %swap = llvm.cmpxchg %open_at, %word, %rest seq_cst seq_cst : !p, i64
  %won = llvm.extractvalue %swap[1] : !llvm.struct<(i64, i1)>
  scf.if %won {
    %failure:3 = func.call @halves(%failure_at) : (!p) -> (i64, i32, i32)
    %is_wanted = arith.cmpi ult, %rank, %failure#1 : i32
    scf.if %is_wanted {
      llvm.store %piece, %piece_at : i32, !p
      %status = func.call @_mlir_enzyme_attempt(%run_piece, %piece_at) : (!p, !p) -> i32
      func.call @report(%rank, %status) : (i32, i32) -> ()
    }
    %0 = llvm.atomicrmw sub %unfinished_at, %one seq_cst : !p, i64
  }
  cf.br ^look
^done:
  return
}

// A worker's life is one call, which is shielded but for its pieces.
llvm.func @work(%guard_at: !p) attributes {passthrough = #seldom} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %false = arith.constant false
  // How often it looks for work before it sleeps.
  %patience = arith.constant 500 : i64
  %pool = llvm.mlir.addressof @pool : !p
  %sleepers_at = llvm.getelementptr %pool[0, 2] : (!p) -> !p, !pool
  %mutex = llvm.getelementptr %pool[0, 3] : (!p) -> !p, !pool
  %wake = llvm.getelementptr %pool[0, 4] : (!p) -> !p, !pool
  func.call @_mlir_enzyme_shield(%one) : (i64) -> ()
  %guard = func.call @_mlir_enzyme_enrol() : () -> !p
  llvm.store %guard, %guard_at atomic release {alignment = 8} : !p, !p
  cf.br ^look(%patience : i64)
^look(%left: i64):
  %is_open = func.call @is_open() : () -> i1
  cf.cond_br %is_open, ^take, ^idle
^take:
  func.call @take_pieces(%false) : (i1) -> ()
  cf.br ^look(%patience : i64)
^idle:
  %0 = func.call @sched_yield() : () -> i32
  %less = arith.subi %left, %one : i64
  %is_tired = arith.cmpi eq, %less, %zero : i64
  cf.cond_br %is_tired, ^lie_down, ^look(%less : i64)
^lie_down:
  %1 = func.call @pthread_mutex_lock(%mutex) : (!p) -> i32
  %2 = llvm.atomicrmw add %sleepers_at, %one seq_cst : !p, i64
  %has_opened = func.call @is_open() : () -> i1
  cf.cond_br %has_opened, ^get_up, ^sleep
^sleep:
  %3 = func.call @pthread_cond_wait(%wake, %mutex) : (!p, !p) -> i32
  cf.br ^get_up
^get_up:
  %4 = llvm.atomicrmw sub %sleepers_at, %one seq_cst : !p, i64
  %5 = func.call @pthread_mutex_unlock(%mutex) : (!p) -> i32
  cf.br ^look(%patience : i64)
}

llvm.func @start_worker(%guard_at: !p) -> !p attributes {passthrough = #seldom} {
  %work = llvm.mlir.addressof @work : !p
  %0 = func.call @_mlir_enzyme_enter(%work, %guard_at) : (!p, !p) -> i32
  llvm.return %guard_at : !p
}

// Starts the workers that `pieces` can use, and wakes all. One that the system refuses is done
// without.
func.func private @rouse(%pieces: i64) {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %words = arith.constant 32 : i64
  %stack_bytes = arith.constant 0x800000 : i64
  %null = llvm.mlir.zero : !p
  %thread = llvm.alloca %one x i64 : (i64) -> !p
  %options = llvm.alloca %words x i64 : (i64) -> !p
  %start = llvm.mlir.addressof @start_worker : !p
  %pool = llvm.mlir.addressof @pool : !p
  %started_at = llvm.getelementptr %pool[0, 1] : (!p) -> !p, !pool
  %guards = llvm.mlir.addressof @guards : !p
  %threads = arith.constant #THREADS
  %wanted = arith.minui %threads, %pieces : i64
  %started = llvm.load %started_at : !p -> i64
  %present = arith.addi %started, %one : i64
  scf.for %number = %present to %wanted step %one : i64 {
    %guard_at = llvm.getelementptr %guards[%number] : (!p, i64) -> !p, !p
    llvm.store %null, %guard_at : !p, !p
    llvm.store %number, %started_at : i64, !p
    %0 = func.call @pthread_attr_init(%options) : (!p) -> i32
    %1 = func.call @pthread_attr_setstacksize(%options, %stack_bytes) : (!p, i64) -> i32
    %2 = func.call @pthread_create(%thread, %options, %start, %guard_at) : (!p, !p, !p, !p) -> i32
    %3 = func.call @pthread_attr_destroy(%options) : (!p) -> i32
  }
  %sleepers_at = llvm.getelementptr %pool[0, 2] : (!p) -> !p, !pool
  %sleepers = llvm.load %sleepers_at atomic seq_cst {alignment = 8} : !p -> i64
  %any_sleeps = arith.cmpi ne, %sleepers, %zero : i64
  scf.if %any_sleeps {
    %mutex = llvm.getelementptr %pool[0, 3] : (!p) -> !p, !pool
    %wake = llvm.getelementptr %pool[0, 4] : (!p) -> !p, !pool
    %0 = func.call @pthread_mutex_lock(%mutex) : (!p) -> i32
    %1 = func.call @pthread_mutex_unlock(%mutex) : (!p) -> i32
    %2 = func.call @pthread_cond_broadcast(%wake) : (!p) -> i32
  }
  return
}

// Passes an interrupt of the loop's caller on to the workers.
func.func private @relay_interrupt(%failure_at: !p) {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i64
  %guards = llvm.mlir.addressof @guards : !p
  %pool = llvm.mlir.addressof @pool : !p
  %started_at = llvm.getelementptr %pool[0, 1] : (!p) -> !p, !pool
  %started = llvm.load %started_at : !p -> i64
  %threads = arith.addi %started, %one : i64
  %failure, %rank, %status = call @halves(%failure_at) : (!p) -> (i64, i32, i32)
  %is_stopping = arith.cmpi eq, %rank, %zero : i32
  scf.if %is_stopping {
    scf.for %number = %one to %threads step %one : i64 {
      %guard_at = llvm.getelementptr %guards[%number] : (!p, i64) -> !p, !p
      %guard = llvm.load %guard_at atomic acquire {alignment = 8} : !p -> !p
      %has_begun = func.call @is_set(%guard) : (!p) -> i1
      scf.if %has_begun {
        func.call @_mlir_enzyme_nudge(%guard) : (!p) -> ()
      }
    }
  } else {
    %answer = func.call @_mlir_enzyme_answer() : () -> i32
    func.call @report(%zero, %answer) : (i32, i32) -> ()
  }
  return
}

// Calls `task(start, stop, context)` for each piece. If the loop `is_elastic`, a piece is as long
// as leaves one for each thread.
func.func @_mlir_enzyme_share(%task: !p, %context: !p, %first: i64, %end: i64, %least: i64,
                              %is_elastic: i1) {
  %c0 = arith.constant 0 : i32
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %none = arith.constant -1 : i64
  %true = arith.constant true
  // How often it looks for the last piece before it yields, which on a busy host is slow.
  %patience = arith.constant 0x80000 : i64
  %busy_at = llvm.mlir.addressof @pool : !p
  %loop_at = llvm.mlir.addressof @loop : !p
  %open_at = llvm.mlir.addressof @progress : !p
  %unfinished_at = llvm.getelementptr %open_at[0, 1] : (!p) -> !p, !progress
  %failure_at = llvm.getelementptr %open_at[0, 2] : (!p) -> !p, !progress
  call @_mlir_enzyme_shield(%one) : (i64) -> ()
  %swap = llvm.cmpxchg %busy_at, %zero, %one acquire monotonic : !p, i64
  %is_ours = llvm.extractvalue %swap[1] : !llvm.struct<(i64, i1)>
  cf.cond_br %is_ours, ^post, ^alone
^alone:
  call @_mlir_enzyme_unshield(%one) : (i64) -> ()
  llvm.call %task(%first, %end, %context) : !p, (i64, i64, !p) -> ()
  return
^post:
  %threads = arith.constant #THREADS
  %span = arith.subi %end, %first : i64
  %last = arith.subi %span, %one : i64
  %fewer = arith.divui %last, %threads : i64
  %share = arith.addi %fewer, %one : i64
  %longest = arith.maxui %share, %least : i64
  %step = arith.select %is_elastic, %longest, %least : i64
  %0 = llvm.mlir.poison : !loop
  %1 = llvm.insertvalue %task, %0[0] : !loop
  %2 = llvm.insertvalue %context, %1[1] : !loop
  %3 = llvm.insertvalue %first, %2[2] : !loop
  %4 = llvm.insertvalue %end, %3[3] : !loop
  %loop = llvm.insertvalue %step, %4[4] : !loop
  llvm.store %loop, %loop_at : !loop, !p
  %earlier = arith.divui %last, %step : i64
  %pieces = arith.addi %earlier, %one : i64
  llvm.store %none, %failure_at : i64, !p
  llvm.store %pieces, %unfinished_at : i64, !p
  %back = arith.trunci %pieces : i64 to i32
  %word = call @pair(%back, %c0) : (i32, i32) -> i64
  llvm.store %word, %open_at atomic seq_cst {alignment = 8} : i64, !p
  call @rouse(%pieces) : (i64) -> ()
  call @take_pieces(%true) : (i1) -> ()
  cf.br ^wait(%zero : i64)
^wait(%spins: i64):
  %unfinished = llvm.load %unfinished_at atomic seq_cst {alignment = 8} : !p -> i64
  %is_finished = arith.cmpi eq, %unfinished, %zero : i64
  cf.cond_br %is_finished, ^leave, ^spin
^spin:
  %is_tired = arith.cmpi uge, %spins, %patience : i64
  scf.if %is_tired {
    func.call @relay_interrupt(%failure_at) : (!p) -> ()
    %5 = func.call @sched_yield() : () -> i32
  }
  %more_spins = arith.addi %spins, %one : i64
  cf.br ^wait(%more_spins : i64)
^leave:
  %failure, %rank, %status = call @halves(%failure_at) : (!p) -> (i64, i32, i32)
  llvm.store %zero, %busy_at atomic seq_cst {alignment = 8} : i64, !p
  %has_failed = arith.cmpi ne, %failure, %none : i64
  scf.if %has_failed {
    func.call @_mlir_enzyme_fail(%status) : (i32) -> ()
  }
  call @_mlir_enzyme_unshield(%one) : (i64) -> ()
  return
}
