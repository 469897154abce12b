"""What tells the trip count of a loop whose bounds do not, for `tape_sizes`.

    scf.while (%t = %first) { %t < %n } do { %t + 2 }      ==>   (%n - %first) / 2
    scf.for %k = 0 to load %lengths[%i] { load %x[%k] }    ==>   at most dim(%x)
    scf.for %k = load %starts[%i] to load %starts[%i + 1] {
      load %values[%k] }                                   ==>   dim(%values) for all %i together

These are for estimates: one may be off by an iteration, and takes no integer to wrap round.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.indices import Element, Sum
from enzyme_mlir.analysis.joins import controls
from enzyme_mlir.ir import types, walk

_CASTS = ("arith.index_cast", "arith.index_castui", "arith.extsi", "arith.extui")


class Counter(NamedTuple):
    """An integer that goes up or down from `first` by `step`, until it reaches `end`."""

    first: ir.Value
    end: ir.Value
    step: int


def counter_of(loop: ir.Operation) -> Counter | None:
    """Return the counter of an `scf.while` that tests nothing else."""
    before, after = walk.blocks(loop)
    condition, *passed = walk.terminator(before).operands
    if (test := walk.definer(condition)) is None or test.name != "arith.cmpi":
        return None
    for tested, end in (list(test.operands), list(test.operands)[::-1]):
        if (carry := _shifted(tested, before)) is None:
            continue
        following = walk.terminator(after).operands[carry]
        if (result := _shifted(following, after)) is not None:
            step = Sum.of(following).constant + Sum.of(passed[result]).constant
            if step and _shifted(passed[result], before) == carry:
                return Counter(loop.operands[carry], end, step)
    return None


def _shifted(value: ir.Value, block: ir.Block) -> int | None:
    """Return the position of the argument of `block` to which `value` adds a constant."""
    terms = Sum.of(value).terms
    return next((i for i, x in enumerate(block.arguments) if terms == {(x, 1)}), None)


def walked_axes(loop: ir.Operation) -> Iterator[tuple[ir.Value, int]]:
    """Yield the buffers and tensors that each iteration of an `scf.for` indexes, with the axis."""
    body = walk.body(loop)
    for element in filter(None, map(_element, walk.ops(body))):
        first = len(types.shape(element.buffer.type)) - len(element.indices)
        for axis, index in enumerate(element.indices, first):
            if [_uncast(x) for x, _ in Sum.of(_uncast(index)).terms] == [body.arguments[0]]:
                yield element.buffer, axis


def loop_over_rows(loop: ir.Operation) -> ir.Operation | None:
    """Return the loop around an `scf.for` in which each run starts where the one before ended."""
    lower, upper = (walk.definer(_uncast(x)) for x in controls(loop)[:2])
    start, end = lower and _element(lower), upper and _element(upper)
    if not (start and end and start.indices and start.buffer == end.buffer):
        return None
    row, following = (Sum.of(_uncast(x.indices[-1])) for x in (start, end))
    if following.plus(row, -1) != Sum(frozenset(), 1):
        return None
    terms = {_uncast(x) for x, _ in row.terms}
    around = (x for x in walk.ancestors(loop) if x.name == "scf.for")
    return next((x for x in around if walk.body(x).arguments[0] in terms), None)


def _element(op: ir.Operation) -> Element | None:
    if op.name not in ("tensor.extract", "tensor.insert"):
        return Element.of(op)
    tensor, *indices = list(op.operands)[op.name == "tensor.insert" :]
    return Element(tensor, indices)


def _uncast(value: ir.Value) -> ir.Value:
    while (op := walk.definer(value)) is not None and op.name in _CASTS:
        value = op.operands[0]
    return value
