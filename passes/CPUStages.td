// The stages that only the CPU back end has.

def HostedOption : BoolOption<"hosted", "hosted", "The code will run with our runtime.">;

def NoteSourceLoops : Stage<"enzyme-note-source-loops",
    "backends.cpu.llvm_remarks.note_source_loops",
    "If remarks are wanted, record which loops the user wrote">;
def MarkEntries : Stage<"enzyme-mark-entries", "backends.cpu.exports.mark_entries",
    "Mark the functions that Python can call, and their buffers as distinct"> {
  let options = [BoolOption<"overlapping", "overlapping", "Their buffers may share memory.">];
}
def MarkPointerAccesses : Stage<"enzyme-mark-pointer-accesses",
    "backends.cpu.llvm.pointers.mark_pointer_accesses",
    "Tell the program's own accesses through pointers from those that lowering will add"> {
  let options = [BoolOption<"check-bounds", "check_bounds", "Their bounds will be checked.">];
}
def EmitEntries : Stage<"enzyme-emit-entries", "backends.cpu.entry.emit_entries",
    "Give each marked function an entry that takes its arguments from a frame">;
def HandOverResults : Stage<"enzyme-hand-over-results", "backends.cpu.hand_over.hand_over_results",
    "Compute an entry's large results in its caller's buffers, and describe the dynamic ones">;
def RefuseForCPU : Stage<"enzyme-refuse-for-cpu", "backends.cpu.conversion.refuse_for_cpu",
    "Refuse what the CPU back end would drop"> {
  let options = [HostedOption];
}
def AvoidLibraryNames : Stage<"enzyme-avoid-library-names",
    "backends.cpu.library.avoid_library_names",
    "Rename private symbols that have the name of a library function">;
def CallMathFunctions : Stage<"enzyme-call-math-functions",
    "codegen.maths.functions.call_math_functions",
    "Supply the math functions that LLVM lacks or cannot vectorize">;
def LowerAssertions : Stage<"enzyme-lower-assertions", "backends.cpu.failures.lower_assertions",
    "Number the assertions, and have one that fails leave through the runtime">;
def ConvertToLLVM : Stage<"enzyme-convert-to-llvm", "backends.cpu.conversion.convert_to_llvm",
    "Convert loops, buffers and vectors to the LLVM dialect"> {
  let options = [HostedOption];
}

// The rest work on the LLVM dialect.

def LowerHalves : Stage<"enzyme-lower-halves", "backends.cpu.llvm.halves.lower_halves",
    "Move bf16 as integers, and define the conversions of 16-bit floats that LLVM may call">;
def CutWideVectors : Optimization<"enzyme-cut-wide-vectors",
    "backends.cpu.llvm.wide_vectors.cut_wide_vectors",
    "Cut vectors that LLVM would handle badly into registers">;
def FenceLongChains : Stage<"enzyme-fence-long-chains",
    "backends.cpu.llvm.fences.fence_long_chains",
    "Bound the chains of arithmetic on which LLVM would exhaust its stack">;
def MergeTasks : Optimization<"enzyme-merge-tasks", "backends.cpu.launches.merge_tasks",
    "Keep one of the tasks that are the same">;
def LimitInlining : Optimization<"enzyme-limit-inlining",
    "backends.cpu.llvm.linking.limit_inlining", "Stop LLVM's inlining every 16 calls deep">;
def CheckPointers : Stage<"enzyme-check-pointers", "backends.cpu.llvm.pointers.check_pointers",
    "Assert that each marked access has the bounds and the element type of its object">;
def LaunchTasks : Optimization<"enzyme-launch-tasks", "backends.cpu.launches.launch_tasks",
    "Share the pieces of each task among the runtime's threads">;
def CheckDivisions : Stage<"enzyme-check-divisions", "backends.cpu.llvm.divisions.check_divisions",
    "Assert that no integer division is by zero or overflows">;
def CheckRecursion : Stage<"enzyme-check-recursion", "backends.cpu.llvm.recursion.check_recursion",
    "Assert that a recursion has room on the stack">;
def ShieldForeignCalls : Stage<"enzyme-shield-foreign-calls",
    "backends.cpu.llvm.shields.shield_foreign_calls",
    "Postpone interrupts during calls of foreign code">;
def AllowNegativeStrides : Stage<"enzyme-allow-negative-strides",
    "backends.cpu.conversion.allow_negative_strides",
    "Remove the promise that no term of an address is negative">;
def EncloseEntries : Stage<"enzyme-enclose-entries", "backends.cpu.entry.enclose_entries",
    "Run each entry in a call of the runtime, and have it return a status">;
def RemarkOnLLVM : Stage<"enzyme-remark-on-llvm", "backends.cpu.llvm_remarks.remark_on_llvm",
    "If remarks are wanted, report what LLVM's vectorizer will do with those loops">;
def StripMarks : Stage<"enzyme-strip-marks", "backends.cpu.conversion.strip_marks",
    "Remove the attributes that only our stages read">;
