// The stages that order, tile and vectorize loops on buffers.

def UnrollWideLoops : Optimization<"enzyme-unroll-wide-loops",
    "codegen.loops.unroll.unroll_wide_loops",
    "Unroll short loops that store vectors wider than a register">;
def LowerTransfers : Stage<"enzyme-lower-transfers", "codegen.loops.transfers.lower_transfers",
    "Lower strided copies, and small vector transfers">;
def TileLinalg : Optimization<"enzyme-tile-linalg", "codegen.loops.tiles.tile_linalg",
    "Keep tiles of the result in registers, in matrix products, convolutions and the like">;
def InterchangeLinalg : Optimization<"enzyme-interchange-linalg",
    "codegen.loops.interchange.interchange_linalg",
    "Move innermost the loop of a generic that walks memory by unit steps">;
def VectorizeReductions : Optimization<"enzyme-vectorize-reductions",
    "codegen.loops.vector_reductions.vectorize_reductions",
    "Run the long reduction loops of generics on vectors">;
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
