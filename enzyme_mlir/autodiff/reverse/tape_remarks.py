"""Remarks on what reverse mode saves.

A derivative may still lose a tape to clean-up, gain lanes, or be thrown away. So the op that saves
a value is only marked with the reason, and `report` describes the marked ops that are left at last.
"""

from __future__ import annotations

from math import prod

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.autodiff.reverse.costs import size_in_bytes
from enzyme_mlir.errors import position_of
from enzyme_mlir.ir import buffers, remarks, types, walk

CHECKPOINT = "the reverse sweep runs the loop again from there"
"""The reason for which the state of a checkpointed loop is saved."""

_MARK = "enzyme.taped"
_RAISED = "stablehlo.dynamic_update_slice"


def mark(op: ir.Operation, reason: str | None) -> None:
    """Say why `op`, which is a store, a push or the copy of a buffer, saves a value."""
    if reason is not None and remarks.wanted():
        op.attributes[_MARK] = ir.StringAttr.get(reason)


def take_reason(op: ir.Operation | None) -> str | None:
    """Remove the mark of `op`, to give it to an op that takes over its job."""
    if op is None or _MARK not in op.attributes:
        return None
    reason = walk.text(op, _MARK)
    del op.attributes[_MARK]
    return reason


def amend(function: ir.Operation, addition: str) -> None:
    for op in _marked(function):
        if op.name != "enzyme.read" and (reason := walk.text(op, _MARK)) != CHECKPOINT:
            mark(op, reason.removesuffix(addition) + addition)


def take_remark(op: ir.Operation) -> str | None:
    """Remove the mark of `op`, and word its remark. A StableHLO op is marked with all of that."""
    reason = take_reason(op)
    if reason is None or op.name == _RAISED:
        return reason
    return f"taped {_describe(op, reason == CHECKPOINT)}: {reason}"


def report(root: ir.Operation) -> None:
    """Make the remarks of the finished derivatives in `root`, and remove their marks."""
    for op in _marked(root):
        if (message := take_remark(op)) is not None:
            remarks.remark(position_of(op.location) or op, message)


def _marked(root: ir.Operation) -> list[ir.Operation]:
    names = ("memref.store", "enzyme.write", "enzyme.push", "enzyme.read", _RAISED)
    found = walk.named(root, *names) if remarks.wanted() else []
    return [op for op in found if _MARK in op.attributes]


def _describe(op: ir.Operation, is_checkpoint: bool) -> str:
    if op.name == "enzyme.read":
        return f"{op.result.type} as a copy, {_size(op.result.type)}"
    is_push = op.name == "enzyme.push"
    value, tape = list(op.operands)[:2][:: -1 if is_push else 1]
    source = walk.definer(tape := behaviour.viewed(tape))
    around, home = list(walk.ancestors(op)), walk.block_of(tape).owner.operation
    around = around[: around.index(home)][::-1]
    loops = [x for x in around if x.name != "scf.if"]
    if any(remarks.is_scaffolding(x.location) for x in loops):
        outer = [x for x in loops if not remarks.is_scaffolding(x.location)]
        size = _size(value.type, 1, "element", *["iteration"] * bool(outer))
        return f"{value.type} in a snapshot{_for(outer)}, {size}"
    counts = [Range.of(x).static_count() if x.name == "scf.for" else None for x in loops]
    if is_checkpoint and buffers.DEPTH_MARK in op.attributes and loops:
        counts[-1] = ir.IntegerAttr(op.attributes[buffers.DEPTH_MARK]).value
    is_static = None not in counts and not types.is_dynamic(value.type)
    units = ["checkpoint" if is_checkpoint else "iteration"] if loops and not is_static else []
    if source is None:
        function = walk.symbol_name(home).rpartition(".")[0]
        units.append(f"call of @{function}" if function else "call")
    size = _size(value.type, prod(filter(None, counts)) if is_static else 1, *units)
    bound = "up to " if is_push and is_static and (around != loops or is_checkpoint) else ""
    if not loops and source is not None:
        return f"{value.type}, {bound}{size}"
    kind = "a growing stack" if is_push else "an indexed tape"
    return f"{value.type} on {kind}{_for(loops)}, {bound}{size}"


def _size(type_: ir.Type, copies: int = 1, *units: str) -> str:
    if types.is_tensor(type_) and types.is_dynamic(type_):
        type_, units = types.element(type_), ("element", *units)
    size = copies * (8 if types.is_pointer(type_) else size_in_bytes(type_))
    return f"{size:,} byte{'s' * (size != 1)}" + (f" per {_listed(units)}" if units else "")


def _for(loops: list[ir.Operation]) -> str:
    positions = filter(None, (position_of(loop.location) for loop in loops))
    lines = tuple(dict.fromkeys(str(position.line) for position in positions))
    plural = "s" * (len(lines) > 1)
    return f" for the loop{plural} at line{plural} {_listed(lines)}" if lines else ""


def _listed(words: tuple[str, ...]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
