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
from collections.abc import Sequence
from functools import partial, reduce
from itertools import product

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.indices import Element, Sum, is_inside, is_invariant
from enzyme_mlir.analysis.joins import Range, controls
from enzyme_mlir.analysis.reductions import Update, additions_in
from enzyme_mlir.autodiff.iterations import is_recurrence, slice_of
from enzyme_mlir.codegen.parallel.privatize import REDUCTION
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import build, remarks, rewrite, types, walk
from enzyme_mlir.ir.loops import is_innermost, keep_rolled, mark_minor, restrict

_MAX_OPS = 150
_LANE_COPIES = (4, 2)
_SCALAR_COPIES = (3, 2)
"""LLVM would put four scalars in a vector, and fill that from their rows by a slow gather."""


def copies_for(loop: ir.Operation, target: Target) -> int:
    """Return how many iterations of `loop` should run in step. Its sums must be marked."""
    inner = [x for x in walk.named(loop, "scf.for")[:-1] if is_innermost(x)]
    inner = [x for x in inner if all(_is_jammed(y, loop) for y in (x, *walk.around(x, loop)))]
    if len(walk.nested(loop)) > _MAX_OPS or not any(_gains(x, loop) for x in inner):
        return 1
    held = max(sum(_registers(x, target) for x in _held(each, loop)) for each in inner)
    has_lanes = any(types.is_tensor(x.type) for op in walk.nested(loop) for x in op.results)
    counts = _LANE_COPIES if has_lanes else _SCALAR_COPIES
    return next((x for x in counts if x * held <= target.registers), 1)


def _is_jammed(op: ir.Operation, loop: ir.Operation) -> bool:
    """Whether `op` is a long loop whose bounds do not come from memory."""
    if op.name != "scf.for" or Range.of(op).is_short() or not Range.of(op).is_consecutive():
        return False
    sources = map(walk.definer, slice_of(controls(op), loop))
    return all(x is None or behaviour.is_pure(x) for x in sources)


def _gains(inner: ir.Operation, loop: ir.Operation) -> bool:
    """Whether copies of an innermost loop share lanes, or each wait for a sum."""
    accesses = [(op, x) for op in walk.ops(walk.body(inner)) if (x := Element.of(op))]
    for op, element in accesses:
        if all(is_invariant(x, inner) for x in element.indices):
            if op.name in behaviour.STORES:
                return True
        elif op.name.startswith("enzyme.") and _is_shared(op, loop):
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


def _is_shared(access: ir.Operation, loop: ir.Operation) -> bool:
    """Whether all copies of a load or a store in jammed loops use the same element."""
    if (element := Element.of(access)) is None:
        return False
    ivs = {walk.body(x).arguments[0] for x in walk.around(access, loop)}
    terms = (x for index in element.indices for x, _ in Sum.of(index).terms)
    return all(x in ivs or is_invariant(x, loop) for x in (element.buffer, *terms))


def jam(loop: ir.Operation, count: int) -> None:
    """`loop` runs by 1, a multiple of `count` times. Its iterations share only the marked sums."""
    remarks.on_loop(loop, f"unrolled by {count} and jammed, if a run-time test passes")
    block = walk.body(loop)
    iv = block.arguments[0]
    *ops, end = walk.ops(block)
    with build.before(loop):
        loop.operands[2] = build.index(count)
    with build.before(end):
        copies = [{iv: build.arith("addi", iv, k)} for k in range(count)]
        _Jammer(loop).build(ops, copies)
    for op in reversed(ops):
        op.erase()


class _Jammer:
    def __init__(self, loop: ir.Operation) -> None:
        self._loop = loop
        self._sums = {x.store: x for x in additions_in(loop) if REDUCTION in x.store.attributes}
        self._parts = {op for x in self._sums.values() for op in (x.load, x.step.op)}

    def build(self, ops: Sequence[ir.Operation], copies: Sequence[rewrite.ValueMap]) -> None:
        """Build each of `ops` for all copies, before the next."""
        for op in (x for x in ops if x not in self._parts):
            is_shared = _is_shared(op, self._loop)
            if (addition := self._sums.get(op)) is not None:
                for group in [copies] if is_shared else [[x] for x in copies]:
                    self._add(addition, group)
            elif _is_jammed(op, self._loop):
                self._inner_loop(op, copies)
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

    def _inner_loop(self, inner: ir.Operation, copies: Sequence[rewrite.ValueMap]) -> None:
        """Build one loop for the iterations that all copies have, and others for what is left."""
        (iv, *carried), (*ops, end) = walk.body(inner).arguments, walk.ops(walk.body(inner))
        first, stop, _, *inits = inner.operands

        def common(name: str, bound: ir.Value) -> ir.Value:
            return reduce(partial(build.arith, name), _in_each(copies, [bound]))

        def rests(totals: list[ir.Value], edge: ir.Value, is_before: bool) -> list[ir.Value]:
            if is_invariant(first if is_before else stop, self._loop):
                return totals
            found: list[ir.Value] = []
            for values in copies:
                own = totals[len(found) :][: len(inits)]
                found += _rest(inner, dict(values), own, edge, is_before)
            return found

        def body(position: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
            inside = [values | {iv: position} for values in copies]
            _deal(inside, carried, carries)
            self.build(ops, inside)
            return _in_each(inside, list(end.operands))

        with inner.location:
            lower = common("maxsi", first)
            upper = build.arith("maxsi", lower, common("minsi", stop))
            totals = rests(_in_each(copies, inits), lower, is_before=True)
            totals = list(build.for_loop(lower, upper, totals, body).results)
            _deal(copies, list(inner.results), rests(totals, upper, is_before=False))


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
    edge: ir.Value,
    is_before: bool,
) -> list[ir.Value]:
    """Build the iterations of one copy of `inner` that come before an `edge`, or from it on."""
    lower, upper = (values.get(x, x) for x in controls(inner)[:2])
    if is_before:
        upper = build.arith("minsi", upper, edge)
    else:
        lower = build.arith("maxsi", lower, edge)
    copy = restrict(rewrite.clone(inner, values), lower, upper, inits)
    keep_rolled(copy)
    mark_minor(copy)
    return list(copy.results)
