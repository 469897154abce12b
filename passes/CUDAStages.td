// The stages that only the CUDA back end has.

def MakeEntries : Stage<"enzyme-make-entries", "backends.cuda.entries.make_entries",
    "Put each public function behind an entry that takes its tensors in buffers">;
def FlattenEntries : Stage<"enzyme-flatten-entries", "backends.cuda.entries.flatten_entries",
    "Inline every call in an entry, and make its control flow structured">;
def ReturnBuffers : Stage<"enzyme-return-buffers", "backends.cuda.entries.return_buffers",
    "Make each entry return its results in new buffers">;
def Coalesce : Optimization<"enzyme-coalesce", "backends.cuda.coalescing.coalesce",
    "Give each iteration of a grid a copy of its row, where a warp then moves fewer bytes"> {
  let options = [BoolOption<"checked", "is_checked", "Assume that every access has been checked.">];
}
def OutlineKernels : Stage<"enzyme-outline-kernels", "backends.cuda.kernels.outline_kernels",
    "Leave the host only integers and control flow, and make kernels of the grids and the rest">;
def DistributeGrids : Stage<"enzyme-distribute-grids",
    "backends.cuda.distribution.distribute_grids",
    "Give the iterations of each kernel to its threads, or to its blocks">;
def PlaceThreadBuffers : Stage<"enzyme-place-thread-buffers",
    "backends.cuda.thread_buffers.place_thread_buffers",
    "Put a thread's buffers in its frame, or in scratch that the host or a dry run sizes">;
def LowerWarpCopies : Stage<"enzyme-lower-warp-copies",
    "backends.cuda.warp_copies.lower_warp_copies",
    "Have a warp copy its rows together, through shared memory">;
def StageSums : Optimization<"enzyme-stage-sums", "backends.cuda.staged_sums.stage_sums",
    "Sum a small shared buffer in registers and shared memory first">;
def LowerScratch : Stage<"enzyme-lower-scratch", "backends.cuda.scratch.lower_scratch",
    "Put the buffers that threads allocate in one interleaved device buffer">;
def PlanLaunches : Stage<"enzyme-plan-launches", "backends.cuda.launch_plan.plan_launches",
    "Replace the host's code by the launcher's steps, whose kernels take words and report checks">;
def ConvertToNVVM : Stage<"enzyme-convert-to-nvvm", "backends.cuda.nvvm.convert_to_nvvm",
    "Convert the kernels to one gpu.module in the LLVM and NVVM dialects">;
