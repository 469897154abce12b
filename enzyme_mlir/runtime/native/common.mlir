// Comes first in each part of the runtime. A part is one module, made of several of these files.
// Python defines the attributes whose names are in capitals.

!p = !llvm.ptr
#seldom = ["noinline", "optnone"]

func.func private @is_set(%pointer: !p) -> i1 {
  %null = llvm.mlir.zero : !p
  %is = llvm.icmp "ne" %pointer, %null : !p
  return %is : i1
}
