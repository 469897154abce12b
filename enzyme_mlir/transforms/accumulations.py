"""Makes the loops of a reverse sweep fit for a vectorizer and a prefetcher.

Such a loop runs backwards, and the adjoint of a stencil adds to neighbouring cells, so that each
trip waits for the one before. Additions commute. So where nothing else ties the trips together, the
loop runs forwards, and terms wait in carries until the last trip that adds to their cell:

    for j = n-1 .. 0                 for j = 0 .. n-1, waiting = 0
      d[j+1] += a(j)        ==>        d[j] += b(j) + waiting
      d[j]   += b(j)                   waiting = a(j)
                                     d[n] += waiting
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.analysis.indices import Cell, Sum, is_inside, is_invariant
from enzyme_mlir.analysis.joins import PARALLEL_MARK, STRUCTURED
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.transforms.algebra import Algebra, is_relaxed
from enzyme_mlir.transforms.workspace import Workspace

_MAX_ACCESSES = 64
_MAX_WAIT = 8
"""The most trips for which a term is carried."""

Pairs = dict[tuple[ir.Value, ir.Value], None]


class Addition(NamedTuple):
    """`cell += term`, as three ops."""

    cell: Cell
    load: ir.Operation
    add: ir.Operation
    store: ir.Operation

    @property
    def term(self) -> ir.Value:
        return self.add.operands[self.add.operands[0] == self.load.result]


def reorder_accumulations(workspace: Workspace, function: ir.Operation) -> bool:
    """Rewrite the loops of `function` that allow it. Return whether there were any."""
    loops = [loop for loop in walk.named(function, "scf.for") if _backward_trip(loop) is not None]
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
        if missing and not any(map(_stencils, walk.named(loop, "scf.for"))):
            continue
        assumed[loop] = pairs
        if missing:
            _guard(loop, missing)
    for loop in reversed(assumed):
        trip = _backward_trip(loop)
        assert trip is not None
        rewrite.replace(trip, [walk.body(loop).arguments[0]])
        while stencils := _stencils(loop):
            loop = _carry_terms(loop, stencils[0])
    return bool(assumed)


def _backward_trip(loop: ir.Operation) -> ir.Operation | None:
    """Return `count - 1 - counter`, if that is how a loop from 0 uses its counter."""
    lower, upper, step = loop.operands[:3]
    users = walk.users(walk.body(loop).arguments[0])
    if len(users) != 1 or users[0].name != "arith.subi" or PARALLEL_MARK in loop.attributes:
        return None
    if (walk.constant_int(lower), walk.constant_int(step)) != (0, 1):
        return None
    is_last = Sum.of(upper).plus(Sum.of(users[0].operands[0]), -1) == Sum(frozenset(), 1)
    return users[0] if is_last else None


def accesses_in(loop: ir.Operation) -> list[ir.Operation]:
    """Return the ops in `loop` that are not pure."""
    inner = (op for op in walk.nested(loop) if op.name not in STRUCTURED)
    return [op for op in inner if not behaviour.is_pure(op)]


def additions_in(loop: ir.Operation) -> list[Addition]:
    found = []
    for store in walk.named(loop, *behaviour.STORES):
        cell, add = Cell.of(store), walk.definer(store.operands[0])
        if cell is None or add is None or add.name != "arith.addf" or not is_relaxed(add):
            continue
        for load in filter(None, map(walk.definer, add.operands)):
            if (
                load.name in behaviour.LOADS
                and Cell.of(load) == cell
                and load.block == store.block
                and walk.users(load.result) == [add]
                and walk.users(add.result) == [store]
            ):
                found.append(Addition(cell, load, add, store))
                break
    return found


def _commuting_additions(loop: ir.Operation) -> list[Addition]:
    """Return the additions with no other access between their load and their store."""
    following = dict(pairwise(accesses_in(loop)))
    return [x for x in additions_in(loop) if following[x.load] == x.store]


def terms_of_sum(loop: ir.Operation, position: int) -> list[ir.Value] | None:
    """Return what `loop` and its inner loops add to a carry, if they do nothing else with it."""
    body = walk.body(loop)
    total, result = body.arguments[1 + position], walk.terminator(body).operands[position]
    terms: list[ir.Value] = []
    while len(uses := list(total.uses)) == 1 and (op := uses[0].owner.operation).block == body:
        operand = uses[0].operand_number
        if op.name == "scf.yield":
            return terms if total == result else None
        if op.name == "arith.addf" and is_relaxed(op):
            terms.append(op.operands[1 - operand])
            total = op.result
        elif op.name == "scf.for" and operand < 3:
            break
        elif op.name == "scf.for" and (inner := terms_of_sum(op, operand - 3)) is not None:
            terms += inner
            total = op.results[operand - 3]
        else:
            break
    return None


def _conditions(aliasing: Aliasing, loop: ir.Operation) -> Pairs | None:
    """Return the buffers that must differ for the trips to commute, or None if they never may."""
    accesses = accesses_in(loop)
    cells = {op: cell for op in accesses if (cell := Cell.of(op)) is not None}
    if len(cells) != len(accesses) or len(cells) > _MAX_ACCESSES:
        return None
    if any(terms_of_sum(loop, position) is None for position in range(len(loop.results))):
        return None
    adding = {
        op for addition in _commuting_additions(loop) for op in (addition.load, addition.store)
    }
    private = {op: cell.private_axes(loop) for op, cell in cells.items()}
    pairs: Pairs = {}
    for store in (op for op in cells if op.name in behaviour.STORES):
        written = cells[store].buffer
        for other, (buffer, _) in cells.items():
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


def _stencils(loop: ir.Operation) -> list[list[tuple[int, Addition]]]:
    """Group the additions that walk along one row, each with its distance along it."""
    if any(len(op.regions) for op in walk.ops(walk.body(loop))):
        return []
    additions = _commuting_additions(loop)
    adding = {op for addition in additions for op in (addition.load, addition.store)}
    observed = {
        cell.buffer for op in accesses_in(loop) if op not in adding and (cell := Cell.of(op))
    }
    rows: dict[object, list[tuple[int, Addition]]] = {}
    for addition in additions:
        buffer, indices = addition.cell
        if not indices or buffer in observed or types.is_dynamic(addition.term.type):
            continue
        *row, column = indices
        along = Sum.of(column)
        if along.slope(loop) in (1, -1) and all(is_invariant(x, loop) for x in (buffer, *row)):
            key = (buffer, *map(Sum.of, row), along.terms)
            rows.setdefault(key, []).append((along.constant, addition))
    spans = [(row, max(x for x, _ in row) - min(x for x, _ in row)) for row in rows.values()]
    return [row for row, span in spans if 0 < span <= _MAX_WAIT]


def _carry_terms(loop: ir.Operation, row: Sequence[tuple[int, Addition]]) -> ir.Operation:
    """Replace the additions to one row by a single one, and add what still waits after the loop."""
    body, algebra = walk.body(loop), Algebra()
    slope = Sum.of(row[0][1].cell.indices[-1]).slope(loop) or 1
    last = min(slope * offset for offset, _ in row)
    final = next(addition for offset, addition in row if slope * offset == last)
    span = max(slope * offset for offset, _ in row) - last
    # Carry k is for the cell that the final addition will reach k trips from now.
    carries = [body.add_argument(final.term.type, loop.location) for _ in range(span)]
    end = walk.terminator(body)
    with build.before(end):
        totals = []
        for wait, carried in enumerate([*carries, None]):
            terms = [addition.term for offset, addition in row if slope * offset - last == wait]
            totals.append(algebra.total([carried, *terms]))
        _add(algebra, final.cell, totals[0])
    rewrite.rebuild(end, [*end.operands, *totals[1:]])
    kind = final.term.type
    for _, addition in row:
        for op in (addition.store, addition.add, addition.load):
            op.erase()
    with build.before(loop):
        zeros = [build.constant(0, kind)] * span
    loop = rewrite.rebuild(loop, [*loop.operands, *zeros], [kind] * span)
    body = walk.body(loop)
    _, *place = walk.ops(body)[-2].operands

    def flush() -> list[ir.Value]:
        for wait, term in enumerate(list(loop.results)[-span:]):
            values = {body.arguments[0]: build.arith("addi", loop.operands[1], wait)}
            buffer, *indices = (_again(x, body, values) for x in place)
            _add(algebra, Cell(buffer, indices), term)
        return []

    with build.after(loop):
        build.if_else(build.cmpi("sgt", loop.operands[1], build.index(0)), flush)
    return loop


def _again(value: ir.Value, body: ir.Block, values: rewrite.ValueMap) -> ir.Value:
    """Compute here a value of a loop's `body` that depends only on `values` and on invariants."""
    if value not in values and walk.block_of(value) == body:
        op = value.owner.operation
        for operand in op.operands:
            _again(operand, body, values)
        rewrite.clone(op, values)
    return values.get(value, value)


def _add(algebra: Algebra, cell: Cell, term: ir.Value) -> None:
    fetch = buffers.read if types.is_tensor(term.type) else buffers.load
    buffers.write(algebra.plus(fetch(*cell), term), *cell)
