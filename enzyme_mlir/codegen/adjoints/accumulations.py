"""Runs the loops of a reverse sweep forwards where their iterations commute.

Additions to a shadow commute, so many adjoint loops need not run backwards. Running forwards suits
vectorizers and prefetchers, and lets `stencils` rearrange the additions.

    scf.for %k = 0 to %n { %dx[%n - 1 - %k] += %d }   ==>   scf.for %i = 0 to %n { %dx[%i] += %d }
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis.dependences import Cause, Dependences, by_function
from enzyme_mlir.analysis.indices import Sum, is_inside
from enzyme_mlir.analysis.joins import PARALLEL_MARK
from enzyme_mlir.analysis.loop_candidates import ELEMENT_ACCESSES, generated_loops, has_only
from enzyme_mlir.analysis.reductions import commuting_additions, terms_of_sum
from enzyme_mlir.autodiff.tidy.simplify import simplify
from enzyme_mlir.codegen.adjoints.stencils import nest_of, rearrange
from enzyme_mlir.ir import build, rewrite, types, walk
from enzyme_mlir.ir.loops import is_innermost

Pairs = dict[tuple[ir.Value, ir.Value], None]


def reorder_accumulations(module: ir.Operation) -> None:
    def counts_down(loop: ir.Operation) -> bool:
        return PARALLEL_MARK not in loop.attributes and bool(_countdowns(loop))

    for facts, loops in by_function(filter(counts_down, generated_loops(module))):
        if _reorder(facts, loops):
            simplify(facts.aliasing.function)


def can_run_forwards(facts: Dependences, loop: ir.Operation) -> bool:
    """Whether `loop` counts down, and its iterations commute whatever its buffers are."""
    return bool(_countdowns(loop)) and _conditions(facts, loop) == {}


def run_forwards(loop: ir.Operation) -> None:
    for countdown, offset in _countdowns(loop).items():
        with build.before(countdown):
            rewrite.replace(countdown, [build.arith("addi", countdown.operands[1], offset)])


def _reorder(facts: Dependences, loops: Sequence[ir.Operation]) -> bool:
    """Rewrite the loops that allow it. Return whether there were any."""
    plans = [(loop, _conditions(facts, loop)) for loop in reversed(loops)]
    assumed: dict[ir.Operation, Pairs] = {}
    for loop, pairs in plans:
        if pairs is None:
            continue
        known = [pair for outer in walk.ancestors(loop) for pair in assumed.get(outer, ())]
        missing = [pair for pair in pairs if pair not in known and pair[::-1] not in known]
        # Only a stencil gains enough to pay for a second copy of the loop.
        if missing and not any(map(_adds_to_neighbours, walk.named(loop, "scf.for"))):
            continue
        assumed[loop] = pairs
        if missing:
            _guard(loop, missing)
    for loop in assumed:
        run_forwards(loop)
    for nest in [nest_of(x, assumed) for x in assumed if is_innermost(x)]:
        rearrange(nest)
    return bool(assumed)


def _adds_to_neighbours(loop: ir.Operation) -> bool:
    offsets: dict[object, set[tuple[int, ...]]] = {}
    for (buffer, indices), *_ in commuting_additions(loop):
        sums = list(map(Sum.of, indices))
        row = (buffer, *(index.terms for index in sums))
        offsets.setdefault(row, set()).add(tuple(index.constant for index in sums))
    return any(len(found) > 1 for found in offsets.values())


def _countdowns(loop: ir.Operation) -> dict[ir.Operation, int]:
    """Return each `count - 1 - iv + k` with its k, if the induction variable has no other use."""
    lower, upper, step = loop.operands[:3]
    if (walk.constant_int(lower), walk.constant_int(step)) != (0, 1):
        return {}
    iv, found = walk.body(loop).arguments[0], {}
    for user in walk.users(iv):
        if user.name != "arith.subi" or user.operands[1] != iv:
            return {}
        rest = Sum.of(user.operands[0]).plus(Sum.of(upper), -1)
        if rest.terms:
            return {}
        found[user] = rest.constant + 1
    return found


def _conditions(facts: Dependences, loop: ir.Operation) -> Pairs | None:
    """Return the buffers that must differ for the iterations to commute, or None if none do."""
    if not has_only(loop, ELEMENT_ACCESSES):
        return None
    if any(terms_of_sum(loop, position) is None for position in range(len(loop.results))):
        return None
    pairs: Pairs = {}
    for dependence in facts.carried(loop):
        if dependence.is_reorderable or dependence.cause is Cause.LAYOUT:
            continue
        if dependence.cause is not Cause.NAMES:
            return None
        # Buffers of the function's own are disjoint if they start at different addresses.
        a, b = dependence.buffers
        memory = facts.aliasing.memory(a)
        is_viewed = any(x.name == "memref.view" for x in map(walk.definer, memory.values) if x)
        if memory.shared or is_viewed or is_inside(a, loop) or is_inside(b, loop):
            return None
        if (b, a) not in pairs:
            pairs[a, b] = None
    return pairs


def _guard(loop: ir.Operation, pairs: Sequence[tuple[ir.Value, ir.Value]]) -> None:
    """Run `loop` only where the buffers of each pair differ, and otherwise a copy of it."""

    def address(buffer: ir.Value) -> ir.Value:
        return build.value("memref.extract_aligned_pointer_as_index", [buffer], types.index())

    with build.before(loop):
        differ = build.all_of(build.cmpi("ne", address(a), address(b)) for a, b in pairs)
    rewrite.make_conditional(loop, differ, True, lambda: list(loop.clone().results))
