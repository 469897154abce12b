include "Common.td"

// The arithmetic of this dialect expands to `arith` and `math`, and has their rules.
foreach name = ["icmp", "intr.is.fpclass", "intr.llrint", "intr.llround", "intr.lrint",
                "intr.lround"] in
  def : Inactive<"llvm." # name>;
