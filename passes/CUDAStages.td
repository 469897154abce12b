// The stages that only the CUDA back end has.

def RefuseForCUDA : Stage<"enzyme-refuse-for-cuda", "backends.cuda.entries.refuse_for_cuda",
    "Refuse what the CUDA back end would drop">;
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
def PartitionEntries : Stage<"enzyme-partition-entries",
    "backends.cuda.partition.partition_entries",
    "Leave the host only integers and control flow, and put the rest in grids of one iteration">;
def OutlineKernels : Stage<"enzyme-outline-kernels", "backends.cuda.kernels.outline_kernels",
    "Make each grid loop a kernel, in a nested module for the device">;
def DistributeGrids : Stage<"enzyme-distribute-grids",
    "backends.cuda.distribution.distribute_grids",
    "Give the iterations of each kernel to its threads, or to its blocks">;
def SizeScratch : Stage<"enzyme-size-scratch", "backends.cuda.scratch_sizes.size_scratch",
    "Have the host, or else a dry run, find the memory that each thread allocates">;
def LowerWarpCopies : Stage<"enzyme-lower-warp-copies",
    "backends.cuda.warp_copies.lower_warp_copies",
    "Have a warp copy its rows together, through shared memory">;
def DropPrivateAtomics : Stage<"enzyme-drop-private-atomics",
    "backends.cuda.staged_sums.drop_private_atomics",
    "Make the atomic updates of a thread's own memory plain">;
def StageSums : Optimization<"enzyme-stage-sums", "backends.cuda.staged_sums.stage_sums",
    "Sum a small shared buffer in registers and shared memory first">;
def LowerScratch : Stage<"enzyme-lower-scratch", "backends.cuda.scratch.lower_scratch",
    "Put the buffers that threads allocate in one interleaved device buffer">;
def LowerChecks : Stage<"enzyme-lower-checks", "backends.cuda.status.lower_checks",
    "Have a thread that fails a check report it and stop">;
def PlanLaunches : Stage<"enzyme-plan-launches", "backends.cuda.launch_plan.plan_launches",
    "Replace the host's code by the launcher's steps, as JSON">;
def PackParameters : Stage<"enzyme-pack-parameters", "backends.cuda.parameters.pack_parameters",
    "Make each parameter of a kernel one word">;
def ExpandRsqrt : Stage<"enzyme-expand-rsqrt", "backends.cuda.arithmetic.expand_rsqrt",
    "Divide by the root where the GPU's reciprocal root is not accurate enough">;
def ConvertToNVVM : Stage<"enzyme-convert-to-nvvm", "backends.cuda.nvvm.convert_to_nvvm",
    "Convert the kernels to one gpu.module in the LLVM and NVVM dialects">;
