"""Builds the uses of the hash table in `residuals.mlir`."""

from __future__ import annotations

from pathlib import Path

from mlir import ir

from enzyme_mlir.analysis.calls import INACTIVE_MARK
from enzyme_mlir.autodiff.workspace import Workspace, retarget
from enzyme_mlir.dialect.marks import RESIDUALS
from enzyme_mlir.ir import buffers, build, walk

_FIRST_ROWS = 64


class Table:
    """Adds the functions that work on such tables to a workspace."""

    def __init__(self, workspace: Workspace) -> None:
        made: dict[str, ir.Operation] = {}
        parsed = ir.Module.parse(Path(__file__).with_name("residuals.mlir").read_text())
        with ir.InsertionPoint(walk.body(workspace.symbols.module)):
            for function in walk.ops(parsed.body):
                name = walk.symbol_name(function)
                made[name] = workspace.adopt(function.clone().operation, f"residuals.{name}")
                made[name].attributes[INACTIVE_MARK] = ir.UnitAttr.get()
                for call in walk.named(made[name], "func.call"):
                    retarget(call, made[walk.text(call, "callee")])
        self._recall, self._remember = made["recall"], made["remember"]
        self.type = walk.function_type(self._recall).inputs[0]

    def around(self, op: ir.Operation, location: ir.Location, is_fallback: bool) -> ir.Value:
        """Build an empty table that lasts while `op` runs."""
        rows = ir.MemRefType(ir.MemRefType(self.type).element_type)
        with build.before(op), location:
            mark = {RESIDUALS: ir.BoolAttr.get(is_fallback)}
            table = build.value("memref.alloc", [], self.type, mark | build.segment_sizes(0, 0))
            first = buffers.allocate([build.index(_FIRST_ROWS + 1), 3], rows.element_type)
            buffers.clear(first)
            buffers.write(buffers.cast(first, rows), table)
        with build.after(op):
            buffers.free(buffers.load(table, []))
            buffers.free(table)
        return table

    def recall(self, table: ir.Value, address: ir.Value, stored: ir.Value) -> ir.Value:
        """Build the residual of `stored`. It is 0 if other code has since written that place."""
        return build.call(self._recall, [table, _inactive(address), stored]).result

    def remember(
        self, table: ir.Value, address: ir.Value, stored: ir.Value, exact: ir.Value
    ) -> None:
        build.call(self._remember, [table, _inactive(address), stored, exact])


def _inactive(address: ir.Value) -> ir.Value:
    """A later derivative would take the address of active memory to be active too."""
    return build.value("enzyme.ignore_derivatives", [address])
