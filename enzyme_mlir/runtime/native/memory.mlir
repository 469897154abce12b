// Memory for compiled code. Freed blocks wait in the bins of an arena, so that a tape that is
// allocated on every call faults its pages in only once. One thread uses an arena at a time.

!arena = !llvm.struct<(
  i64,             // 0: whether it is taken
  !p,              // 1: the next arena
  i64,             // 2: the bytes in its bins
  array<512 x !p>  // 3: the first block of each bin
)>

// The header of a block. Its data follows, and the word before the data points to the header. The
// *owner* of a result is the end of its block's header.
!block = !llvm.struct<(
  !p,              // 0: the next block of its list
  !p,              // 1: the link that points to it
  i64,             // 2: its size, with the header
  i64,             // 3: its bin
  i64,             // 4: how many results lie in it
  array<3 x i64>   // 5: the rest of a cache line
)>
// The size of a header, and the least alignment of a block and of its data.
#line = 64 : i64

llvm.mlir.global internal @arenas(#llvm.zero) : !p

func.func private @aligned_alloc(i64, i64) -> !p
func.func private @calloc(i64, i64) -> !p
func.func private @free(!p)
func.func private @madvise(!p, i64, i32) -> i32

// Returns an arena that no thread is using, or null. Their list only grows, so it needs no lock,
// which a fork might leave held.
func.func @take_arena() -> !p attributes {passthrough = ["noinline"]} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %null = llvm.mlir.zero : !p
  %arenas = llvm.mlir.addressof @arenas : !p
  cf.br ^look(%arenas : !p)
^look(%link: !p):
  %arena = llvm.load %link atomic acquire {alignment = 8} : !p -> !p
  %exists = call @is_set(%arena) : (!p) -> i1
  cf.cond_br %exists, ^claim, ^add
^claim:
  %was = llvm.atomicrmw xchg %arena, %one acquire : !p, i64
  %is_ours = arith.cmpi eq, %was, %zero : i64
  %next_at = llvm.getelementptr %arena[0, 1] : (!p) -> !p, !arena
  cf.cond_br %is_ours, ^done(%arena : !p), ^look(%next_at : !p)
^add:
  %end = llvm.getelementptr %null[1] : (!p) -> !p, !arena
  %size = llvm.ptrtoint %end : !p to i64
  %new = call @calloc(%one, %size) : (i64, i64) -> !p
  %is_made = call @is_set(%new) : (!p) -> i1
  cf.cond_br %is_made, ^append, ^done(%null : !p)
^append:
  %swap = llvm.cmpxchg %link, %null, %new release monotonic : !p, !p
  %won = llvm.extractvalue %swap[1] : !llvm.struct<(!p, i1)>
  %spare = llvm.select %won, %null, %new : i1, !p
  call @free(%spare) : (!p) -> ()
  cf.br ^look(%link : !p)
^done(%taken: !p):
  return %taken : !p
}

func.func @return_arena(%arena: !p) {
  %zero = arith.constant 0 : i64
  llvm.store %zero, %arena atomic release {alignment = 8} : i64, !p
  return
}

// Has `link` point to `block`, which may be null, and the block point back.
func.func private @connect(%link: !p, %block: !p) {
  llvm.store %block, %link : !p, !p
  %exists = call @is_set(%block) : (!p) -> i1
  scf.if %exists {
    %link_at = llvm.getelementptr %block[0, 1] : (!p) -> !p, !block
    llvm.store %link, %link_at : !p, !p
  }
  return
}

func.func private @link(%list: !p, %block: !p) {
  %next = llvm.load %list : !p -> !p
  call @connect(%block, %next) : (!p, !p) -> ()
  call @connect(%list, %block) : (!p, !p) -> ()
  return
}

func.func private @unlink(%block: !p) {
  %link_at = llvm.getelementptr %block[0, 1] : (!p) -> !p, !block
  %link = llvm.load %link_at : !p -> !p
  %next = llvm.load %block : !p -> !p
  call @connect(%link, %next) : (!p, !p) -> ()
  return
}

// Gives every block in the bins back to the C library.
func.func private @flush(%arena: !p) attributes {passthrough = #seldom} {
  %zero = arith.constant 0 : i64
  %cached_at = llvm.getelementptr %arena[0, 2] : (!p) -> !p, !arena
  %first = llvm.getelementptr %arena[0, 3] : (!p) -> !p, !arena
  %end = llvm.getelementptr %arena[1] : (!p) -> !p, !arena
  llvm.store %zero, %cached_at : i64, !p
  cf.br ^look(%first : !p)
^look(%bin: !p):
  %block = llvm.load %bin : !p -> !p
  %exists = call @is_set(%block) : (!p) -> i1
  cf.cond_br %exists, ^drop, ^advance
^drop:
  call @unlink(%block) : (!p) -> ()
  call @free(%block) : (!p) -> ()
  cf.br ^look(%bin : !p)
^advance:
  %next = llvm.getelementptr %bin[1] : (!p) -> !p, !p
  %more = llvm.icmp "ult" %next, %end : !p
  cf.cond_br %more, ^look(%next : !p), ^done
^done:
  return
}

// Large pages spare a large block most of its faults.
func.func private @advise(%block: !p, %size: i64) {
  %huge = arith.constant 0x400000 : i64
  %is_huge = arith.cmpi uge, %size, %huge : i64
  scf.if %is_huge {
    %advice = arith.constant #MADV_HUGEPAGE
    %mask = arith.constant #PAGE_MASK
    %page = llvm.intr.ptrmask %block, %mask : (!p, i64) -> !p
    %refused = func.call @madvise(%page, %size, %advice) : (!p, i64, i32) -> i32
  }
  return
}

// Adds a block to the list `live` and returns its data, or null. Sizes are rounded up to three
// significant bits, and each such size has a bin.
func.func @obtain(%arena: !p, %live: !p, %least_alignment: i64, %bytes: i64) -> !p
    attributes {passthrough = ["noinline"]} {
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %c3 = arith.constant 3 : i64
  %c6 = arith.constant 6 : i64
  %c61 = arith.constant 61 : i64
  %line = arith.constant #line
  %alignment = arith.maxui %least_alignment, %line : i64
  %total = arith.addi %bytes, %alignment : i64
  %last = arith.subi %total, %c1 : i64
  %zeros = math.ctlz %last : i64
  %excess = arith.subi %c61, %zeros : i64
  %shift = arith.maxsi %excess, %c6 : i64
  %leading = arith.shrui %last, %shift : i64
  %steps = arith.addi %leading, %c1 : i64
  %size = arith.shli %steps, %shift : i64
  %row = arith.shli %shift, %c3 : i64
  %bin = arith.addi %row, %leading : i64
  %list = llvm.getelementptr %arena[0, 3, %bin] : (!p, i64) -> !p, !arena
  %kept = llvm.load %list : !p -> !p
  %is_kept = call @is_set(%kept) : (!p) -> i1
  cf.cond_br %is_kept, ^reuse, ^fresh
^reuse:
  call @unlink(%kept) : (!p) -> ()
  %cached_at = llvm.getelementptr %arena[0, 2] : (!p) -> !p, !arena
  %cached = llvm.load %cached_at : !p -> i64
  %less = arith.subi %cached, %size : i64
  llvm.store %less, %cached_at : i64, !p
  cf.br ^hand_out(%kept : !p)
^fresh:
  %new = call @aligned_alloc(%line, %size) : (i64, i64) -> !p
  %is_made = call @is_set(%new) : (!p) -> i1
  cf.cond_br %is_made, ^label, ^none
^none:
  call @flush(%arena) : (!p) -> ()
  return %new : !p
^label:
  call @advise(%new, %size) : (!p, i64) -> ()
  %size_at = llvm.getelementptr %new[0, 2] : (!p) -> !p, !block
  %bin_at = llvm.getelementptr %new[0, 3] : (!p) -> !p, !block
  llvm.store %size, %size_at : i64, !p
  llvm.store %bin, %bin_at : i64, !p
  cf.br ^hand_out(%new : !p)
^hand_out(%block: !p):
  %results_at = llvm.getelementptr %block[0, 4] : (!p) -> !p, !block
  llvm.store %c0, %results_at : i64, !p
  call @link(%live, %block) : (!p, !p) -> ()
  %mask = arith.subi %c0, %alignment : i64
  %latest = llvm.getelementptr %block[%alignment] : (!p, i64) -> !p, i8
  %data = llvm.intr.ptrmask %latest, %mask : (!p, i64) -> !p
  %block_at = llvm.getelementptr %data[-1] : (!p) -> !p, !p
  llvm.store %block, %block_at : !p, !p
  return %data : !p
}

// Puts a block that is in no list in its bin. When the bins are full, what they hold makes way.
func.func private @retire(%arena: !p, %block: !p) attributes {passthrough = ["noinline"]} {
  %limit = arith.constant 0x10000000 : i64
  %size_at = llvm.getelementptr %block[0, 2] : (!p) -> !p, !block
  %size = llvm.load %size_at : !p -> i64
  %is_too_large = arith.cmpi ugt, %size, %limit : i64
  scf.if %is_too_large {
    func.call @free(%block) : (!p) -> ()
  } else {
    %cached_at = llvm.getelementptr %arena[0, 2] : (!p) -> !p, !arena
    %cached = llvm.load %cached_at : !p -> i64
    %sum = arith.addi %cached, %size : i64
    %is_full = arith.cmpi ugt, %sum, %limit : i64
    scf.if %is_full {
      func.call @flush(%arena) : (!p) -> ()
    }
    %now_cached = arith.select %is_full, %size, %sum : i64
    llvm.store %now_cached, %cached_at : i64, !p
    %bin_at = llvm.getelementptr %block[0, 3] : (!p) -> !p, !block
    %bin = llvm.load %bin_at : !p -> i64
    %list = llvm.getelementptr %arena[0, 3, %bin] : (!p, i64) -> !p, !arena
    func.call @link(%list, %block) : (!p, !p) -> ()
  }
  return
}

func.func @give_back(%arena: !p, %data: !p) {
  %block_at = llvm.getelementptr %data[-1] : (!p) -> !p, !p
  %block = llvm.load %block_at : !p -> !p
  call @unlink(%block) : (!p) -> ()
  call @retire(%arena, %block) : (!p, !p) -> ()
  return
}

// Retires the blocks of the list `live`, but for those that hold results if it `has_results`.
func.func @sweep(%arena: !p, %live: !p, %has_results: i1) {
  %zero = arith.constant 0 : i64
  cf.br ^look
^look:
  %block = llvm.load %live : !p -> !p
  %exists = call @is_set(%block) : (!p) -> i1
  cf.cond_br %exists, ^weigh, ^done
^weigh:
  call @unlink(%block) : (!p) -> ()
  %results_at = llvm.getelementptr %block[0, 4] : (!p) -> !p, !block
  %results = llvm.load %results_at : !p -> i64
  %holds_any = arith.cmpi ne, %results, %zero : i64
  %stays = arith.andi %has_results, %holds_any : i1
  cf.cond_br %stays, ^look, ^drop
^drop:
  call @retire(%arena, %block) : (!p, !p) -> ()
  cf.br ^look
^done:
  return
}

// Counts a result at `address` in its block of the list `live`, and returns its owner. Returns null
// if it lies in none, or if it must be `alone` and is not.
func.func @count_result(%live: !p, %address: !p, %alone: i1) -> !p
    attributes {passthrough = #seldom} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %null = llvm.mlir.zero : !p
  cf.br ^look(%live : !p)
^look(%link: !p):
  %block = llvm.load %link : !p -> !p
  %exists = call @is_set(%block) : (!p) -> i1
  cf.cond_br %exists, ^compare, ^none
^compare:
  %size_at = llvm.getelementptr %block[0, 2] : (!p) -> !p, !block
  %size = llvm.load %size_at : !p -> i64
  %start = llvm.ptrtoint %block : !p to i64
  %place = llvm.ptrtoint %address : !p to i64
  %distance = arith.subi %place, %start : i64
  %holds = arith.cmpi ult, %distance, %size : i64
  cf.cond_br %holds, ^weigh, ^look(%block : !p)
^weigh:
  %results_at = llvm.getelementptr %block[0, 4] : (!p) -> !p, !block
  %results = llvm.load %results_at : !p -> i64
  %is_shared = arith.cmpi ne, %results, %zero : i64
  %is_refused = arith.andi %alone, %is_shared : i1
  cf.cond_br %is_refused, ^none, ^count
^count:
  %more = arith.addi %results, %one : i64
  llvm.store %more, %results_at : i64, !p
  %owner = llvm.getelementptr %block[1] : (!p) -> !p, !block
  return %owner : !p
^none:
  return %null : !p
}

// Compiled code takes what this returns for a new allocation, which nothing else can reach.
func.func @_mlir_enzyme_adopt(%buffer: !p) -> !p attributes {passthrough = #seldom} {
  return %buffer : !p
}

// Returns a buffer for a result, which is its own owner, or null.
func.func @_mlir_enzyme_buffer(%bytes: i64) -> !p attributes {passthrough = #seldom} {
  %one = arith.constant 1 : i64
  %true = arith.constant true
  %null = llvm.mlir.zero : !p
  %live = llvm.alloca %one x !p : (i64) -> !p
  llvm.store %null, %live : !p, !p
  %arena = call @take_arena() : () -> !p
  %is_taken = call @is_set(%arena) : (!p) -> i1
  %buffer = scf.if %is_taken -> !p {
    %data = func.call @obtain(%arena, %live, %one, %bytes) : (!p, !p, i64, i64) -> !p
    func.call @return_arena(%arena) : (!p) -> ()
    %owner = func.call @count_result(%live, %data, %true) : (!p, !p, i1) -> !p
    scf.yield %owner : !p
  } else {
    scf.yield %null : !p
  }
  return %buffer : !p
}

// Gives up a result, on any thread. The last one of a block takes it back to an arena.
func.func @_mlir_enzyme_release(%owner: !p) attributes {passthrough = #seldom} {
  %one = arith.constant 1 : i64
  %is_ours = call @is_set(%owner) : (!p) -> i1
  cf.cond_br %is_ours, ^count, ^done
^count:
  %block = llvm.getelementptr %owner[-1] : (!p) -> !p, !block
  %results_at = llvm.getelementptr %block[0, 4] : (!p) -> !p, !block
  %results = llvm.atomicrmw sub %results_at, %one acq_rel : !p, i64
  %is_last = arith.cmpi eq, %results, %one : i64
  cf.cond_br %is_last, ^recycle, ^done
^recycle:
  %arena = call @take_arena() : () -> !p
  %is_taken = call @is_set(%arena) : (!p) -> i1
  scf.if %is_taken {
    func.call @retire(%arena, %block) : (!p, !p) -> ()
    func.call @return_arena(%arena) : (!p) -> ()
  } else {
    func.call @free(%block) : (!p) -> ()
  }
  cf.br ^done
^done:
  return
}
