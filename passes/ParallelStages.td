// The stages that find parallel work and divide it.

def ParallelizeBatches : Optimization<"enzyme-parallelize-batches",
    "codegen.parallel.batch_loops.spread_elements",
    "Turn long batches and scf.forall into parallel loops that write their results in place">;
def ParallelizeOuterLoops : Optimization<"enzyme-parallelize-outer-loops",
    "codegen.outer.spread.spread_outer_loops",
    "Run the independent iterations of sequential loops on vectors and threads">;
def HoistBuffers : Optimization<"enzyme-hoist-buffers", "codegen.outer.hoist.hoist_buffers",
    "Allocate before a loop what each iteration would allocate and free">;
def MakeTasks : Optimization<"enzyme-make-tasks", "codegen.parallel.tasks.make_loop_tasks",
    "Cut large parallel loops into pieces for threads">;
