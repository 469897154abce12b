// The stages that give each tensor and stack its storage.

def MergeStacks : Optimization<"enzyme-merge-stacks", "codegen.stacks.stack_records.merge_stacks",
    "Make one stack of records from stacks that are pushed and popped together">;
def SegmentStacks : Stage<"enzyme-segment-stacks", "codegen.stacks.segments.segment_stacks",
    "Lower stacks to lists of buffers, which grow without copying">;
def Legalize : Stage<"enzyme-legalize", "codegen.legalize.legalize",
    "Make control flow structured and linalg generic, and expand the ops that no stage knows">;
def InlineTensorFunctions : Optimization<"enzyme-inline-tensor-functions",
    "codegen.inlining.inline_tensor_functions",
    "Merge a function on large tensors into its one caller, so that ops fuse across the call">;
def TensorsToVectors : Stage<"enzyme-tensors-to-vectors",
    "codegen.registers.convert.tensors_to_vectors", "Turn small static tensors into vectors">;
def ElementwiseToLinalg : Stage<"enzyme-elementwise-to-linalg",
    "codegen.tensors.elementwise.elementwise_to_linalg",
    "Turn elementwise ops and splats of tensors into `linalg.generic`">;
def FuseProducers : Optimization<"enzyme-fuse-producers", "codegen.tensors.fusion.fuse_producers",
    "Move an elementwise generic into its only user">;
def FuseRuns : Optimization<"enzyme-fuse-runs", "codegen.tensors.fusion.fuse_runs",
    "Fuse a run of elementwise generics whose results have several uses">;
def ShareTerms : Optimization<"enzyme-share-terms", "codegen.tensors.common_terms.share_terms",
    "Compute once a costly term, such as `exp(x)`, that several generics need">;
def OverwriteDeadInputs : Optimization<"enzyme-overwrite-dead-inputs",
    "codegen.tensors.in_place.overwrite_dead_inputs",
    "Have an elementwise generic put its result in an input that nothing reads again">;
def ComputeInPlace : Optimization<"enzyme-compute-in-place",
    "codegen.tensors.in_place.compute_in_place",
    "Have a generic whose result is only written to a buffer compute straight into that">;
def Bufferize : Stage<"enzyme-bufferize", "codegen.tensors.bufferize.bufferize",
    "Give buffers to the tensors that are left">;
def Deallocate : Stage<"enzyme-deallocate", "codegen.tensors.bufferize.deallocate",
    "Free the buffers that `--enzyme-bufferize` has made, and no others">;
def PlaceBuffers : Stage<"enzyme-place-buffers", "codegen.placement.place_buffers",
    "Put each buffer on the stack or the heap">;
