// The stages that give each tensor and stack its storage.

def MergeStacks : Optimization<"enzyme-merge-stacks", "codegen.stacks.stack_records.merge_stacks",
    "Make one stack of records from stacks that are pushed and popped together">;
def SegmentStacks : Stage<"enzyme-segment-stacks", "codegen.stacks.segments.segment_stacks",
    "Lower stacks to lists of buffers, which grow without copying">;
def Legalize : Stage<"enzyme-legalize", "codegen.legalize.normalize",
    "Make control flow structured and linalg generic, and expand the ops that no stage knows">;
def TensorsToVectors : Stage<"enzyme-tensors-to-vectors",
    "codegen.registers.convert.keep_in_registers", "Turn small static tensors into vectors">;
def Bufferize : Stage<"enzyme-bufferize", "codegen.tensors.bufferize.bufferize_for_cpu",
    "Fuse and bufferize the tensors that are left">;
def PlaceBuffers : Stage<"enzyme-place-buffers", "codegen.placement.place_buffers",
    "Put each buffer on the stack or the heap">;
