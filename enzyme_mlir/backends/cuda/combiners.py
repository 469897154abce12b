"""The ops with which threads can update one element in any order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.dialect.generated_ops import AtomicKind
from enzyme_mlir.ir import buffers, build, types, walk


class Combiner(NamedTuple):
    name: str
    kind: AtomicKind
    neutral: float

    def identity(self, element: ir.Type) -> ir.Value:
        if isinstance(element, ir.FloatType) or not math.isinf(self.neutral):
            return build.constant(self.neutral, element)
        half = 1 << 8 * (types.byte_size(element) or 8) - 1
        return build.constant(half - 1 if self.neutral > 0 else -half, element)

    def apply(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return build.value(self.name, [a, b])

    def atomically(self, term: ir.Value, buffer: ir.Value, indices: Sequence[ir.Value]) -> None:
        kind = {"kind": build.i64(self.kind)}
        build.op("memref.atomic_rmw", [term, buffer, *indices], [term.type], kind)

    def plainly(self, term: ir.Value, buffer: ir.Value, indices: Sequence[ir.Value]) -> None:
        buffers.write(self.apply(buffers.load(buffer, indices), term), buffer, indices)


LARGEST = Combiner("arith.maxsi", AtomicKind.MAXS, -math.inf)
_ALL = (
    Combiner("arith.addf", AtomicKind.ADDF, -0.0),
    Combiner("arith.addi", AtomicKind.ADDI, 0),
    Combiner("arith.mulf", AtomicKind.MULF, 1),
    Combiner("arith.muli", AtomicKind.MULI, 1),
    Combiner("arith.maximumf", AtomicKind.MAXIMUMF, -math.inf),
    Combiner("arith.minimumf", AtomicKind.MINIMUMF, math.inf),
    Combiner("arith.maxnumf", AtomicKind.MAXNUMF, math.nan),
    Combiner("arith.minnumf", AtomicKind.MINNUMF, math.nan),
    LARGEST,
    Combiner("arith.minsi", AtomicKind.MINS, math.inf),
)
_BY_NAME = {combiner.name: combiner for combiner in _ALL}
_BY_KIND = {int(combiner.kind): combiner for combiner in _ALL}
_ELEMENTS = ("f32", "f64", "i32", "i64")


def of_update(op: ir.Operation, old: ir.Value) -> Combiner | None:
    """Return how `op` combines `old` with a term, if it does. A difference is a sum."""
    if len(op.results) != 1 or list(op.operands).count(old) != 1:
        return None
    if str(types.element(op.result.type)) not in _ELEMENTS:
        return None
    is_difference = op.name == "arith.subf" and op.operands[0] == old
    return _BY_NAME.get("arith.addf" if is_difference else op.name)


def term_of(op: ir.Operation, old: ir.Value) -> ir.Value:
    """Build the term of an op that `of_update` accepts."""
    term = op.operands[op.operands[0] == old]
    return build.value("arith.negf", [term]) if op.name == "arith.subf" else term


def of_atomic(op: ir.Operation) -> Combiner | None:
    """Return the combiner of an atomic update whose result is not used."""
    if op.name != "memref.atomic_rmw" or walk.is_used(op.result):
        return None
    kind = ir.IntegerAttr(op.attributes["kind"]).value
    return _BY_KIND.get(kind) if str(op.result.type) in _ELEMENTS else None
