"""Indices and elements as they are written, for rewrites that match a pattern.

Nothing here tells whether two accesses can meet: ask `dependences`.
"""

from __future__ import annotations

from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.ir import walk

_MAX_DEPTH = 64
"""Halved at each step back through the operands, so that at most seven are taken."""
_NAMING = behaviour.STRIDED_VIEWS - {"arith.select"} | {"memref.dim", "arith.constant"}


class Sum(NamedTuple):
    """An integer as a constant plus multiples of other values."""

    terms: frozenset[tuple[ir.Value, int]]
    constant: int

    @staticmethod
    def of(value: ir.Value, depth: int = _MAX_DEPTH) -> Sum:
        op = walk.definer(value)
        if (number := walk.constant_int(value)) is not None:
            return Sum(frozenset(), number)
        if op is not None and depth and op.name in ("arith.addi", "arith.subi", "arith.muli"):
            a, b = (Sum.of(operand, depth // 2) for operand in op.operands)
            if op.name != "arith.muli":
                return a.plus(b, 1 if op.name == "arith.addi" else -1)
            for varying, factor in ((a, b), (b, a)):
                if not factor.terms:
                    return Sum(frozenset(), 0).plus(varying, factor.constant)
        return Sum(frozenset([(value, 1)]), 0)

    def plus(self, other: Sum, factor: int) -> Sum:
        terms = dict(self.terms)
        for value, count in other.terms:
            terms[value] = terms.get(value, 0) + factor * count
        kept = frozenset(term for term in terms.items() if term[1])
        return Sum(kept, self.constant + factor * other.constant)


def is_inside(value: ir.Value, op: ir.Operation) -> bool:
    owner = walk.block_of(value).owner.operation
    return owner == op or op in walk.ancestors(owner)


def is_invariant(value: ir.Value, loop: ir.Operation, depth: int = _MAX_DEPTH) -> bool:
    """Whether `value` is the same in every iteration of `loop`."""
    if not is_inside(value, loop):
        return True
    op = walk.definer(value)
    if op is None or not depth or len(op.regions) or not behaviour.is_pure(op):
        return False
    return all(is_invariant(operand, loop, depth // 2) for operand in op.operands)


def loads_integers(op: ir.Operation) -> bool:
    """Whether a subscript in `op` may come from a buffer."""
    loaded = (load.result.type for load in walk.named(op, "memref.load"))
    return any(isinstance(x, (ir.IntegerType, ir.IndexType)) for x in loaded)


def _are_alike(a: ir.Value, b: ir.Value) -> bool:
    if a == b:
        return True
    x, y = walk.definer(a), walk.definer(b)
    if x is None or y is None or x.name != y.name or x.name not in _NAMING or a.type != b.type:
        return False
    ours, theirs = ({k: v for k, v in op.attributes.items() if "." not in k} for op in (x, y))
    return ours == theirs and all(map(_are_alike, x.operands, y.operands))


class Element(NamedTuple):
    """Where a load or a store goes. The indices are those of the last dimensions."""

    buffer: ir.Value
    indices: list[ir.Value]

    @staticmethod
    def of(op: ir.Operation) -> Element | None:
        if op.name not in ("memref.load", "enzyme.read", "memref.store", "enzyme.write"):
            return None
        buffer, *indices = list(op.operands)[op.name in behaviour.STORES :]
        return Element(buffer, indices)

    def is_alike(self, other: Element) -> bool:
        """Whether both are the same values, or views and constants that are computed alike."""
        ours, theirs = [self.buffer, *self.indices], [other.buffer, *other.indices]
        return len(ours) == len(theirs) and all(map(_are_alike, ours, theirs))
