// Every derivative rule that is written in TableGen.

include "Arith.td"
include "Complex.td"
include "LLVM.td"
include "Math.td"

foreach name = ["enzyme.ignore_derivatives", "memref.dim", "memref.rank", "tensor.dim",
                "tensor.rank"] in
  def : Inactive<name>;
