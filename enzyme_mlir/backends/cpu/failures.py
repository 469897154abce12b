"""The run-time checks of code that Python calls. One that fails leaves through the runtime."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.codegen import symbols
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.ir import build, types, walk
from enzyme_mlir.runtime.support import FAIL

_REFUSE = "_mlir_enzyme_refuse"
_SOURCE = f"""
llvm.func @{FAIL}(i64) attributes {{passthrough = ["noreturn", "cold"]}}
llvm.func internal @{_REFUSE}(%is_wrong: i1, %check: i64) attributes {{always_inline}} {{
  llvm.cond_br %is_wrong, ^fail, ^done
^fail:
  llvm.call @{FAIL}(%check) : (i64) -> ()
  llvm.unreachable
^done:
  llvm.return
}}"""


def icmp(predicate: str, a: ir.Value, b: ir.Value) -> ir.Value:
    """Compare in the LLVM dialect."""
    number = build.i64({"eq": 0, "ne": 1, "ult": 6, "ule": 7}[predicate])
    result = types.with_element(a.type, types.integer(1))
    return build.value("llvm.icmp", [a, b], result, {"predicate": number})


class Failures:
    """Builds the checks of one module."""

    def __init__(self, module: ir.Operation) -> None:
        self._module = module
        self.errors: list[Error] = []
        """What each check says when it fails. They count from 1."""
        self._refuse: ir.Operation | None = None

    def lower_assertions(self) -> None:
        i64 = types.integer(64)
        with build.at_start(walk.body(self._module)):
            table = ir.SymbolTable(self._module)
            fail = symbols.declare(table, FAIL, ir.FunctionType.get([i64], []))
        symbols.mark(fail, "noreturn", "cold")

        def leave() -> Sequence[ir.Value]:
            return list(build.call(fail, [build.constant(len(self.errors), i64)]).results)

        for op in walk.named(self._module, "cf.assert"):
            self.errors.append(error_at(op, walk.text(op, "msg")))
            with build.before(op):
                build.if_else(op.operands[0], list, leave)
            op.erase()

    def refuse(self, is_wrong: ir.Value, message: str) -> None:
        """Build a check in a module that is in the LLVM dialect already."""
        if self._refuse is None:
            self._refuse = symbols.add_missing(self._module, _SOURCE)[_REFUSE]
        self.errors.append(build.error(message))
        number = {"value": build.i64(len(self.errors))}
        check = build.value("llvm.mlir.constant", [], types.integer(64), number)
        symbols.call(self._refuse, [is_wrong, check], [])
