// The stages that only the XLA back end has.

def PrepareForXLA : Stage<"enzyme-prepare-for-xla", "backends.xla.prepare_for_xla",
    "Refuse what XLA cannot run, and drop what only a derivative would read">;
def FixReductionOrder : Stage<"enzyme-fix-reduction-order", "backends.xla.fix_reduction_order",
    "Spell out the reductions whose result would depend on XLA's order">;
def RaiseToStableHLO : Stage<"enzyme-raise-to-stablehlo", "backends.xla.raise_to_stablehlo",
    "Leave only StableHLO in @main and what it calls">;
