"""Proves that the iterations of a loop depend on one another only in ways that can be put off."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.additions import Addition, additions_in, terms_of_sum
from enzyme_mlir.analysis.indices import Element, is_inside
from enzyme_mlir.codegen import simd
from enzyme_mlir.ir import build, types, walk
from enzyme_mlir.ir.addresses import Span, has_distinct_elements

ALLOCATIONS = ("memref.alloc", "memref.alloca")


@dataclass(frozen=True)
class Independence:
    """What the iterations of a loop have in common, provided that no `written` element has two
    names.
    """

    fold: list[ir.Operation]
    """The ops that depend on the carries. They can run later, in order, given the `terms`."""
    terms: list[ir.Value]
    sums: list[ir.Value]
    """The buffers that iterations only add to, in any order."""
    written: list[ir.Value]
    read: list[ir.Value]
    """The other buffers that the loop uses."""

    def tests(self) -> list[ir.Value]:
        """Build the conditions of that proviso."""
        found = [has_distinct_elements(x) for x in self.written if x not in self.sums]
        spans = list(map(Span.of, self.written + self.read)) if self.written else []
        for position, span in enumerate(spans[: len(self.written)], 1):
            found += map(span.is_apart_from, spans[position:])
        return found


def independence_of(loop: ir.Operation) -> Independence | None:
    """Return None unless each buffer that `loop` writes is a sum, or has elements for each
    iteration.
    """
    fold, accesses = _fold(loop), _accesses(loop)
    if fold is None or accesses is None:
        return None
    results = {*list(walk.body(loop).arguments)[1:], *(x for op in fold for x in op.results)}
    used = (x for op in [*fold, walk.terminator(walk.body(loop))] for x in op.operands)
    terms = [x for x in dict.fromkeys(used) if x not in results and is_inside(x, loop)]
    written = [x for x, ops in accesses.items() if any(op.name in behaviour.STORES for op in ops)]
    sums = [x for x in written if not _has_own_elements(loop, x, accesses[x])]
    additions = additions_in(loop)
    if not all(_is_sum(x, accesses[x], additions) for x in sums):
        return None
    read = [x for x in accesses if x not in written]
    return Independence(fold, terms, sums, written, read) if all(map(is_small, terms)) else None


def is_small(value: ir.Value) -> bool:
    """Whether `value` is a number, or a tensor that lives in registers."""
    is_plain = not types.is_handle(value.type) and not types.is_unranked(value.type)
    return is_plain and bool(simd.register_type(types.shape(value.type), types.element(value.type)))


def start_sums_afresh(loop: ir.Operation) -> None:
    """Make each iteration total its own part of a sum that may be reordered, and add that once."""
    block = walk.body(loop)
    end = walk.terminator(block)
    for position, carry in enumerate(list(block.arguments)[1:]):
        if terms_of_sum(loop, position):
            with build.before(loop):
                carry.replace_all_uses_with(build.constant(-0.0, carry.type))
            with build.before(end):
                end.operands[position] = build.value("arith.addf", [carry, end.operands[position]])


def _fold(loop: ir.Operation) -> list[ir.Operation] | None:
    """Return what depends on the carries, if that is arithmetic outside any inner loop."""
    block, found = walk.body(loop), set[ir.Operation]()
    pending: list[ir.Value] = list(block.arguments)[1:]
    while pending:
        for user in set(walk.users(pending.pop())) - found:
            is_plain = not len(user.regions) and behaviour.is_pure(user)
            if user.block != block or not is_plain or behaviour.handles(user.results):
                return None
            found.add(user)
            pending += user.results
    return [op for op in walk.ops(block)[:-1] if op in found]


def _accesses(loop: ir.Operation) -> dict[ir.Value, list[ir.Operation]] | None:
    """Return the ops that touch each outside buffer, if only plain stores write one."""
    found: dict[ir.Value, list[ir.Operation]] = {}
    for op in walk.nested(loop)[1:]:
        access, handles = behaviour.access(op), behaviour.handles([*op.operands, *op.results])
        if access.opaque or not all(map(_is_buffer, handles)):
            return None
        if behaviour.handles(op.results) and not _is_view(op) and op.name not in ALLOCATIONS:
            return None
        for handle in dict.fromkeys([*access.reads, *access.writes, *access.frees]):
            if not is_inside(buffer := _viewed(handle, loop), loop):
                is_changed = handle in [*access.writes, *access.frees]
                if is_changed and Element.of(op) is None:
                    return None
                found.setdefault(buffer, []).append(op)
    return found


def _is_buffer(handle: ir.Value) -> bool:
    return types.is_memref(handle.type) and types.byte_size(types.element(handle.type)) is not None


def _is_view(op: ir.Operation) -> bool:
    """Whether `op` gives some of the elements of one buffer."""
    return op.name in behaviour.STRIDED_VIEWS and op.name != "arith.select"


def _viewed(handle: ir.Value, loop: ir.Operation) -> ir.Value:
    while (op := walk.definer(handle)) is not None and is_inside(handle, loop) and _is_view(op):
        handle = op.operands[0]
    return handle


def _has_own_elements(loop: ir.Operation, buffer: ir.Value, ops: list[ir.Operation]) -> bool:
    places = [Element.of(op) for op in ops]
    axes = [x.private_axes(loop) if x and x.buffer == buffer else set() for x in places]
    return bool(set.intersection(*axes))


def _is_sum(buffer: ir.Value, ops: list[ir.Operation], additions: list[Addition]) -> bool:
    """Whether `ops`, in order, are the load and the store of one addition after another."""
    pairs = [(x.load, x.store) for x in additions if x.element.buffer == buffer]
    is_float = isinstance(types.element(buffer.type), ir.FloatType)
    return is_float and len(ops) == 2 * len(pairs) and set(pairs) == set(list(pairwise(ops))[::2])
