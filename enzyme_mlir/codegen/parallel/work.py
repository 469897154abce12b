"""Estimating how many scalar operations a block performs, to tell what is worth a thread."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.indices import Sum
from enzyme_mlir.ir import build, linalg, types, walk
from enzyme_mlir.ir.build import Extent

MIN_WORK = 1 << 18
"""A loop of fewer operations is over before a second thread could help."""
CHUNK_WORK = 1 << 16
MAX_CHUNKS = 128
TOO_LITTLE = "it has too little work"

_GUESS = 64
"""Stands for a trip count or an extent that is not known before the loop."""
_MATH_OPS = 20
_MAX_VISITED = 4096
_MAX_CALL_DEPTH = 16
_MAX_STATIC = 1 << 32
_FREE = frozenset(
    {
        *behaviour.VIEWS - {"arith.select"},
        *behaviour.SHAPE_QUERIES,
        *("arith.constant", "memref.alloc", "memref.alloca", "tensor.empty", "tensor.cast"),
    }
)
_MOVES = behaviour.STORES | {"memref.copy", "tensor.insert", "tensor.insert_slice"}

_Known = Mapping[ir.Value, ir.Value]
"""For the arguments of a callee, the values that they were given."""


def work_of(op: ir.Operation, symbols: Symbols) -> Extent:
    """Build, before `op`, the work of one run of its body."""
    return _Estimate(op, symbols).block(walk.body(op), {}, frozenset())


def product(factors: Sequence[Extent]) -> Extent:
    result: Extent = min(math.prod(x for x in factors if isinstance(x, int)), _MAX_STATIC)
    for factor in factors:
        result = result if isinstance(factor, int) else build.multiply(result, factor)
    return result


def is_small(work: Extent) -> bool:
    return isinstance(work, int) and work < MIN_WORK


def _strip_length(lower: ir.Value, upper: ir.Value) -> int | None:
    """Return n, if a loop runs to `lower + n` or to the least of that and something else."""
    op = walk.definer(upper)
    for bound in op.operands if op is not None and op.name == "arith.minsi" else [upper]:
        if not (distance := Sum.of(bound).plus(Sum.of(lower), -1)).terms:
            return max(distance.constant, 0)
    return None


class _Estimate:
    def __init__(self, root: ir.Operation, symbols: Symbols) -> None:
        self._around, self._symbols, self._visited = set(walk.ancestors(root)), symbols, 0
        self._functions = frozenset(op for op in self._around if op.name == "func.func")

    def block(self, block: ir.Block, known: _Known, callers: frozenset[ir.Operation]) -> Extent:
        parts = [self._op(op, known, callers) for op in walk.ops(block)[:-1]]
        total: Extent = 1 + sum(part for part in parts if isinstance(part, int))
        for part in parts:
            total = total if isinstance(part, int) else build.add(total, part)
        return total

    def _op(self, op: ir.Operation, known: _Known, callers: frozenset[ir.Operation]) -> Extent:
        self._visited += 1
        if op.name in _FREE:
            return 0
        if (callee := self._symbols.definition(op)) is not None:
            is_deep = len(callers) > _MAX_CALL_DEPTH or self._visited > _MAX_VISITED
            if is_deep or callee in callers | self._functions:
                return _GUESS * _GUESS
            given = (known.get(operand, operand) for operand in op.operands)
            passed = dict(zip(walk.body(callee).arguments, given, strict=False))
            return self.block(walk.body(callee), passed, callers | {callee})
        if not len(op.regions):
            factors: list[Extent] = [_MATH_OPS if op.name.startswith("math.") else 1]
            for x in [*(op.operands if op.name in _MOVES else op.results)][:1]:
                factors += [self._dim(x, k, known) for k in range(len(types.shape(x.type)))]
                factors += x.type.shape if isinstance(x.type, ir.VectorType) else []
            return product(factors)
        inside: Extent = 0
        for block in walk.blocks(op):
            inside = build.add(inside, self.block(block, known, callers))
        return product([inside, *self._iterations(op, known)])

    def _iterations(self, op: ir.Operation, known: _Known) -> list[Extent]:
        if op.name == linalg.GENERIC:
            return linalg.Generic(op).trip_counts(lambda x, axis: self._dim(x, axis, known))
        if op.name != "scf.for":
            return [] if op.name == "scf.if" else [_GUESS]
        lower, upper, step = (self._number(x, known) for x in list(op.operands)[:3])
        if not isinstance(step, int) or step <= 0:
            return [_GUESS]
        if lower is None and (length := _strip_length(op.operands[0], op.operands[1])) is not None:
            return [length // step]
        if upper is None:
            return [_GUESS]
        lower = 0 if lower is None else lower
        if isinstance(lower, int) and isinstance(upper, int):
            return [max((upper - lower) // step, 0)]
        span = build.arith("maxsi", build.arith("subi", upper, lower), 0)
        return [build.arith("divui", span, step)]

    def _is_available(self, value: ir.Value) -> bool:
        """Whether `value` exists before the root op."""
        return walk.block_of(value).owner.operation in self._around

    def _number(self, value: ir.Value, known: _Known) -> Extent | None:
        value = known.get(value, value)
        if (number := walk.constant_int(value)) is not None:
            return number
        if self._is_available(value) and value.type == types.index():
            return value
        op = walk.definer(value)
        if op is not None and op.name in ("memref.dim", "tensor.dim"):
            axis = walk.constant_int(op.operands[1])
            if axis is not None and 0 <= axis < len(types.shape(op.operands[0].type)):
                return self._dim(op.operands[0], axis, known)
        return None

    def _dim(self, shaped: ir.Value, axis: int, known: _Known) -> Extent:
        shaped, extents = known.get(shaped, shaped), types.shape(shaped.type)
        if extents[axis] != types.DYNAMIC or self._is_available(shaped):
            return build.dim(shaped, axis)
        op, later = walk.definer(shaped), extents[axis:].count(types.DYNAMIC)
        if op is not None and op.name in ("memref.subview", "tensor.extract_slice"):
            sizes = walk.segments(op)[2]
            size = self._number(sizes[-later], known) if later <= len(sizes) else None
            return _GUESS if size is None else size
        return _GUESS
