"""Run-time checks that no place behind a pointer is used as two types, where offsets can't tell.

Each group of accesses records the range of addresses that it has touched. That range must stay
apart from those of the groups of other types in the same object.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour, pointees
from enzyme_mlir.analysis.joins import serialize_around
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.ir import buffers, build, llvm, offsets, types, walk
from enzyme_mlir.ir.addresses import Span


def guard_types(workspace: Workspace, root: ir.Operation) -> bool:
    """Mark and check the accesses of a normalized function. Return whether it uses pointers."""
    functions = workspace.closure(root)
    doubts = pointees.mark_types(workspace.symbols, functions)
    if doubts is None:
        return False
    for op, element in doubts.unaligned.items():
        with build.before(op):
            _require_alignment(op, element)
    for op, element in doubts.ragged.items():
        with build.before(op):
            _require_whole_elements(op, element)
    rivals: dict[int, list[int]] = defaultdict(list)
    for first, second in doubts.rivals:
        rivals[first].append(second)
        rivals[second].append(first)
    if rivals:
        rows = {group: row for row, group in enumerate(rivals)}
        tables = _pass_table(workspace, functions, len(rows))
        for group, others in rivals.items():
            named = [(rows[x], _moved(doubts.groups[x][0]).type) for x in others]
            for op in doubts.groups[group]:
                with build.before(op):
                    table = next(tables[x] for x in walk.ancestors(op) if x in tables)
                    _record(op, table, rows[group], named)
    return True


def _moved(access: ir.Operation) -> ir.Value:
    return access.operands[0] if access.name == "llvm.store" else access.result


def _address(pointer: ir.Value) -> ir.Value:
    return build.cast_integer(llvm.address(pointer), types.index())


def _require_alignment(op: ir.Operation, element: ir.Type) -> None:
    operands = list(op.operands)
    for pointer in operands[:2] if op.name in behaviour.BYTE_COPIES else operands[-1:]:
        past = build.arith("remui", _address(pointer), offsets.size_of(element))
        problem = _problem(op, f"{element} at an offset that may split another")
        build.require(build.cmpi("eq", past, 0), problem)


def _require_whole_elements(op: ir.Operation, element: ir.Type) -> None:
    known = offsets.static_length(op)
    length = build.cast_integer(op.operands[2], types.index(), True) if known is None else known
    edges = build.arith("ori", _address(op.operands[0]), length)
    past = build.arith("remui", edges, offsets.size_of(element))
    problem = _problem(op, f"{element}, and this overwrites a part of one")
    build.require(build.cmpi("eq", past, 0), problem)


def _problem(access: ir.Operation, uses: str) -> str:
    return f"cannot differentiate '{access.name}': its memory is used as {uses}"


def _pass_table(
    workspace: Workspace, functions: Sequence[ir.Operation], rows: int
) -> dict[ir.Operation, ir.Value]:
    """Have the last function make the table of ranges, and give it to the others."""
    *callees, root = functions
    with build.at_start(walk.body(root)):
        table = buffers.allocate([rows, 2], types.index(), "memref.alloca")
        for row in range(rows):
            _set_range(table, row, build.index(-1), build.index(0))
    tables = {x: walk.body(x).add_argument(table.type, x.location) for x in callees}
    workspace.share(tables := tables | {root: table})
    return tables


def _range(table: ir.Value, row: int) -> list[ir.Value]:
    return [buffers.load(table, [build.index(row), build.index(side)]) for side in range(2)]


def _set_range(table: ir.Value, row: int, *bounds: ir.Value) -> None:
    for side, bound in enumerate(bounds):
        buffers.write(bound, table, [build.index(row), build.index(side)])


def _record(
    access: ir.Operation, table: ir.Value, row: int, rivals: Sequence[tuple[int, ir.Type]]
) -> None:
    type_, start = _moved(access).type, _address(access.operands[-1])
    end = build.arith("addi", start, offsets.stored_size(type_))
    for other, other_type in rivals:
        is_apart = Span(start, end).is_apart_from(Span(*_range(table, other)))
        build.require(is_apart, _problem(access, f"{type_} amid accesses of {other_type}"))
    low, high = _range(table, row)
    _set_range(table, row, build.arith("minui", low, start), build.arith("maxui", high, end))
    serialize_around(access)
