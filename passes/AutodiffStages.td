// The stages that check a program as it was written, and expand its requests.

def CheckAttributes : Stage<"enzyme-check-attributes", "analysis.attributes.check_attributes",
    "Refuse a misspelt or misplaced mark, and an attribute that a back end would drop"> {
  let options = [StringOption<"machine", "machine", "cpu or cuda. If empty, only marks count.">];
}
def KeepTruncations : Stage<"enzyme-keep-truncations",
    "autodiff.prepare.truncations.keep_truncations",
    "Spell out the bits that a cast from index drops, so that no fold restores them">;
def CheckBounds : Stage<"enzyme-check-bounds", "codegen.bounds.check_bounds",
    "Assert that each access stays within its buffer or tensor">;
def DropAlignment : Stage<"enzyme-drop-alignment", "codegen.bounds.drop_alignment",
    "Remove promises of alignment, which nothing checks">;
def CheckOverlaps : Stage<"enzyme-check-overlaps", "codegen.overlaps.check_overlaps",
    "Assert that the buffers of each request do not overlap in a way that would spoil it"> {
  let options = [BoolOption<"overlapping", "overlapping",
                            "Public functions may be given arguments that share memory.">];
}

def StripMineRequests : Optimization<"enzyme-strip-mine-requests",
    "codegen.wide_requests.strip_mine_requests",
    "Answer a request of hundreds of lanes by a loop of narrower ones">;
def AssignBudgets : Optimization<"enzyme-assign-budgets", "autodiff.requests.budgets.assign_budgets",
    "Have each gradient checkpoint its time loops when their tape would exceed a budget"> {
  let options = [
    IntOption<"bytes", "budget", "The budget.", "1073741824">,
    BoolOption<"restarts", "restarts",
               "Fail in place of checkpointing, where the call can be made again with other code.">
  ];
}
def ScheduleBatches : Optimization<"enzyme-schedule-batches", "codegen.batches.schedule_batches",
    "Mark the batches that the target runs better as loops than as ops on whole tensors">;
def ExpandRequests : Stage<"enzyme-expand-requests", "autodiff.requests.expand.expand_requests",
    "Expand every request to a call of a generated function, and keep the other enzyme ops"> {
  let options = [
    BoolOption<"final", "final", "Nothing will differentiate the result again.">,
    BoolOption<"versions", "versions", "Test on entry whether buffers overlap, where that pays.">
  ];
}
def RefuseResiduals : Stage<"enzyme-refuse-residuals",
    "autodiff.promote.residuals.refuse_residuals",
    "Refuse the 16-bit sums that need a table of rounding residuals, which a GPU cannot keep">;

def ShortenGuards : Optimization<"enzyme-shorten-guards", "autodiff.guards.shorten_guards",
    "Give guards against NaN a cheaper form, which must not be differentiated again">;
def FuseSweeps : Optimization<"enzyme-fuse-sweeps", "codegen.adjoints.sweep_fusion.fuse_sweeps",
    "Run each iteration and its adjoint back to back, given indirect subscripts or recurrences">;
def SkipIdleLoops : Optimization<"enzyme-skip-idle-loops",
    "codegen.adjoints.idle.skip_idle_loops",
    "Skip an adjoint loop when all that it would add is zero">;
def ShareReciprocals : Optimization<"enzyme-share-reciprocals",
    "codegen.adjoints.reciprocals.share_reciprocals",
    "Multiply by one reciprocal where a derivative in a loop divides repeatedly by a number">;
def ReorderAccumulations : Optimization<"enzyme-reorder-accumulations",
    "codegen.adjoints.accumulations.reorder_accumulations",
    "Run adjoint loops forwards where their iterations commute, and gather stencils">;
def RestoreParallelLoops : Stage<"enzyme-restore-parallel-loops",
    "codegen.adjoints.parallel_loops.restore_parallel_loops",
    "Turn the derivatives and batches of parallel loops into scf.parallel, where that is safe">;
def DropGeneratedMarks : Stage<"enzyme-drop-generated-marks",
    "autodiff.requests.expand.drop_generated_marks", "Make generated functions ordinary ones"> {
  let options = [
    BoolOption<"final", "final", "They get no further callers, so their buffers stay distinct.">
  ];
}

def Simplify : Stage<"enzyme-simplify", "autodiff.tidy.simplify.simplify",
    "Canonicalize, and merge and remove the enzyme and StableHLO ops that MLIR's passes leave">;
def LowerToStock : Stage<"enzyme-lower-to-stock", "autodiff.requests.expand.lower_to_stock",
    "Lower the enzyme ops that expansion leaves, and clean up">;
def PlaceAllocas : Stage<"enzyme-place-allocas", "autodiff.tidy.allocas.place_allocas",
    "Keep the stack from growing with the iterations of a loop">;
