// The stages that order, tile and vectorize loops on buffers.

def UnrollWideLoops : Optimization<"enzyme-unroll-wide-loops",
    "codegen.registers.unroll.unroll_wide_loops",
    "Unroll short loops that store vectors wider than a register">;
def ScheduleLinalg : Stage<"enzyme-schedule-linalg", "codegen.loops.linalg_loops.plan_loops",
    "Tile, interchange or vectorize the loops of linalg ops">;
def InlineBaseCases : Optimization<"enzyme-inline-base-cases",
    "codegen.base_cases.inline_base_cases", "Inline the base case of a small recursive function">;
def VectorizeShortLoops : Optimization<"enzyme-vectorize-short-loops",
    "codegen.loops.short.pack_short_loops",
    "Run all iterations of a short static loop at once, in one vector">;
def StripMineLanes : Optimization<"enzyme-strip-mine-lanes", "codegen.loops.strips.run_in_strips",
    "Run a series of short loops once for each register of lanes">;
def LowerComplex : Stage<"enzyme-lower-complex", "codegen.maths.complex.lower_complex",
    "Lower complex arithmetic, accurately over the whole range">;
def LowerMath : Stage<"enzyme-lower-math", "codegen.maths.math_ops.lower_math",
    "Supply the math functions that LLVM lacks or cannot vectorize">;
