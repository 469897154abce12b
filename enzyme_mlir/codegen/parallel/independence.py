"""Proves that the iterations of a loop depend on one another only in ways that can be put off."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.analysis.dependences import Cause, Dependence, Dependences, describe
from enzyme_mlir.analysis.dependences.model import VIEWS
from enzyme_mlir.analysis.indices import Element, is_inside, is_invariant
from enzyme_mlir.analysis.reductions import SUM, terms_of_sum
from enzyme_mlir.codegen import simd
from enzyme_mlir.ir import build, types, walk
from enzyme_mlir.ir.addresses import Span, has_distinct_elements


class Declined(Exception):
    """Says why a loop stays as it is."""


@dataclass(frozen=True)
class Independence:
    """What the iterations of a loop share, provided that no `written` element has two names."""

    fold: list[ir.Operation]
    """The ops that depend on the carries. They can run later, in order, given the `terms`."""
    terms: list[ir.Value]
    sums: list[ir.Value]
    """The buffers that iterations only add to, in any order."""
    written: list[ir.Value]
    rivals: list[tuple[ir.Value, ir.Value]]
    """Each of those with each other buffer of the loop that it may overlap."""

    def tests(self) -> list[ir.Value]:
        """Build the conditions of that proviso."""
        found = [has_distinct_elements(x) for x in self.written if x not in self.sums]
        span = cache(Span.of)
        return found + [span(ours).is_apart_from(span(theirs)) for ours, theirs in self.rivals]


def independence_of(loop: ir.Operation, aliasing: Aliasing) -> Independence:
    """Raise `Declined` unless iterations meet in memory only to add to sums."""
    fold, accesses = _fold(loop), _accesses(loop)
    results = {*list(walk.body(loop).arguments)[1:], *(x for op in fold for x in op.results)}
    used = (x for op in [*fold, walk.terminator(walk.body(loop))] for x in op.operands)
    terms = [x for x in dict.fromkeys(used) if x not in results and is_inside(x, loop)]
    if not all(map(is_small, terms)):
        raise Declined("a carried value needs one that is too large for registers")
    sums = []
    for dependence in Dependences(aliasing).carried(loop):
        buffer, *others = set(dependence.buffers)
        if not all(x in accesses for x in dependence.buffers):
            raise Declined(dependence.reason)
        if not others and dependence.cause not in (Cause.LAYOUT, Cause.STRIDES):
            _require_sum(dependence, accesses[buffer])
            sums.append(buffer)
    stores = {x: [op for op in ops if op.name in behaviour.STORES] for x, ops in accesses.items()}
    for op in (op for buffer, ops in stores.items() if buffer not in sums for op in ops):
        if all(is_invariant(x, loop) for x in list(op.operands)[1:]):
            raise Declined(f"{describe(op)} has one element for all iterations")
    written, read = ([x for x in accesses if bool(stores[x]) == kind] for kind in (True, False))
    pairs = ((x, y) for k, x in enumerate(written, 1) for y in written[k:] + read)
    rivals = [(x, y) for x, y in pairs if aliasing.memory(x).may_alias(aliasing.memory(y))]
    return Independence(fold, terms, sums, written, rivals)


def _require_sum(dependence: Dependence, ops: list[ir.Operation]) -> None:
    """Check that `ops`, which are all that touch a buffer, only add to it, in any order."""
    buffer, updates = dependence.buffers[0], dependence.updates
    is_sum = all(x.step.op.name == SUM.name and x.element.buffer == buffer for x in updates)
    if not is_sum or len(ops) != 2 * len(updates):
        raise Declined(dependence.reason)
    if reason := why_no_reduction(dependence):
        raise Declined(reason)


def why_no_reduction(dependence: Dependence, is_ordered: bool = True) -> str | None:
    """Say why the iterations that meet in `dependence` may not update their element in any order.

    Unless the loop `is_ordered`, its author has allowed any order, whatever the flags say.
    """
    if dependence.reduction is None:
        return dependence.reason
    for update in dependence.updates:
        if is_ordered and not update.step.is_reorderable:
            return f"{describe(update.store)} updates a shared element without the reassoc flag"
    return None


def is_small(value: ir.Value) -> bool:
    """Whether `value` is a number, or a tensor that lives in registers."""
    return not types.is_handle(value.type) and simd.fits(value.type)


def start_sums_afresh(loop: ir.Operation) -> None:
    """Make each iteration total its own part of a sum that may be reordered, and add that once."""
    block = walk.body(loop)
    end = walk.terminator(block)
    for position, carry in enumerate(list(block.arguments)[1:]):
        if terms_of_sum(loop, position):
            with build.before(loop):
                carry.replace_all_uses_with(SUM.identity(carry.type))
            with build.before(end):
                end.operands[position] = SUM.apply(carry, end.operands[position])


def _fold(loop: ir.Operation) -> list[ir.Operation]:
    """Return what depends on the carries, which must be arithmetic outside any inner loop."""
    block, found = walk.body(loop), set[ir.Operation]()
    pending: list[ir.Value] = list(block.arguments)[1:]
    while pending:
        for user in set(walk.users(pending.pop())) - found:
            is_plain = not len(user.regions) and behaviour.is_pure(user)
            if user.block != block or not is_plain or behaviour.handles(user.results):
                raise Declined(f"{describe(user)} needs a value that the loop carries")
            found.add(user)
            pending += user.results
    return [op for op in walk.ops(block)[:-1] if op in found]


def _accesses(loop: ir.Operation) -> dict[ir.Value, list[ir.Operation]]:
    """Return the ops that touch each outside buffer. Only plain stores may write one."""
    found: dict[ir.Value, list[ir.Operation]] = {}
    for op in walk.nested(loop)[1:]:
        access, handles = behaviour.access(op), behaviour.handles([*op.operands, *op.results])
        if access.opaque:
            raise Declined(f"{describe(op)} has unknown effects")
        is_traced = op.name in VIEWS or op.name in behaviour.ALLOCATIONS
        if not all(map(_is_buffer, handles)) or (behaviour.handles(op.results) and not is_traced):
            raise Declined(f"{describe(op)} uses memory that is no plain buffer of numbers")
        for handle in dict.fromkeys([*access.reads, *access.writes, *access.frees]):
            if not is_inside(buffer := _viewed(handle, loop), loop):
                is_changed = handle in [*access.writes, *access.frees]
                if is_changed and (Element.of(op) is None or handle != buffer):
                    raise Declined(f"{describe(op)} writes more than an element, or through a view")
                found.setdefault(buffer, []).append(op)
    return found


def _is_buffer(handle: ir.Value) -> bool:
    return types.is_memref(handle.type) and types.byte_size(types.element(handle.type)) is not None


def _viewed(handle: ir.Value, loop: ir.Operation) -> ir.Value:
    while (op := walk.definer(handle)) is not None and is_inside(handle, loop) and op.name in VIEWS:
        handle = op.operands[0]
    return handle
