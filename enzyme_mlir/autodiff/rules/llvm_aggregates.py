"""Structs and arrays of the `llvm` dialect, as values.

In memory they are accessed member by member. Most of them then fold away, and for the rest a shadow
is an aggregate too.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.algebra import zero_like
from enzyme_mlir.autodiff.differentiator import Differentiator
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.ir import build, llvm, types, walk


def _member_pointers(base: ir.Value, type_: ir.Type) -> list[ir.Value]:
    count = len(types.members(type_))
    return [llvm.element_pointer(base, type_, [0, position]) for position in range(count)]


def _member_attributes(op: ir.Operation) -> dict[str, ir.Attribute]:
    """A member of a packed struct may lie anywhere."""
    return {**walk.attributes(op), "alignment": build.i64(1)}


@registry.replacement("llvm.load")
def _load(op: ir.Operation) -> list[ir.Value] | None:
    type_ = op.result.type
    if not types.is_aggregate(type_):
        return None
    pairs = zip(_member_pointers(op.operands[0], type_), types.members(type_), strict=True)
    members = [llvm.load(source, kind, _member_attributes(op)) for source, kind in pairs]
    return [llvm.aggregate(members, type_)]


@registry.replacement("llvm.store")
def _store(op: ir.Operation) -> list[ir.Value] | None:
    stored, base = op.operands
    if not types.is_aggregate(stored.type):
        return None
    for position, target in enumerate(_member_pointers(base, stored.type)):
        llvm.store(llvm.member(stored, position), target, _member_attributes(op))
    return []


def _refuse_pointers(driver: Differentiator, op: ir.Operation) -> None:
    """Aliasing does not follow a pointer through an aggregate."""
    kinds = [op.operands[0].type]
    while kinds:
        kind = kinds.pop()
        if types.is_pointer(types.element_or_self(kind)):
            raise driver.refusal(
                op, f"cannot differentiate '{op.name}' on a value that holds pointers"
            )
        kinds += dict.fromkeys(types.members(kind))


@Forward.rules("llvm.extractvalue", "llvm.insertvalue")
def _forward(f: Forward, op: ir.Operation) -> None:
    _refuse_pointers(f, op)
    f.repeat(op, range(len(op.operands)))


@Reverse.rules("llvm.extractvalue")
def _extract_reverse(r: Reverse, op: ir.Operation) -> None:
    _refuse_pointers(r, op)
    source, seed = op.operands[0], r.take_dense(op.result)
    r.add(
        source,
        build.value("llvm.insertvalue", [zero_like(source), seed], None, walk.attributes(op)),
    )


@Reverse.rules("llvm.insertvalue")
def _insert_reverse(r: Reverse, op: ir.Operation) -> None:
    _refuse_pointers(r, op)
    (whole, part), seed, where = op.operands, r.take_dense(op.result), walk.attributes(op)
    r.add(part, build.value("llvm.extractvalue", [seed], part.type, where))
    r.add(whole, build.value("llvm.insertvalue", [seed, zero_like(part)], None, where))
