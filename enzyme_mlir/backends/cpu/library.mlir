// What the stages of the CPU back end may have a program call. Each is copied in when it is needed.

!p = !llvm.ptr
!bounds = !llvm.struct<(i64, i64, i64)>
#hidden_state = #llvm.memory_effects<other = none, argMem = none, inaccessibleMem = readwrite,
                                     errnoMem = none, targetMem0 = none, targetMem1 = none>

// The runtime defines these.
llvm.func @_mlir_enzyme_enter(!p, !p) -> i32
llvm.func @_mlir_enzyme_adopt(!p) -> (!p {llvm.noalias}) attributes {no_unwind, will_return}
llvm.func @_mlir_enzyme_keep(!p, i64) -> !p
llvm.func @_mlir_enzyme_fail(i32) attributes {passthrough = ["noreturn", "cold"]}
llvm.func @_mlir_enzyme_share(!p, !p, i64, i64, i64, i1)
llvm.func @_mlir_enzyme_shield(i64) attributes {no_unwind, memory_effects = #hidden_state}
llvm.func @_mlir_enzyme_unshield(i64) attributes {no_unwind, memory_effects = #hidden_state}
llvm.func @_mlir_enzyme_stack_limit() -> i64
    attributes {passthrough = [["memory", "0"], "nounwind", "willreturn"]}

// The table ends with a null start. An address at the end of an array, or in two, is not found.
llvm.func internal @_mlir_enzyme_find_bounds(%table: !p, %address: i64, %unknown: !bounds) -> !bounds {
  %zero = llvm.mlir.constant(0 : i64) : i64
  %false = llvm.mlir.constant(false) : i1
  llvm.br ^look(%table, %false, %unknown : !p, i1, !bounds)
^look(%at: !p, %was_met: i1, %found: !bounds):
  %entry = llvm.load %at : !p -> !bounds
  %start = llvm.extractvalue %entry[0] : !bounds
  %is_last = llvm.icmp "eq" %start, %zero : i64
  llvm.cond_br %is_last, ^done, ^compare
^compare:
  %size = llvm.extractvalue %entry[1] : !bounds
  %offset = llvm.sub %address, %start : i64
  %is_inside = llvm.icmp "ult" %offset, %size : i64
  %is_met = llvm.icmp "ule" %offset, %size : i64
  %inner = llvm.select %is_inside, %entry, %unknown : i1, !bounds
  %only = llvm.select %was_met, %unknown, %inner : i1, !bounds
  %best = llvm.select %is_met, %only, %found : i1, !bounds
  %either = llvm.or %was_met, %is_met : i1
  %next = llvm.getelementptr %at[1] : (!p) -> !p, !bounds
  llvm.br ^look(%next, %either, %best : !p, i1, !bounds)
^done:
  llvm.return %found : !bounds
}
