"""Turns the adjoint of a stencil, which adds to several neighbours, into a stencil again.

    for i = 0 .. m-1, for j           for i = 0 .. m, for j
      d[i, j]     += a(i, j)   ==>      d[i, j] += (a(i, j) if i < m) + (b(i-1, j) if i > 0)
      d[i + 1, j] += b(i, j)

Each row then gathers its own terms, so it is stored once and may go to any thread. Along a row the
terms pass from one iteration to the next in a `rolling_window` of carries. Only that is done
where each row would repeat costly work. The loops given here count from 0 by 1, their iterations
commute, and no two of their buffers overlap.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from functools import reduce

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.indices import Element, Sum, is_invariant
from enzyme_mlir.analysis.reductions import Update, accesses_in, commuting_additions
from enzyme_mlir.autodiff.algebra import Algebra, zero_like
from enzyme_mlir.autodiff.iterations import in_iterations, slice_of
from enzyme_mlir.autodiff.reverse import costs
from enzyme_mlir.codegen.adjoints.rolling_window import MAX_SPAN, Chain, carry
from enzyme_mlir.ir import buffers, build, types, walk

_MAX_REPEATED = 48
"""The most that gathering may add to the cost of an iteration."""
_MAX_LANES = 64

Stencil = dict[tuple[int, ...], list[Update]]
"""The additions of a nest to one buffer, by how many iterations of each loop they are ahead."""


def nest_of(loop: ir.Operation, usable: Collection[ir.Operation]) -> list[ir.Operation]:
    """Return `loop`, within those `usable` loops around it that do nothing else and are a box."""
    nest = [loop]
    while (outer := nest[0].parent) is not None and outer in usable:
        if not all(_is_harmless(op) for op in walk.ops(walk.body(outer)) if op != nest[0]):
            break
        if not all(is_invariant(inner.operands[1], outer) for inner in nest):
            break
        nest.insert(0, outer)
    return nest


def _is_harmless(op: ir.Operation) -> bool:
    """Whether it may run before its loop, even if that has no iteration."""
    return behaviour.is_pure(op) and not len(op.regions) and not behaviour.may_fault(op)


def rearrange(nest: Sequence[ir.Operation]) -> None:
    """Gather each stencil in the innermost loop of `nest` over as many of its loops as pays."""
    if any(len(op.regions) for op in walk.ops(walk.body(nest[-1]))):
        return
    for depth in range(len(nest) - 1):
        for stencil in _stencils(nest[depth:]):
            if any(any(x[:-1]) for x in stencil) and _can_gather(stencil, nest[depth:]):
                _gather(stencil, nest[depth:])
    _pass_along(nest[-1], list(map(_ahead, _stencils(nest[-1:]))))


def _ahead(stencil: Stencil) -> dict[ir.Operation, int]:
    return {op: k for (k,), group in stencil.items() for x in group for op in (x.load, x.store)}


def _pass_along(loop: ir.Operation, lines: Sequence[dict[ir.Operation, int]]) -> None:
    chains = (Chain(ahead, only_adds=True) for ahead in lines)
    small = (x for x in chains if x.span and math.prod(types.shape(x.type)) <= _MAX_LANES)
    reduce(carry, small, loop)


def _additions(stencil: Stencil) -> list[Update]:
    return [addition for group in stencil.values() for addition in group]


def _stencils(nest: Sequence[ir.Operation]) -> list[Stencil]:
    additions = commuting_additions(nest[-1])
    adding = {op for addition in additions for op in (addition.load, addition.store)}
    elements = (Element.of(op) for op in accesses_in(nest[-1]) if op not in adding)
    observed = {_base(element) for element in elements if element is not None}
    rows: dict[object, list[Update]] = {}
    for x in additions:
        if _base(x.element) not in observed and not types.is_dynamic(x.step.term.type):
            rows.setdefault(_row(x.element, nest), []).append(x)
    stencils = (_by_shift(group, nest) for row, group in rows.items() if row is not None)
    return [x for x in stencils if 0 < max(map(max, x)) <= MAX_SPAN]


def _base(element: Element) -> ir.Value:
    return behaviour.viewed(element.buffer)


def _ivs(nest: Sequence[ir.Operation]) -> list[ir.Value]:
    return [walk.body(loop).arguments[0] for loop in nest]


def _row(element: Element, nest: Sequence[ir.Operation]) -> object | None:
    """Return what the elements that differ from `element` only by whole iterations share."""
    ivs, sums = _ivs(nest), list(map(Sum.of, element.indices))
    moving = [[term for term in index.terms if term[0] in ivs] for index in sums]
    fixed = [x for index in sums for x, _ in index.terms if x not in ivs]
    if not all(is_invariant(value, nest[0]) for value in (element.buffer, *fixed)):
        return None
    used = [terms for terms in moving if terms]
    if len(used) != len(nest) or any([(iv, 1)] not in used for iv in ivs):
        return None
    return (
        element.buffer,
        *(x.terms if moves else x for x, moves in zip(sums, moving, strict=True)),
    )


def _by_shift(additions: Sequence[Update], nest: Sequence[ir.Operation]) -> Stencil:
    def offset(addition: Update, iv: ir.Value) -> int:
        return next(x.constant for x in map(Sum.of, addition.element.indices) if (iv, 1) in x.terms)

    least = {iv: min(offset(x, iv) for x in additions) for iv in _ivs(nest)}
    stencil: Stencil = {}
    for x in additions:
        stencil.setdefault(tuple(offset(x, iv) - low for iv, low in least.items()), []).append(x)
    return stencil


def _can_gather(stencil: Stencil, nest: Sequence[ir.Operation]) -> bool:
    """Whether the terms can be computed before the nest, once for each row and at little cost."""
    rows: dict[tuple[int, ...], list[ir.Value]] = {}
    for shifts, group in stencil.items():
        rows.setdefault(shifts[:-1], []).extend(x.step.term for x in group)
    needed = [x for terms in rows.values() for x in slice_of(terms, nest[0]) if x not in _ivs(nest)]
    accesses = [(op, x) for op in accesses_in(nest[-1]) if (x := Element.of(op))]
    fresh, written = set(), set()
    for op, element in accesses:
        if op.name in behaviour.STORES:
            written.add(_base(element))
        elif _base(element) not in written:
            fresh.add(op)
    ops = [op for op in map(walk.definer, needed) if op and (op in fresh or behaviour.is_pure(op))]
    if len(ops) < len(needed):
        return False
    repeats = (Counter(ops) - Counter(set(ops))).elements()
    return (
        sum(costs.repeating(x, types.element(x.results[0].type)) for x in repeats) <= _MAX_REPEATED
    )


def _gather(stencil: Stencil, nest: Sequence[ir.Operation]) -> None:
    """Do the additions of `stencil` in loops of their own, before its nest."""
    spans = [max(column) for column in zip(*stencil, strict=True)][:-1]
    ahead: dict[ir.Operation, int] = {}

    def term(addition: Update, shifts: Sequence[int], ivs: list[ir.Value]) -> ir.Value:
        """Build what `addition` gives the row of these iterations, which may be nothing."""
        source, exists = ivs.copy(), []
        for k in (k for k, span in enumerate(spans) if span):
            wanted, last = build.arith("subi", ivs[k], shifts[k]), build.arith("subi", counts[k], 1)
            source[k] = build.arith("minsi", build.arith("maxsi", wanted, 0), last)
            exists.append(build.cmpi("eq", source[k], wanted))
        (value,) = in_iterations([addition.step.term], nest, source)
        return build.select(build.all_of(exists), value, zero_like(value))

    def update(ivs: list[ir.Value], _: object) -> list[ir.Value]:
        for along in sorted({shifts[-1] for shifts in stencil}):
            own = [(x, y) for y, group in stencil.items() if y[-1] == along for x in group]
            terms, (first, shifts) = [term(*x, ivs) for x in own], own[0]
            source = [
                build.arith("subi", iv, x) for iv, x in zip(ivs, (*shifts[:-1], 0), strict=True)
            ]
            place = [first.element.buffer, *first.element.indices]
            buffer, *indices = in_iterations(place, nest, source)
            total = reduce(Algebra().plus, terms)
            old = buffers.fetch(buffer, indices, total.type)
            store = buffers.write(Algebra().plus(old, total), buffer, indices)
            ahead[old.owner.operation] = ahead[store] = along
        return []

    with build.before(nest[0]):
        counts = in_iterations([loop.operands[1] for loop in nest], nest, [])
        ends = [*map(build.add, counts, spans), counts[-1]]
        runs = build.all_of(build.cmpi("sgt", x, 0) for x in counts)
        gathering = build.if_else(runs, lambda: build.loop_nest(ends, [], update))
    for addition in _additions(stencil):
        for op in (addition.store, addition.step.op, addition.load):
            op.erase()
    _pass_along(walk.named(gathering, "scf.for")[0], [ahead])
