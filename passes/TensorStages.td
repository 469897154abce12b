// The stages that give each tensor and stack its storage.

def MergeStacks : Optimization<"enzyme-merge-stacks", "codegen.stacks.stack_records.merge_stacks",
    "Make one stack of records from stacks that are pushed and popped together">;
def SegmentStacks : Stage<"enzyme-segment-stacks", "codegen.stacks.segments.segment_stacks",
    "Lower stacks to lists of buffers, which grow without copying">;
def DropUnusedFunctions : Optimization<"enzyme-drop-unused-functions",
    "codegen.legalize.drop_unused_functions",
    "Erase the private functions that nothing uses, once requests are expanded">;
def Legalize : Stage<"enzyme-legalize", "codegen.legalize.legalize",
    "Make control flow structured and linalg generic, and expand the ops that no stage knows">;
def InlineTensorFunctions : Optimization<"enzyme-inline-tensor-functions",
    "codegen.inlining.inline_tensor_functions",
    "Merge a function on large tensors into its one caller, so that ops fuse across the call">;
def TensorsToVectors : Stage<"enzyme-tensors-to-vectors",
    "codegen.registers.convert.tensors_to_vectors", "Turn small static tensors into vectors">;
def ElementwiseToLinalg : Stage<"enzyme-elementwise-to-linalg",
    "codegen.tensors.to_linalg.elementwise_to_linalg",
    "Turn elementwise ops and splats of tensors into `linalg.generic`">;
def FuseElementwise : Optimization<"enzyme-fuse-elementwise",
    "codegen.tensors.fusion.fuse_elementwise", "Run in one loop the generics that feed one another">;
def ShareTerms : Optimization<"enzyme-share-terms", "codegen.tensors.common_terms.share_terms",
    "Compute once a costly term, such as `exp(x)`, that several generics need">;
def ComputeInPlace : Optimization<"enzyme-compute-in-place",
    "codegen.tensors.in_place.compute_in_place",
    "Have a generic compute into a dead input, or into the buffer that its result goes to">;
def Bufferize : Stage<"enzyme-bufferize", "codegen.tensors.bufferize.bufferize",
    "Give buffers to the tensors that are left, and free those but not the program's own">;
def PlaceBuffers : Stage<"enzyme-place-buffers", "codegen.placement.place_buffers",
    "Put each buffer on the stack or the heap">;
