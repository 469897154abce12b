// The stages that find parallel work and divide it among vector lanes and threads.

def ParallelizeBatches : Optimization<"enzyme-parallelize-batches",
    "codegen.parallel.batch_loops.parallelize_batches",
    "Turn long batches and scf.forall into parallel loops, and run elements of a batch in step">;
def ParallelizeLoops : Optimization<"enzyme-parallelize-loops",
    "codegen.parallel.parallelize.parallelize_loops",
    "Find the loop nests whose iterations are independent, and vectorize their outer loops">;
def OutlineTasks : Optimization<"enzyme-outline-tasks", "codegen.parallel.tasks.outline_tasks",
    "Cut large parallel loops into chunks for threads, with reductions of their own">;
def OutlineLinalgTasks : Optimization<"enzyme-outline-linalg-tasks",
    "codegen.parallel.tasks.outline_linalg_tasks",
    "Cut large linalg ops on buffers into chunks for threads">;
def HoistAllocations : Optimization<"enzyme-hoist-allocations",
    "codegen.parallel.hoist_allocations.hoist_allocations",
    "Allocate before a loop what each iteration would allocate and free">;
