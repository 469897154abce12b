"""Runs the loops of a reverse sweep forwards where their iterations commute.

Additions to a shadow commute, so many adjoint loops need not run backwards. Running forwards suits
vectorizers and prefetchers, and lets `stencils` rearrange the additions.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.additions import accesses_in, commuting_additions, terms_of_sum
from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.analysis.indices import Element, Sum, is_inside
from enzyme_mlir.analysis.joins import PARALLEL_MARK
from enzyme_mlir.autodiff.tidy.stencils import find_stencil, gather, nest_of
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.ir import build, rewrite, types, walk

_MAX_ACCESSES = 64

Pairs = dict[tuple[ir.Value, ir.Value], None]


def reorder_accumulations(workspace: Workspace, function: ir.Operation) -> bool:
    """Rewrite the loops of `function` that allow it. Return whether there were any."""
    sequential = (x for x in walk.named(function, "scf.for") if PARALLEL_MARK not in x.attributes)
    loops = list(filter(_countdowns, sequential))
    if not loops:
        return False
    aliasing = workspace.aliasing.of(function)
    plans = [(loop, _conditions(aliasing, loop)) for loop in reversed(loops)]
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
        for countdown, offset in _countdowns(loop).items():
            with build.before(countdown):
                rewrite.replace(countdown, [build.arith("addi", countdown.operands[1], offset)])
    for loop in assumed:
        while (stencil := find_stencil(nest_of(loop, list(assumed)))) is not None:
            gather(stencil)
    return bool(assumed)


def _adds_to_neighbours(loop: ir.Operation) -> bool:
    offsets: dict[object, set[tuple[int, ...]]] = {}
    for (buffer, indices), *_ in commuting_additions(loop):
        sums = list(map(Sum.of, indices))
        row = (buffer, *(index.terms for index in sums))
        offsets.setdefault(row, set()).add(tuple(index.constant for index in sums))
    return any(len(found) > 1 for found in offsets.values())


def _countdowns(loop: ir.Operation) -> dict[ir.Operation, int]:
    """Return each `count - 1 - induction variable + k` with its k, if that is all the induction
    variable is used for.
    """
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


def _conditions(aliasing: Aliasing, loop: ir.Operation) -> Pairs | None:
    """Return the buffers that must differ for the iterations to commute, or None if none do."""
    accesses = accesses_in(loop)
    elements = {op: element for op in accesses if (element := Element.of(op)) is not None}
    if len(elements) != len(accesses) or len(elements) > _MAX_ACCESSES:
        return None
    if any(terms_of_sum(loop, position) is None for position in range(len(loop.results))):
        return None
    adding = {
        op for addition in commuting_additions(loop) for op in (addition.load, addition.store)
    }
    private = {op: element.private_axes(loop) for op, element in elements.items()}
    pairs: Pairs = {}
    for store in (op for op in elements if op.name in behaviour.STORES):
        written = elements[store].buffer
        for other, (buffer, _) in elements.items():
            memory = aliasing.memory(buffer)
            if not memory.may_alias(aliasing.memory(written)) or {store, other} <= adding:
                continue
            if private[store] & private[other]:
                continue
            is_named = not any(is_inside(x, loop) for x in (written, buffer))
            is_viewed = any(x.name == "memref.view" for x in map(walk.definer, memory.values) if x)
            if buffer == written or memory.shared or is_viewed or not is_named:
                return None
            if (buffer, written) not in pairs:
                pairs[written, buffer] = None
    return pairs


def _guard(loop: ir.Operation, pairs: Sequence[tuple[ir.Value, ir.Value]]) -> None:
    """Run `loop` only where the buffers of each pair differ, and otherwise a copy of it."""
    with build.before(loop):
        differ = build.constant(1, types.integer(1))
        for pair in pairs:
            name = "memref.extract_aligned_pointer_as_index"
            a, b = (build.value(name, [buffer], types.index()) for buffer in pair)
            differ = build.arith("andi", differ, build.cmpi("ne", a, b))
    rewrite.make_conditional(loop, differ, True, lambda: list(loop.clone().results))
