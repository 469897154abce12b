"""Unroll-and-jam: a few iterations of an outer loop run in step, each in registers of its own.

    for i                               for i step 2
      for j = 0 to i            =>        for j = 0 to i
        d[j] += g[i] * a[i, j]              d[j] += g[i] * a[i, j] + g[i + 1] * a[i + 1, j]
                                          d[i] += g[i + 1] * a[i + 1, i]

This is outer-loop vectorization for iterations that fill a vector by themselves, with the lanes of
a derivative, or whose inner loops differ in length. They share loads and additions, and the sums of
one do not wait for those of another.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from itertools import product

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.indices import Element, Sum, is_inside, is_invariant
from enzyme_mlir.analysis.joins import Range, controls
from enzyme_mlir.analysis.reductions import Update, additions_in
from enzyme_mlir.autodiff.iterations import is_recurrence, slice_of
from enzyme_mlir.codegen.nests.emission import MINOR
from enzyme_mlir.codegen.parallel.privatize import REDUCTION
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import build, remarks, rewrite, types, walk

_MAX_OPS = 150
_COPIES = (4, 2)

_Slopes = Mapping[ir.Value, int]
"""By how much each induction variable differs from one copy to the next."""


def copies_for(loop: ir.Operation, target: Target) -> int:
    """Return how many iterations of `loop` should run in step. Its sums must be marked."""
    inner = [x for x in walk.named(loop, "scf.for")[:-1] if len(walk.named(x, "scf.for")) == 1]
    inner = [x for x in inner if all(_is_jammed(y, loop) for y in (x, *walk.around(x, loop)))]
    if len(walk.nested(loop)) > _MAX_OPS or not any(_gains(x, loop) for x in inner):
        return 1
    held = max(sum(_registers(x, target) for x in _held(each, loop)) for each in inner)
    return next((x for x in _COPIES if x * held <= target.registers), 1)


def _is_jammed(op: ir.Operation, loop: ir.Operation) -> bool:
    """Whether `op` is a long loop whose bounds do not come from memory."""
    if op.name != "scf.for" or Range.of(op).is_short() or not Range.of(op).is_consecutive():
        return False
    sources = map(walk.definer, slice_of(controls(op), loop))
    return all(x is None or behaviour.is_pure(x) for x in sources)


def _gains(inner: ir.Operation, loop: ir.Operation) -> bool:
    """Whether copies of an innermost loop share lanes, or each wait for a sum."""
    accesses = [(op, x) for op in walk.ops(walk.body(inner)) if (x := Element.of(op))]
    iv = walk.body(loop).arguments[0]
    for op, element in accesses:
        if all(is_invariant(x, inner) for x in element.indices):
            if op.name in behaviour.STORES:
                return True
        elif op.name.startswith("enzyme.") and _shift(element, inner, loop, {iv: 1}) is not None:
            return True
    return any(
        types.is_tensor(x.type) or is_recurrence(inner, position)
        for position, x in enumerate(inner.results)
    )


def _held(inner: ir.Operation, loop: ir.Operation) -> list[ir.Value]:
    """Return the values of one copy that are live throughout an innermost loop."""
    own = [x for x in walk.captured(inner) if is_inside(x, loop)]
    loads = walk.named(inner, *behaviour.LOADS)
    fixed = [x.result for x in loads if all(is_invariant(y, inner) for y in x.operands)]
    return [*inner.results, *own, *fixed]


def _registers(value: ir.Value, target: Target) -> int:
    if types.is_handle(value.type) or not isinstance(types.element(value.type), ir.FloatType):
        return 0
    return math.ceil(math.prod(types.shape(value.type)) / target.lanes(8))


def _is_shared(element: Element, loop: ir.Operation, slopes: _Slopes) -> bool:
    """Whether all copies use the same element."""

    def is_same(index: ir.Value) -> bool:
        terms = Sum.of(index).terms
        is_known = all(x in slopes or is_invariant(x, loop) for x, _ in terms)
        return is_known and not sum(slopes.get(x, 0) * factor for x, factor in terms)

    return is_invariant(element.buffer, loop) and all(map(is_same, element.indices))


def _shift(
    element: Element, inner: ir.Operation, loop: ir.Operation, slopes: _Slopes
) -> int | None:
    """Return how far each copy of `inner` must be ahead of the last, for all to use one element."""
    between = (x for x in walk.around(inner, loop) if x.name == "scf.for")
    around = {walk.body(x).arguments[0]: 0 for x in between} | dict(slopes)
    iv = walk.body(inner).arguments[0]
    return next((x for x in (0, 1, -1) if _is_shared(element, loop, around | {iv: x})), None)


def jam(loop: ir.Operation, count: int) -> None:
    """`loop` runs by 1, a multiple of `count` times. Its iterations share only the marked sums."""
    remarks.on_loop(loop, f"unrolled by {count} and jammed, if a run-time test passes")
    block = walk.body(loop)
    iv = block.arguments[0]
    for inner in walk.named(loop, "scf.for")[:-1]:
        _distribute(inner, loop)
    *ops, end = walk.ops(block)
    with build.before(loop):
        loop.operands[2] = build.index(count)
    with build.before(end):
        copies = [{iv: build.arith("addi", iv, k)} for k in range(count)]
        _Jammer(loop).build(ops, copies, {iv: 1})
    for op in reversed(ops):
        op.erase()


def _shared_sums(loop: ir.Operation) -> list[Update]:
    return [x for x in additions_in(loop) if REDUCTION in x.store.attributes]


def _distribute(inner: ir.Operation, loop: ir.Operation) -> None:
    """Make a loop for each shift that the sums of `inner` need, as in a convolution's adjoint."""
    slopes = {walk.body(loop).arguments[0]: 1}

    def sums(copy: ir.Operation) -> list[tuple[Update, int]]:
        return [(x, _shift(x.element, copy, loop, slopes) or 0) for x in _shared_sums(copy)]

    kept = {op for x, _ in sums(inner) for op in (x.load, x.store)}
    others = (x for x in walk.ops(walk.body(inner)) if x not in kept)
    only_adds = all(x.name in behaviour.LOADS or behaviour.is_pure(x) for x in others)
    shifts = sorted({shift for _, shift in sums(inner)})
    if len(shifts) < 2 or len(inner.results) or not only_adds:
        return
    for wanted in shifts:
        with build.before(inner):
            for addition, shift in sums(inner.clone().operation):
                for op in (addition.store, addition.step.op, addition.load) * (shift != wanted):
                    op.erase()
    inner.erase()


class _Jammer:
    def __init__(self, loop: ir.Operation) -> None:
        self._loop = loop
        self._sums = {x.store: x for x in _shared_sums(loop)}
        self._parts = {op for x in self._sums.values() for op in (x.load, x.step.op)}

    def build(
        self, ops: Sequence[ir.Operation], copies: Sequence[rewrite.ValueMap], slopes: _Slopes
    ) -> None:
        """Build each of `ops` for all copies, before the next."""
        for op in (x for x in ops if x not in self._parts):
            element = Element.of(op)
            is_shared = element is not None and _is_shared(element, self._loop, slopes)
            if (addition := self._sums.get(op)) is not None:
                for group in [copies] if is_shared else [[x] for x in copies]:
                    self._add(addition, group)
            elif _is_jammed(op, self._loop):
                self._inner_loop(op, copies, slopes)
            elif is_shared and op.name in behaviour.LOADS:
                loaded = rewrite.clone(op, copies[0]).result
                for values in copies:
                    values[op.result] = loaded
            else:
                for values in copies:
                    rewrite.clone(op, values)

    @staticmethod
    def _add(addition: Update, copies: Sequence[rewrite.ValueMap]) -> None:
        total = rewrite.clone(addition.load, copies[0]).result
        for values in copies:
            values[addition.step.total] = total
            total = rewrite.clone(addition.step.op, values).result
        rewrite.clone(addition.store, copies[-1])

    def _inner_loop(
        self, inner: ir.Operation, copies: Sequence[rewrite.ValueMap], slopes: _Slopes
    ) -> None:
        """Build one loop for the iterations that all copies have, and others for what is left."""
        (iv, *carried), (*ops, end) = walk.body(inner).arguments, walk.ops(walk.body(inner))
        (first, stop, _, *inits), shift = inner.operands, self._best_shift(inner, slopes)
        leads = [k * shift for k in range(len(copies))]

        def common(name: str, bound: ir.Value) -> ir.Value:
            own = map(partial(build.arith, "subi"), _in_each(copies, [bound]), leads)
            return reduce(partial(build.arith, name), own)

        def rests(totals: list[ir.Value], bound: ir.Value, edge: ir.Value) -> list[ir.Value]:
            if not shift and is_invariant(bound, self._loop):
                return totals
            found: list[ir.Value] = []
            for values, lead in zip(copies, leads, strict=True):
                own = totals[len(found) :][: len(inits)]
                found += _rest(inner, dict(values), own, build.add(edge, lead), edge is lower)
            return found

        def body(position: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
            inside = [
                x | {iv: build.arith("addi", position, k)}
                for x, k in zip(copies, leads, strict=True)
            ]
            _deal(inside, carried, carries)
            self.build(ops, inside, {**slopes, iv: shift})
            return _in_each(inside, list(end.operands))

        with inner.location:
            lower = common("maxsi", first)
            upper = build.arith("maxsi", lower, common("minsi", stop))
            jammed = build.for_loop(
                lower, upper, rests(_in_each(copies, inits), first, lower), body
            )
            _deal(copies, list(inner.results), rests(list(jammed.results), stop, upper))

    def _best_shift(self, inner: ir.Operation, slopes: _Slopes) -> int:
        """A shared addition counts for its load and for its store."""
        elements = filter(None, map(Element.of, walk.ops(walk.body(inner))))
        votes = Counter(_shift(x, inner, self._loop, slopes) for x in elements if x.indices)
        return max((0, 1, -1), key=votes.__getitem__)


def _in_each(copies: Sequence[rewrite.ValueMap], values: Sequence[ir.Value]) -> list[ir.Value]:
    """Return what `values` are in the first copy, then in the second, and so on."""
    return [copy.get(x, x) for copy in copies for x in values]


def _deal(
    copies: Sequence[rewrite.ValueMap], values: Sequence[ir.Value], made: Sequence[ir.Value]
) -> None:
    """The converse of `_in_each`."""
    for (copy, value), own in zip(product(copies, values), made, strict=True):
        copy[value] = own


def _rest(
    inner: ir.Operation,
    values: rewrite.ValueMap,
    inits: Sequence[ir.Value],
    edge: build.Extent,
    is_before: bool,
) -> list[ir.Value]:
    """Build the iterations of one copy of `inner` that come before an `edge`, or from it on."""
    copy, (side, name) = rewrite.clone(inner, values), (1, "minsi") if is_before else (0, "maxsi")
    with build.before(copy):
        copy.operands[side] = build.arith(name, copy.operands[side], edge)
    for position, init in enumerate(inits, 3):
        copy.operands[position] = init
    rewrite.keep_rolled(copy)
    copy.attributes[MINOR] = ir.UnitAttr.get()
    return list(copy.results)
