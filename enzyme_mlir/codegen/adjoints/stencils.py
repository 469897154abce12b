"""Turns the adjoint of a stencil, which adds to several neighbours, into a stencil again.

    for j = 0 .. n-1              for j = 0 .. n
      d[j]   += a(j)      ==>       d[j] += (a(j) if j < n) + (b(j-1) if j > 0)
      d[j+1] += b(j)

On the left each iteration waits for the store of the one before, and stores more than the primal
did. The loops given here count from 0 by 1, and their iterations commute.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.indices import Element, Sum, is_inside, is_invariant
from enzyme_mlir.analysis.reductions import Update, accesses_in, commuting_additions
from enzyme_mlir.autodiff.algebra import Algebra, zero_like
from enzyme_mlir.ir import buffers, build, rewrite, types, walk

_MAX_SPAN = 8
_MAX_OPS = 500
"""The most ops that the terms of one stencil may need between them."""


@dataclass(frozen=True)
class Stencil:
    """The additions of a loop nest to one buffer."""

    nest: Sequence[ir.Operation]
    additions: list[Update]
    shifts: list[list[int]]
    """For each addition and loop: how many iterations its element is ahead of the hindmost one."""


def nest_of(loop: ir.Operation, usable: Sequence[ir.Operation]) -> list[ir.Operation]:
    """Return `loop`, within those `usable` loops around it that do nothing else and are a box."""
    nest = [loop]
    while (outer := nest[0].parent) is not None and outer in usable:
        others = [op for op in walk.ops(walk.body(outer)) if op != nest[0]]
        if not all(behaviour.is_pure(op) and not len(op.regions) for op in others):
            break
        if not all(is_invariant(inner.operands[1], outer) for inner in nest):
            break
        nest.insert(0, outer)
    return nest


def find_stencil(nest: Sequence[ir.Operation]) -> Stencil | None:
    """Return a stencil in the innermost loop of `nest`, over as many of its loops as possible."""
    if any(len(op.regions) for op in walk.ops(walk.body(nest[-1]))):
        return None
    additions = commuting_additions(nest[-1])
    adding = {op for addition in additions for op in (addition.load, addition.store)}
    elements = (Element.of(op) for op in accesses_in(nest[-1]) if op not in adding)
    observed = {_base(element) for element in elements if element is not None}
    additions = [x for x in additions if _base(x.element) not in observed]
    additions = [x for x in additions if not types.is_dynamic(x.step.term.type)]
    for depth in range(len(nest)):
        rows: dict[object, list[Update]] = {}
        for addition in additions:
            rows.setdefault(_row(addition.element, nest[depth:]), []).append(addition)
        for row, group in rows.items():
            if row is not None and (stencil := _stencil(nest[depth:], group)) is not None:
                return stencil
    return None


def _base(element: Element) -> ir.Value:
    """Return the buffer that views lead back to. In the loops given here, no two overlap."""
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


def _stencil(nest: Sequence[ir.Operation], additions: list[Update]) -> Stencil | None:
    sums = [list(map(Sum.of, addition.element.indices)) for addition in additions]
    axes = [
        next(axis for axis, index in enumerate(sums[0]) if (iv, 1) in index.terms)
        for iv in _ivs(nest)
    ]
    least = [min(indices[axis].constant for indices in sums) for axis in axes]
    shifts = [[x[axis].constant - low for axis, low in zip(axes, least, strict=True)] for x in sums]
    if not 0 < max(map(max, shifts)) <= _MAX_SPAN:
        return None
    needed = [_slice(addition.step.term, nest) for addition in additions]
    if sum(map(len, needed)) > _MAX_OPS:
        return None
    # The terms are computed before the nest, so they must see memory as it is there.
    fresh, written = set(), set()
    for op in accesses_in(nest[-1]):
        if (element := Element.of(op)) is not None and op.name in behaviour.STORES:
            written.add(_base(element))
        elif element is not None and _base(element) not in written:
            fresh.add(op)
    for value in (value for values in needed for value in values):
        source = walk.definer(value)
        repeatable = source is not None and (source in fresh or behaviour.is_pure(source))
        if not repeatable and value not in _ivs(nest):
            return None
    return Stencil(nest, additions, shifts)


def _slice(value: ir.Value, nest: Sequence[ir.Operation]) -> list[ir.Value]:
    """Return the values in `nest` from which `value` is computed, in order, and itself."""

    def operands(result: ir.Value) -> list[ir.Value]:
        op = walk.definer(result)
        return [] if op is None else [x for x in op.operands if is_inside(x, nest[0])]

    return post_order([value] if is_inside(value, nest[0]) else [], operands)


def _again(
    value: ir.Value, nest: Sequence[ir.Operation], iterations: Sequence[ir.Value]
) -> ir.Value:
    """Compute here what `value` is in these iterations of the loops of `nest`."""
    values: rewrite.ValueMap = dict(zip(_ivs(nest), iterations, strict=False))
    for needed in _slice(value, nest):
        if needed not in values:
            rewrite.clone(needed.owner.operation, values)
    return values.get(value, value)


def gather(stencil: Stencil) -> None:
    """Do the additions of `stencil` in loops of their own, before its nest."""
    nest = stencil.nest
    spans = [max(column) for column in zip(*stencil.shifts, strict=True)]

    def term(
        addition: Update, shifts: list[int], iterations: list[ir.Value], edge: bool
    ) -> ir.Value:
        """Build what `addition` gives the element of these iterations, which may be nothing."""
        source, exists = [], []
        for depth, iteration in enumerate(iterations):
            source.append(build.arith("subi", iteration, shifts[depth]))
            if spans[depth] and (edge or depth < len(nest) - 1):
                exists.append(build.cmpi("ult", source[-1], counts[depth]))
                source[-1] = build.select(exists[-1], source[-1], build.index(0))
        value = _again(addition.step.term, nest, source)
        for condition in exists:
            value = build.select(condition, value, zero_like(value))
        return value

    def update(outer: list[ir.Value], edge: bool, last: ir.Value) -> None:
        iterations, shifts = [*outer, last], stencil.shifts
        terms = [term(*x, iterations, edge) for x in zip(stencil.additions, shifts, strict=True)]
        own = [build.arith("subi", *pair) for pair in zip(iterations, shifts[0], strict=True)]
        first = stencil.additions[0].element
        buffer, *indices = (_again(x, nest, own) for x in (first.buffer, *first.indices))
        terms.append(buffers.fetch(buffer, indices, terms[0].type))
        buffers.write(reduce(Algebra().plus, terms), buffer, indices)

    def loops(outer: list[ir.Value]) -> list[ir.Value]:
        count, span = counts[len(outer)], spans[len(outer)]
        end = build.arith("addi", count, span)
        if len(outer) < len(nest) - 1:
            build.each(0, end, 1, lambda iteration: loops([*outer, iteration]))
            return []
        inner_end = build.arith("maxsi", count, span)
        build.each(0, span, 1, partial(update, outer, True))
        build.each(span, inner_end, 1, partial(update, outer, False))
        build.each(inner_end, end, 1, partial(update, outer, True))
        return []

    with build.before(nest[0]):
        counts = [_again(loop.operands[1], nest, []) for loop in nest]
        build.if_else(build.all_of(build.cmpi("sgt", x, 0) for x in counts), lambda: loops([]))
    for addition in stencil.additions:
        for op in (addition.store, addition.step.op, addition.load):
            op.erase()
