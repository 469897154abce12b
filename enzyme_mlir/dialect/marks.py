"""The attributes of our own namespace that ops of other dialects carry, and where each belongs."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator

from mlir import ir

from enzyme_mlir.dialect import checkpoints, custom_rules
from enzyme_mlir.dialect.callees import FUNCTIONS, MODULES
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import walk

_CALLS = ("func.call", "llvm.call")
_ARGUMENT, _RESULT = "an argument", "a result"
_LOOP_MARKS = (*checkpoints.SPELLINGS, "enzyme.cache_use_tensor", "enzyme.disable_mincut")
"""The last two are upstream's, and only tune its tape."""

PLACES: dict[str, tuple[str, Collection[str]]] = {
    **dict.fromkeys(_LOOP_MARKS, ("a loop", checkpoints.LOOPS)),
    **dict.fromkeys(custom_rules.ATTRIBUTES, ("a 'func.func'", ["func.func"])),
    **dict.fromkeys(["enzyme.const", "enzyme.tag"], (_ARGUMENT, [_ARGUMENT])),
    custom_rules.READONLY: (_ARGUMENT, [_ARGUMENT, *_CALLS]),
    "enzyme_inactive": ("a function or a call", [*FUNCTIONS, *_CALLS]),
}
"""The marks that users write, each with its place in words and as op names."""

ENTRY = "enzyme.entry"
"""On a function that is called from outside, with the name of the public one it stands for."""
GENERATED = "enzyme.generated"
"""On a function that a request was expanded to, until the passes that tidy those are done."""
RESIDUALS = "enzyme.residuals"
"""On the allocation of a table of rounding residuals. True if it is only a fallback."""
AS_LOOPS = "enzyme.as_loops"
"""On a batch that is to become a nest of parallel loops."""
LOOP_IF_SMALL = "enzyme.loop_if_small"
"""On a batch that is to become a loop if no value of an element has more numbers than this."""
RESTARTS = "enzyme.restarts"
"""On a request before which a call has done nothing that a second call would not make good."""
IN_ENTRY = "enzyme.in_entry"
"""On a request in a function that is only called from outside, and may fail as it starts."""
IDEMPOTENT = "enzyme.idempotent"
"""On a public function that reads nothing of what its caller left in the buffers that it writes."""
DISTINCT = "enzyme.distinct"
"""On a generated function whose caller has tested that its buffers are distinct."""
VERSION_TEST = "enzyme.version_test"
"""On a condition that chooses among versions, with its value for the one that suits every call."""
RECOMPUTE = "enzyme.recompute"
"""On a call that reverse mode runs again instead of taping. True if XLA could undo that."""
BARRIER = "enzyme.barrier"
"""On such a call: True if it is to get its operands through an optimization barrier."""
VARYING = "enzyme.varying"
"""On a custom call in a function that is being differentiated, with the only results that vary."""
ADDITIVE = "enzyme.additive"
"""On a custom call whose reverse rule is known to be linear in its seeds."""

INTERNAL = frozenset({ENTRY, GENERATED, RESIDUALS, AS_LOOPS, LOOP_IF_SMALL, VARYING}).union(
    (RESTARTS, IN_ENTRY, IDEMPOTENT, DISTINCT, VERSION_TEST, checkpoints.MEMORY_BUDGET),
    (checkpoints.STRETCH, checkpoints.UNROLL, RECOMPUTE, BARRIER, ADDITIVE),
    (
        f"enzyme.{name}"
        for name in """
    absorbing accessed_as block_size blocks check_bounds checks clash confined copied copy_in
    copy_out deferred depth draft dry_run final frame grid halves icv immutable in_bounds
    in_place independent inline lane_by_lane lanes launch_plan moved object_end object_start
    own_cast parallel reduction replay row serial shadow share_ties signature size_only source_loops
    streamed summed taped target task threads transient iteration trip_count unfreed unneeded
    vectorize versioned with_bounds written entry_type minor contraction_blocks parallel_accesses
    promised
    chooses
    """.split()
    ),
)
"""The marks that we make. Some are in our output, which can be read again."""


def version_test(condition: ir.Value, general: bool) -> ir.Value:
    condition.owner.attributes[VERSION_TEST] = ir.BoolAttr.get(general)
    return condition


def generated_functions(module: ir.Operation) -> list[ir.Operation]:
    """Return the functions marked `GENERATED`, here and in nested modules."""
    members = walk.ops(walk.body(module))
    inner = [x for op in members if op.name in MODULES for x in generated_functions(op)]
    return [op for op in members if GENERATED in op.attributes and op.name == "func.func"] + inner


def _marks(op: ir.Operation, names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield the name of each attribute of `op` and of its arguments and results, with its place."""
    for name in names:
        yield name, op.name
        if name in ("arg_attrs", "res_attrs") and op.name in FUNCTIONS:
            for entries in map(ir.DictAttr, ir.ArrayAttr(op.attributes[name])):
                for position in range(len(entries)):
                    yield entries[position].name, _ARGUMENT if name == "arg_attrs" else _RESULT


def verify_marks(op: ir.Operation, names: Collection[str]) -> None:
    """Among these attributes of `op`, refuse a mark that nothing would read."""
    for name, place in _marks(op, names):
        if name in PLACES:
            wanted, places = PLACES[name]
            if place not in places:
                found = place if place in (_ARGUMENT, _RESULT) else f"'{place}'"
                raise error_at(op, f"{name} belongs on {wanted}, not on {found}")
        elif name.startswith(("enzyme.", "enzyme_")) and name not in INTERNAL:
            bare = {known[len("enzyme.") :]: known for known in PLACES}
            close = difflib.get_close_matches(name[len("enzyme.") :], bare, 1)
            hint = f"; did you mean '{bare[close[0]]}'?" if close else ""
            raise error_at(op, f"unknown attribute '{name}'{hint}")
