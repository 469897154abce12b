// The stages that find parallel work and divide it among vector lanes and threads.

def ParallelizeBatches : Optimization<"enzyme-parallelize-batches",
    "codegen.parallel.batch_loops.parallelize_batches",
    "Turn long batches and scf.forall into parallel loops that write their results in place">;
def VectorizeBatches : Optimization<"enzyme-vectorize-batches",
    "codegen.parallel.batch_vectorization.vectorize_batches",
    "Run several elements of a parallel batch in step">;
def ParallelizeLoops : Optimization<"enzyme-parallelize-loops",
    "codegen.parallel.parallelize.parallelize_loops",
    "Privatize and version the loop nests whose iterations prove independent">;
def VectorizeOuterLoops : Optimization<"enzyme-vectorize-outer-loops",
    "codegen.outer_vectorization.widen.vectorize_outer_loops",
    "Run the iterations of marked outer loops in the lanes of vectors">;
def OutlineTasks : Optimization<"enzyme-outline-tasks", "codegen.parallel.tasks.outline_tasks",
    "Cut large parallel loops into chunks for threads, with reductions of their own">;
def OutlineLinalgTasks : Optimization<"enzyme-outline-linalg-tasks",
    "codegen.parallel.tasks.outline_linalg_tasks",
    "Cut large linalg ops on buffers into chunks for threads">;
def HoistAllocations : Optimization<"enzyme-hoist-allocations",
    "codegen.parallel.hoist_allocations.hoist_allocations",
    "Allocate before a loop what each iteration would allocate and free">;
