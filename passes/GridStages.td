// The stages for a target on which each parallel iteration gets a thread.

def AssertDivisors : Stage<"enzyme-assert-divisors", "codegen.grids.movable_checks.assert_divisors",
    "Check that no integer is divided by zero">;
def PrivatizeStacks : Optimization<"enzyme-privatize-stacks",
    "codegen.grids.private_stacks.privatize_stacks",
    "Give each iteration of a parallel loop a tape of its own, sized by a dry run">;
def HoistChecks : Optimization<"enzyme-hoist-checks", "codegen.grids.movable_checks.hoist_checks",
    "Make before a loop the checks that all its iterations would make alike">;
def ChooseGrids : Stage<"enzyme-choose-grids", "codegen.grids.choice.choose_grids",
    "Make each outermost nest of independent iterations a grid loop, which captures no tensor">;
def OutlineGrids : Stage<"enzyme-outline-grids", "codegen.grids.grid_bodies.outline_grids",
    "Make a function of each grid loop's body, so that iterations share no temporary">;
def LinalgToGrids : Stage<"enzyme-linalg-to-grids", "codegen.grids.linalg_grids.linalg_to_grids",
    "Make loops of the linalg ops and copies on buffers, and grid loops of the large ones">;
def InlineGrids : Stage<"enzyme-inline-grids", "codegen.grids.grid_bodies.inline_grids",
    "Turn the calls of grid bodies back into loops, and inline all other calls">;
