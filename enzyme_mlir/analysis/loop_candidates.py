"""The loops that a rewrite considers, before it asks about their dependences."""

from __future__ import annotations

from collections.abc import Collection

from mlir import ir

from enzyme_mlir.analysis.joins import LOOPS, Range
from enzyme_mlir.analysis.reductions import accesses_in
from enzyme_mlir.dialect.marks import generated_functions
from enzyme_mlir.ir import walk
from enzyme_mlir.ir.loops import is_kept_as_built

MAX_ACCESSES = 192
"""The most that a loop may have, since a rewrite compares them in pairs."""
SCALAR_ACCESSES = ("memref.load", "memref.store")
ELEMENT_ACCESSES = (*SCALAR_ACCESSES, "enzyme.read", "enzyme.write")
"""Those of one element, with all its lanes if it has any."""


def generated_loops(module: ir.Operation) -> list[ir.Operation]:
    """Return the `scf.for` loops of derivatives, inner ones first."""
    return [x for function in generated_functions(module) for x in walk.named(function, "scf.for")]


def innermost_loops(module: ir.Operation) -> list[ir.Operation]:
    """Return each `scf.for` that holds no loop, unless it is to be kept as it was built."""
    loops = walk.named(module, *LOOPS)
    outer = {next((x for x in walk.ancestors(loop) if x.name in LOOPS), None) for loop in loops}
    return [x for x in loops if x.name == "scf.for" and x not in outer and not is_kept_as_built(x)]


def row_loops(module: ir.Operation, least: int = 0) -> list[ir.Operation]:
    """Return those that count indices by 1, unless known to be short or to run under `least`."""
    return [
        loop
        for loop in innermost_loops(module)
        if (bounds := Range.of(loop)).is_consecutive()
        if not bounds.is_short() and bounds.static_count() not in range(least)
    ]


def has_only(loop: ir.Operation, names: Collection[str]) -> bool:
    """Whether the ops in `loop` that are not pure all have these names, and are few enough."""
    accesses = accesses_in(loop)
    return len(accesses) <= MAX_ACCESSES and all(op.name in names for op in accesses)
