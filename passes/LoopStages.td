// The stages that order, tile and vectorize loops on buffers.

def RaiseContractions : Optimization<"enzyme-raise-contractions",
    "codegen.nests.raise_contractions",
    "Block and distribute loop nests, and make a linalg op of each contraction in them">;

def InterchangeLoops : Optimization<"enzyme-interchange-loops",
    "codegen.nests.interchange.interchange_loops",
    "Of two loops that sum into memory, put inside the one that walks along rows">;

def UnrollCoordinates : Optimization<"enzyme-unroll-coordinates",
    "codegen.innermost.unrolling.unroll_coordinates",
    "Unroll the loops over the few coordinates of a point, in a loop over pairs of points">;
def UnrollWindows : Optimization<"enzyme-unroll-windows",
    "codegen.innermost.unrolling.unroll_windows",
    "Unroll the short loops of a window that slides along a row and adds to it">;
def SplitIndexSets : Optimization<"enzyme-split-index-sets",
    "codegen.innermost.index_splitting.split_index_sets",
    "Cut an innermost loop at the one iteration in which it meets an element that it keeps using">;
def PromoteToRegisters : Optimization<"enzyme-promote-to-registers",
    "codegen.innermost.register_promotion.promote_to_registers",
    "Keep in a register an element that an innermost loop never leaves">;
def PredictiveCommoning : Optimization<"enzyme-predictive-commoning",
    "codegen.innermost.predictive_commoning.predictive_commoning",
    "Keep in a register an element that one iteration stores and the next ones load">;

def PackLanes : Optimization<"enzyme-pack-lanes", "codegen.lane_packing.pack_lanes",
    "Give a derivative shadows whose lanes are adjacent, as copies if need be">;
def TileTimeLoops : Optimization<"enzyme-tile-time-loops",
    "codegen.loops.time_tiling.tile_time_loops",
    "Run several time steps of a stencil with lanes on each part of its grid">;

def VectorizePartially : Optimization<"enzyme-vectorize-partially",
    "codegen.innermost.partial_vectorization.vectorize_partially",
    "Give a loop of its own to the part of an innermost loop that could run on vectors">;

def PrefetchLanes : Optimization<"enzyme-prefetch-lanes",
    "codegen.innermost.prefetching.prefetch_lanes",
    "Fetch into the cache the lanes that an innermost loop will soon reach">;

def LowerTransfers : Stage<"enzyme-lower-transfers", "codegen.loops.transfers.lower_transfers",
    "Lower vector transfers and strided copies">;
def AllowFusedProducts : Stage<"enzyme-allow-fused-products",
    "codegen.named_products.allow_fused_products",
    "Let linalg's named products and convolutions use fused multiply-add">;
def TileContractions : Optimization<"enzyme-tile-contractions",
    "codegen.contractions.tile_contractions",
    "Make a kernel, tiled for registers, caches and threads, of each contraction on buffers">;
def ScheduleLinalg : Optimization<"enzyme-schedule-linalg", "codegen.loops.schedule.schedule_linalg",
    "Interchange the loops of each linalg op on buffers, and vectorize long reductions">;
def InlineBaseCases : Optimization<"enzyme-inline-base-cases",
    "codegen.base_cases.inline_base_cases", "Inline the base case of a small recursive function">;
def VectorizeShortLoops : Optimization<"enzyme-vectorize-short-loops",
    "codegen.loops.short.vectorize_short_loops",
    "Run all iterations of a short static loop at once, in one vector">;
def StripMineLanes : Optimization<"enzyme-strip-mine-lanes", "codegen.loops.strips.strip_mine_lanes",
    "Run a series of short loops once for each register of lanes">;
def LowerComplex : Stage<"enzyme-lower-complex", "codegen.maths.complex.lower_complex",
    "Lower complex arithmetic, accurately over the whole range">;
def LowerMath : Stage<"enzyme-lower-math", "codegen.maths.math_ops.lower_math",
    "Supply the math functions that LLVM lacks or cannot vectorize">;
