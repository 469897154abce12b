// The passes that enzyme-opt adds to those of MLIR.

include "PassBase.td"

defvar upstreamOnly = [
  BoolOption<"dataflow", "", "No effect: there is one activity analysis.">,
  BoolOption<"markReadonly", "", "No effect.">];

defvar memoryBudget = StringOption<"memory-budget", "memory_budget",
    "Checkpoint a loop whose tape would exceed this: 512M, 2G, inf, or a share of the memory.",
    "25%">;

//===----------------------------------------------------------------------===//
// Expanding requests
//===----------------------------------------------------------------------===//

def Expand : Pipeline<"enzyme-expand", "passes.pipelines.to_stock", [
  memoryBudget,
  BoolOption<"versions", "versions",
             "Add versions for distinct buffers and with checkpoints, where those pay.", "true">
]> {
  let summary = "Expand every request and leave only stock MLIR ops";
  let description = [{
    Outlines regions, expands derivatives and batches in any nesting, lowers the other enzyme ops
    and cleans up.
  }];
}

def Differentiate : ModulePass<"enzyme", "passes.differentiate.differentiate"> {
  let summary = "Expand enzyme.fwddiff and enzyme.autodiff";
  let description = [{
    Each becomes a call to a new private function: `fwddiffe<f>` or `diffe<f>`, with the width
    before `<f>` if it is above 1. Equal requests share a function.
  }];
  let options = [
    StringOption<"postpasses", "postpasses", "A pipeline to run on each new derivative.">,
    BoolOption<"verifyPostPasses", "verify_postpasses", "Verify after each of those.", "true">
  ] # upstreamOnly;
}

def Batch : ModulePass<"enzyme-batch", "passes.differentiate.batch"> {
  let summary = "Expand enzyme.batch";
  let description = "Each becomes a call to a new private function, `batched_<f>`.";
}

def Wrap : ModulePass<"enzyme-wrap", "passes.wrap.wrap"> {
  let summary = "Differentiate one function, named in the options";
  let description = [{
    Operands and results are ordered as for a request, but of the results only an `enzyme_dup` one
    returns its primal. `ReverseModePrimal` and `ReverseModeGradient` give the two halves of
    [split reverse mode](../split-mode.md).
  }];
  let options = [
    StringOption<"infn", "infn", "The function to differentiate. Required.">,
    StringOption<"outfn", "outfn", "A name for the derivative. If empty, it replaces infn.">,
    StringOption<"mode", "mode", "ForwardMode, or ReverseModeCombined, ReverseModePrimal or ReverseModeGradient.",
                 "ForwardMode">,
    ListOption<"argTys", "argument_activities", "The activity of each argument.">,
    ListOption<"retTys", "result_activities", "The activity of each result.">,
    IntOption<"width", "width", "The number of lanes.", "1">,
    BoolOption<"strongZero", "strong_zero", "Keep a zero derivative zero against inf and NaN.">,
    BoolOption<"atomicAdd", "atomic_add", "Add into shadow memory atomically.">
  ] # upstreamOnly;
}

def DiffBatch : Pass<"enzyme-diff-batch", "autodiff.requests.merge.merge_requests"> {
  let summary = "Merge requests with equal primals into one of greater width";
  let description = [{
    Applies to requests of width 1 in one block whose callee has no effect on the caller's memory.
    `enzyme.concat` joins their shadows or seeds, and `enzyme.extract` splits the results.
  }];
}

//===----------------------------------------------------------------------===//
// Regions
//===----------------------------------------------------------------------===//

def OutlineRegions : ModulePass<"outline-enzyme-regions", "autodiff.requests.regions.outline_regions"> {
  let summary = "Turn region requests into requests on functions";
  let description = [{
    The functions are `<parent>_to_diff<n>` and `<parent>_to_fwddiff<n>`. Values from outside a
    region become further `enzyme_const` arguments.
  }];
}

def InlineRegions : Pass<"inline-enzyme-regions", "autodiff.requests.regions.inline_regions"> {
  let summary = "Turn requests on functions into region requests";
  let description = [{
    A callee stays where it is if it is marked `no_inline`, or holds affine ops, whose symbols
    need a function around them.
  }];
}

def HoistRegions : Pass<"hoist-enzyme-regions", "autodiff.requests.regions.hoist_regions"> {
  let summary = "Move ops that do not depend on a region request's arguments out of it";
  let description = "Only ops without memory effects move.";
}

//===----------------------------------------------------------------------===//
// Cleaning up and lowering
//===----------------------------------------------------------------------===//

def RemoveUnnecessaryOps : Pass<"remove-unnecessary-enzyme-ops", "autodiff.tidy.cleanup.remove_unnecessary_ops"> {
  let summary = "Remove stacks, slots and enzyme.ignore_derivatives";
  let description = [{
    Stacks and slots become memrefs. Code that a pending request will differentiate is left alone.
  }];
}

def SimplifyMath : Pass<"enzyme-simplify-math", "autodiff.tidy.zeros.fold_zeros"> {
  let summary = "Fold arithmetic with zero";
  let description = [{
    Sums and differences always fold, whatever that does to the sign of a zero. `0 * x` and `0 / x`
    fold only under `fastmath<nnan>`.
  }];
}

def ToMemRef : ModulePass<"convert-enzyme-to-memref", "passes.lower.to_memref"> {
  let summary = "Lower stacks, slots, enzyme.read, enzyme.write and enzyme.fill_zero";
}

def BatchToTensor : Pass<"enzyme-batch-to-tensor", "passes.lower.batch_to_tensor"> {
  let summary = "Lower enzyme.concat and enzyme.extract";
}

def BatchToStableHLO : Pass<"enzyme-batch-to-stablehlo", "passes.stablehlo.batch_to_stablehlo"> {
  let summary = "Lower enzyme.concat and enzyme.extract on tensors to StableHLO";
}

def ArithRaise : Pass<"arith-raise", "passes.stablehlo.arith_raise"> {
  let summary = "Turn elementwise ops on tensors, and enzyme.broadcast, into StableHLO";
  let description = "The derivative of a StableHLO function has none of them left to begin with.";
  let options = [BoolOption<"stablehlo", "stablehlo", "Must be true: there is no MHLO.", "true">];
}

def HloOpt : Pass<"enzyme-hlo-opt", "passes.stablehlo.fold"> {
  let summary = "Clean up StableHLO";
  let description = [{
    Folds `x + 0`, `x * 1` and their like, moves that change nothing, moves of splat constants and
    repeated reshapes and transposes. Then merges equal ops and removes unused ones. It is not
    Enzyme-JAX's optimiser, and has none of its options.
  }];
}

def LowerBinomial : Pass<"lower-enzyme-binomial-progress", "passes.lower.binomial_progress"> {
  let summary = "Lower enzyme.binomial_progress";
}

def LowerAffineAtomics : Pass<"lower-affine-atomic-rmw", "passes.lower.affine_atomics"> {
  let summary = "Lower enzyme.affine_atomic_rmw";
}

def FlattenCaches : Pass<"flatten-enzyme-caches", "passes.lower.keep"> {
  let summary = "No effect; accepted for upstream's pipelines";
}

def LowerToLLVM : Pipeline<"enzyme-lower-to-llvm", "passes.pipelines.to_llvm", [
  BoolOption<"hosted", "hosted",
             "Make the code that `compile` runs, with our runtime's threads, memory and checks.">,
  BoolOption<"check-bounds", "check_bounds", "Check each access to a buffer or tensor.">,
  BoolOption<"overlapping", "overlapping",
             "Allow negative strides, and in hosted code arguments that share memory.">,
  memoryBudget,
  BoolOption<"over-budget", "over_budget",
             "In hosted code, include the checkpoints that `compile` adds when a call needs them.">
]> {
  let summary = "Expand every request and lower to the LLVM dialect";
  let description = "This is the CPU back end's lowering, which keeps lanes in SIMD vectors.";
}

def LowerToNVVM : Pipeline<"enzyme-lower-to-nvvm", "passes.pipelines.to_nvvm", [
  BoolOption<"check-bounds", "check_bounds", "Check each access to a buffer or tensor.">
]> {
  let summary = "Expand every request and lower to GPU kernels in the NVVM dialect";
  let description = [{
    This is the CUDA back end's lowering. It leaves one `gpu.module`, and describes the launches of
    each public function as JSON in the module's attribute `enzyme.launch_plan`.
  }];
}

//===----------------------------------------------------------------------===//
// Reports
//===----------------------------------------------------------------------===//

def PrintActivity : ModulePass<"print-activity-analysis", "passes.report.print_activity"> {
  let summary = "Print whether each tagged value is active";
  let description = [{
    Prints `"tag": Active` or `"tag": Constant` to standard output for each argument with an
    `enzyme.tag` and each op with a `tag`. An argument is active unless it has `enzyme.const`.
  }];
  let options = [
    ListOption<"funcs", "functions", "The functions to report on. If empty, all public ones.">,
    BoolOption<"inactive-args", "inactive_arguments", "Take every argument as constant.">,
    BoolOption<"infer", "infer", "Report on the callee of each request, with its activities.">,
    BoolOption<"annotate", "annotate", "Also give tagged ops the attribute enzyme.icv.">,
    BoolOption<"duplicated-ret", "", "No effect: results count as active.">,
    BoolOption<"verbose", "", "No effect.">,
    BoolOption<"relative", "", "No effect.">,
    BoolOption<"dataflow", "", "No effect: there is one activity analysis.", "true">
  ];
}

//===----------------------------------------------------------------------===//
// Stages
//===----------------------------------------------------------------------===//

def AttachTarget : Stage<"enzyme-attach-target", "passes.targets.attach_target",
    "Describe the machine to the stages that follow"> {
  let description = [{
    A module without a target is compiled for this CPU. A size of 0 keeps the machine's own.
  }];
  let options = [
    StringOption<"machine", "machine", "cpu or cuda.", "cpu">,
    IntOption<"vector-bits", "vector_bits", "The width of a vector register.", "0">,
    IntOption<"registers", "registers", "The number of vector registers.", "0">,
    IntOption<"cache-line-bytes", "cache_line_bytes", "The size of a cache line.", "0">,
    IntOption<"second-level-bytes", "second_level_bytes", "The size of a core's own cache.", "0">,
    IntOption<"last-level-bytes", "last_level_bytes", "The size of the last cache.", "0">
  ];
}

include "AutodiffStages.td"
include "ParallelStages.td"
include "TensorStages.td"
include "LoopStages.td"
include "GridStages.td"
include "CPUStages.td"
include "CUDAStages.td"
include "XLAStages.td"
