"""Copies of a loop's iteration, or of parts of it, that stand outside the loop."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.analysis.reductions import terms_of_sum
from enzyme_mlir.autodiff.tidy.allocas import on_heap
from enzyme_mlir.ir import buffers, build, rewrite, walk

_REPEATED = frozenset(
    {"arith.constant", "memref.cast", "memref.get_global", "tensor.empty", "ub.poison"}
)
"""Ops that a function repeats, because it gains from seeing them."""


def clone_iteration(
    loop: ir.Operation, arguments: Sequence[ir.Value], scratch: Sequence[ir.Operation]
) -> list[ir.Value]:
    """Copy the body of `loop` here, with `scratch` buffers of its own. Return what it yields."""
    own = {op.result: on_heap(op) for op in scratch}
    yielded = rewrite.clone_block(walk.body(loop), arguments, dict(own))
    for buffer in own.values():
        buffers.free(buffer)
    return yielded


def hoisted(value: ir.Value, loop: ir.Operation) -> ir.Value:
    """Compute an invariant of `loop` here, outside it."""
    if not is_inside(value, loop):
        return value
    op = value.owner.operation
    copy = rewrite.clone(op, {operand: hoisted(operand, loop) for operand in op.operands})
    return copy.results[list(op.results).index(value)]


def slice_of(values: Sequence[ir.Value], loop: ir.Operation) -> list[ir.Value]:
    """Return those of `values` that are in `loop`, each after its sources there."""

    def operands(result: ir.Value) -> list[ir.Value]:
        op = walk.definer(result)
        return [] if op is None else [x for x in op.operands if is_inside(x, loop)]

    return post_order([x for x in values if is_inside(x, loop)], operands)


def is_recurrence(loop: ir.Operation, position: int) -> bool:
    """Whether each value of a carry waits for its last, which a `reassoc` sum need not."""
    body = walk.body(loop)
    sources = slice_of([walk.terminator(body).operands[position]], loop)
    is_hidden = any(len(op.regions) for op in filter(None, map(walk.definer, sources)))
    is_cycle = is_hidden or body.arguments[1 + position] in sources
    return is_cycle and terms_of_sum(loop, position) is None


def in_iterations(
    values: Sequence[ir.Value], nest: Sequence[ir.Operation], ivs: Sequence[ir.Value]
) -> list[ir.Value]:
    """Compute here what `values` are where the loops of `nest` have these induction variables."""
    known = {walk.body(loop).arguments[0]: iv for loop, iv in zip(nest, ivs, strict=False)}
    for needed in slice_of(values, nest[0]):
        if needed not in known:
            rewrite.clone(needed.owner.operation, known)
    return [known.get(value, value) for value in values]


def isolate(function: ir.Operation, repeated: frozenset[str] = _REPEATED) -> list[ir.Value]:
    """Make arguments of the outside values that a new function uses, and return those values."""
    entry = walk.body(function)
    while True:
        sources = [(value, walk.definer(value)) for value in walk.captured(function)]
        rebuilt = {x: op for x, op in sources if op is not None and op.name in repeated}
        if not rebuilt:
            break
        with build.at_start(entry):
            rewrite.substitute(function, {x: op.clone().result for x, op in rebuilt.items()})
    given = [value for value, _ in sources]
    rewrite.substitute(function, {x: entry.add_argument(x.type, x.location) for x in given})
    rewrite.refresh_signature(function)
    return given
