"""The bytes that the accesses of the LLVM dialect touch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.backends.cpu.llvm.words import binary, element_of, select, widened, word
from enzyme_mlir.ir import build, llvm, offsets, types

_MASKED, _PACKED, _SCATTERED = (
    tuple(f"llvm.intr.masked.{name}" for name in pair)
    for pair in (("load", "store"), ("expandload", "compressstore"), ("gather", "scatter"))
)
UNMASKED = ("llvm.load", "llvm.store", "llvm.atomicrmw", "llvm.cmpxchg")
TYPED = (*UNMASKED, *_MASKED, *_PACKED, *_SCATTERED)
ACCESSES = (*TYPED, *behaviour.BYTE_COPIES, *behaviour.BYTE_FILLS)


class Reach(NamedTuple):
    """What an op touches through one pointer. It may be nothing."""

    pointer: ir.Value
    start: ir.Value
    size: ir.Value

    @staticmethod
    def of(pointer: ir.Value, type_: ir.Type) -> Reach:
        return Reach(pointer, llvm.address(pointer), word(offsets.stored_size(type_)))


def typed_access(op: ir.Operation) -> tuple[ir.Value, ir.Value]:
    """Return the pointer, and the value that is moved."""
    if not len(op.results):
        return op.operands[1], op.operands[0]
    return op.operands[0], op.operands[1] if op.name == "llvm.cmpxchg" else op.result


def reaches(op: ir.Operation) -> Iterator[Reach]:
    if op.name not in TYPED:
        known = offsets.static_length(op)
        size = widened(op.operands[2]) if known is None else word(known)
        yield from (Reach(x, llvm.address(x), size) for x in behaviour.handles(op.operands))
        return
    pointer, moved = typed_access(op)
    if op.name in UNMASKED:
        yield Reach.of(pointer, moved.type)
        return
    mask, vector = op.operands[2 - len(op.results)], ir.VectorType(moved.type)
    if vector.scalable:
        raise build.error(f"'{op.name}' of a scalable vector cannot be checked")
    count, size = vector.shape[0], word(offsets.size_of(vector.element_type))
    if op.name in _SCATTERED:
        for k in range(count):
            one = element_of(pointer, k)
            yield Reach(one, llvm.address(one), select(element_of(mask, k), size, word(0)))
        return
    first, end = _enabled_range(mask, count, is_packed=op.name in _PACKED)
    start = binary("add", llvm.address(pointer), binary("mul", first, size))
    yield Reach(pointer, start, binary("mul", binary("intr.usub.sat", end, first), size))


def _enabled_range(mask: ir.Value, count: int, is_packed: bool) -> tuple[ir.Value, ir.Value]:
    """Build the position in memory of the first element that is moved, and that after the last."""
    bits = build.value("llvm.bitcast", [mask], types.integer(count))

    def counted(name: str, attributes: build.Attributes) -> ir.Value:
        number = build.value(f"llvm.intr.{name}", [bits], bits.type, attributes)
        return build.value("llvm.trunc", [number], word(0).type) if count > 64 else widened(number)

    if is_packed:
        return word(0), counted("ctpop", {})
    defined = {"is_zero_poison": ir.BoolAttr.get(False)}
    return counted("cttz", defined), binary("sub", word(count), counted("ctlz", defined))
