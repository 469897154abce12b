// The stages that only the CPU back end has.

def NoteSourceLoops : Stage<"enzyme-note-source-loops",
    "backends.cpu.llvm_remarks.note_source_loops",
    "If remarks are wanted, record which loops the user wrote">;
def MarkEntries : Stage<"enzyme-mark-entries", "backends.cpu.entry.mark_entries",
    "Mark the functions that Python can call, and their buffers as distinct"> {
  let options = [BoolOption<"overlapping", "overlapping", "Their buffers may share memory.">];
}
def MarkParallelAccesses : Optimization<"enzyme-mark-parallel-accesses",
    "backends.cpu.parallel_accesses.mark_parallel_accesses",
    "Mark for LLVM's vectorizer the innermost loops that carry no dependence through memory">;

def MarkPointerAccesses : Stage<"enzyme-mark-pointer-accesses",
    "backends.cpu.llvm.pointers.mark_pointer_accesses",
    "Tell the program's own accesses through pointers from those that lowering will add"> {
  let options = [BoolOption<"check-bounds", "check_bounds", "Their bounds will be checked.">];
}
def EmitEntries : Stage<"enzyme-emit-entries", "backends.cpu.entry.emit_entries",
    "Give each marked function an entry that takes its arguments from a frame">;
def HandOverResults : Stage<"enzyme-hand-over-results", "backends.cpu.hand_over.hand_over_results",
    "Compute an entry's large results in its caller's buffers, and describe the dynamic ones">;
def AvoidLibraryNames : Stage<"enzyme-avoid-library-names",
    "backends.cpu.library.avoid_library_names",
    "Rename private symbols that have the name of a library function">;
def CallMathFunctions : Stage<"enzyme-call-math-functions",
    "codegen.maths.functions.call_math_functions",
    "Supply the math functions that LLVM lacks or cannot vectorize">;
def SplitLongFunctions : Optimization<"enzyme-split-long-functions",
    "backends.cpu.long_functions.split_long_functions",
    "Split functions so long or so deeply nested that LLVM would be slow on them">;
def ConvertToLLVM : Stage<"enzyme-convert-to-llvm", "backends.cpu.conversion.convert_to_llvm",
    "Convert loops, buffers and vectors to the LLVM dialect"> {
  let options = [
    BoolOption<"hosted", "hosted", "Allocate and fail through our runtime.">,
    BoolOption<"negative-strides", "negative_strides", "Buffers may have negative strides.">
  ];
}

// The rest work on the LLVM dialect.

def CutWideVectors : Optimization<"enzyme-cut-wide-vectors",
    "backends.cpu.llvm.wide_vectors.cut_wide_vectors",
    "Cut vectors that LLVM would handle badly into registers">;
def CutLongChains : Stage<"enzyme-cut-long-chains", "backends.cpu.llvm.chains.cut_long_chains",
    "Bound the chains of arithmetic and of inlined calls, on which LLVM would be slow or crash">;
def MergeTasks : Optimization<"enzyme-merge-tasks", "backends.cpu.launches.merge_tasks",
    "Keep one of the tasks that are the same">;
def CheckPointers : Stage<"enzyme-check-pointers", "backends.cpu.llvm.pointers.check_pointers",
    "Assert that each marked access has the bounds and the element type of its object">;
def LaunchTasks : Optimization<"enzyme-launch-tasks", "backends.cpu.launches.launch_tasks",
    "Share the pieces of each task among the runtime's threads">;
def CatchFaults : Stage<"enzyme-catch-faults", "backends.cpu.faults.catch_faults",
    "Have each entry return a status for a failed check, a bad division or a runaway recursion">;
def FinishLLVM : Stage<"enzyme-finish-llvm", "backends.cpu.conversion.finish_llvm",
    "Report on LLVM's vectorizer if remarks are wanted, and remove what only our stages read">;
