// Every derivative rule that is written in TableGen.

include "Arith.td"
include "Complex.td"
include "LLVM.td"
include "Math.td"

// The other rules of StableHLO are in StableHLO.td, and are built with its own ops.
foreach name = ["ceil", "compare", "floor", "is_finite", "round_nearest_afz", "round_nearest_even",
                "sign", "get_dimension_size", "rng_bit_generator"] in
  def : Inactive<"stablehlo." # name>;
def : Inactive<"chlo.constant_like">;

foreach name = ["enzyme.ignore_derivatives", "memref.dim", "memref.rank", "tensor.dim",
                "tensor.rank", "enzyme.depth"] in
  def : Inactive<name>;
