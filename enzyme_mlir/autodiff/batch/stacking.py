"""Puts the lanes of what a loop stacks or unstacks behind the axis of its iterations.

    scf.for %i { dynamic_slice %xs[0, %i, 0] }   ==>   %t = transpose %xs, [1, 0, 2]
                                                       scf.for %i { dynamic_slice %t[%i, 0, 0] }

A batch leads with its lanes, so an iteration would touch one cache line for each. XLA cancels the
transpositions between a loop that writes and one that reads, as it does those of JAX's `vmap`.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from math import prod

from mlir import ir

from enzyme_mlir.analysis import joins
from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.joins import Use
from enzyme_mlir.ir import build, hlo, types, walk

_READ, _WRITE = "stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice"


def stack_by_iteration(function: ir.Operation) -> None:
    accesses = [op for op in walk.named(function, _READ, _WRITE) if _loops(op) and _depth(op)]
    if not accesses:
        return
    met = [join for op in walk.named(function, *joins.STRUCTURED) for join in joins.joins(op)]
    met += [joins.Join([Use(op, 0)], [op.result]) for op in accesses if op.name == _WRITE]
    flows = {use: join.targets for join in met for use in join.sources}
    made = {target: join for join in met for target in join.targets}

    def neighbours(value: ir.Value) -> list[ir.Value]:
        if value not in made:
            return []
        sources = [use.value for use in made[value].sources if use.value in made]
        later = [x for use in _uses(value) for x in flows.get(use, ())]
        return [*made[value].targets, *sources, *later]

    while accesses:
        values = post_order([_table(accesses[0])], neighbours)
        own = [op for op in accesses if _table(op) in values]
        accesses = [op for op in accesses if op not in own]
        sources = [use for x in values if x in made for use in made[x].sources]
        inner = list(dict.fromkeys([*sources, *(Use(op, 0) for op in own)]))
        if (web := _Web([x for x in values if x in made], inner, own)).gains():
            web.rearrange()


def _uses(value: ir.Value) -> list[Use]:
    return [Use(use.owner.operation, use.operand_number) for use in value.uses]


def _loops(op: ir.Operation) -> set[ir.Operation]:
    return {x for x in walk.ancestors(op) if x.name in joins.LOOPS}


def _table(access: ir.Operation) -> ir.Value:
    return access.result if access.name == _WRITE else access.operands[0]


def _depth(access: ir.Operation) -> int:
    """If it takes the whole first axis, return along how many of the next it takes one element."""
    extents = hlo.shape(access.operands[0])
    sizes = hlo.shape(access.operands[1] if access.name == _WRITE else access.result)
    ones = len(list(takewhile(lambda size: size == 1, sizes[1:])))
    return ones if sizes[:1] == extents[:1] and prod(extents[1 : 1 + ones]) > 1 else 0


class _Web:
    """The values of one tensor that is updated in place, or none for one that is only read."""

    def __init__(
        self, values: Sequence[ir.Value], uses: Sequence[Use], accesses: Sequence[ir.Operation]
    ) -> None:
        self.values = values
        self.accesses = accesses
        self.entries = [use for use in uses if use.value not in values]
        self.exits = [use for x in values for use in _uses(x) if use not in uses]
        self.depth = min(map(_depth, accesses))

    def gains(self) -> bool:
        """Whether the loops go through most of it for each time that it is transposed."""
        blocks = [walk.block_of(use.value) for use in self.entries + self.exits]
        around = {x for block in blocks for x in _loops(walk.terminator(block))}
        if not all(around <= _loops(op) for op in self.accesses):
            return False
        counts = (prod(map(_trip_count, _loops(op) - around)) for op in self.accesses)
        return 2 * sum(counts) > prod(hlo.shape(_table(self.accesses[0]))[1 : 1 + self.depth])

    def rearrange(self) -> None:
        order = hlo.others(hlo.rank(_table(self.accesses[0])), [0])
        order.insert(self.depth, 0)
        for use in self.entries:
            with build.after_definition(use.value):
                use.op.operands[use.position] = hlo.transpose(use.value, order)
        for x in self.values:
            x.set_type(types.tensor([hlo.shape(x)[axis] for axis in order], hlo.element_type(x)))
        for use in self.exits:
            with build.after_definition(use.value):
                use.op.operands[use.position] = hlo.untranspose(use.value, order)
        for op in self.accesses:
            _reorder(op, order)


def _trip_count(loop: ir.Operation) -> int:
    return joins.static_count(loop) or 1


def _reorder(access: ir.Operation, order: Sequence[int]) -> None:
    """Have it take its tensor in this `order`, which moves no element of its window."""
    first = 1 + (access.name == _WRITE)
    starts = list(access.operands)[first:]
    for position, axis in enumerate(order, first):
        access.operands[position] = starts[axis]
    window = access.operands[1] if access.name == _WRITE else access.result
    sizes, uses = hlo.shape(window), _uses(window)
    moved = [sizes[axis] for axis in order]
    if access.name == _WRITE:
        with build.before(access):
            access.operands[1] = hlo.reshape(window, moved)
        return
    access.attributes["slice_sizes"] = build.i64s(moved)
    window.set_type(types.tensor(moved, hlo.element_type(window)))
    with build.after(access):
        restored = hlo.reshape(window, sizes)
    for use in uses:
        use.op.operands[use.position] = restored
