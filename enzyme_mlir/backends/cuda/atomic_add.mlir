// An atomic sum that keeps subnormals, which `atom.add.f32` flushes in global memory.
llvm.func internal @enzyme_atomic_add_f32(%address: !llvm.ptr, %term: f32) -> f32
    attributes {always_inline, sym_visibility = "private"} {
  // 2^-101. A subnormal is under half the spacing of the numbers around a term this large, and a
  // sum with that term is zero or normal. So flushing changes nothing.
  %least = llvm.mlir.constant(0x0D000000 : f32) : f32
  %size = llvm.intr.fabs(%term) : (f32) -> f32
  %is_large = llvm.fcmp "uge" %size, %least : f32
  llvm.cond_br %is_large, ^hardware, ^software
^hardware:
  %found = llvm.atomicrmw fadd %address, %term monotonic : !llvm.ptr, f32
  llvm.return %found : f32
^software:
  %guess = llvm.load %address : !llvm.ptr -> i32
  llvm.br ^add(%guess : i32)
^add(%old_bits: i32):
  %old = llvm.bitcast %old_bits : i32 to f32
  %new = llvm.fadd %old, %term : f32
  %new_bits = llvm.bitcast %new : f32 to i32
  // A term that leaves the element as it is, as zero does, contends with no other thread.
  %is_unchanged = llvm.icmp "eq" %new_bits, %old_bits : i32
  llvm.cond_br %is_unchanged, ^done, ^swap
^swap:
  %outcome = llvm.cmpxchg %address, %old_bits, %new_bits monotonic monotonic : !llvm.ptr, i32
  %current = llvm.extractvalue %outcome[0] : !llvm.struct<(i32, i1)>
  %is_swapped = llvm.extractvalue %outcome[1] : !llvm.struct<(i32, i1)>
  llvm.cond_br %is_swapped, ^done, ^add(%current : i32)
^done:
  llvm.return %old : f32
}
