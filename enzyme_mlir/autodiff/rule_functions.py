"""Readies the rules that functions name in their attributes, for the drivers to call.

A call of a function that has a rule is never inlined or given another callee. It stays in every
derivative and batch that is made, so the next derivative finds the rule too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from enzyme_mlir.analysis.activity import Activity
from enzyme_mlir.autodiff.prepare.inline import inline_call
from enzyme_mlir.autodiff.references import reachable
from enzyme_mlir.autodiff.reverse.derived_rules import DerivedRules
from enzyme_mlir.autodiff.specialize import Fitted, Pattern, fit
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.dialect.custom_rules import READONLY
from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, rewrite, walk

_INLINE_MARK = "enzyme.inline"


def call(rule: ir.Operation, operands: Sequence[ir.Value]) -> list[ir.Value]:
    """Build a call that is inlined by `finish`, once no analysis or planner has to see into it."""
    made = build.call(rule, operands)
    made.attributes[_INLINE_MARK] = ir.UnitAttr.get()
    return list(made.results)


def finish(workspace: Workspace, root: ir.Operation) -> None:
    """Inline the rules that a finished derivative calls, and remove its transient ops."""
    for function in workspace.closure(root):
        for op in workspace.rules.derived.transient_ops(function):
            rewrite.replace(op, [op.operands[0]])
        for op in walk.named(function, "func.call"):
            if _INLINE_MARK in op.attributes:
                inline_call(op, workspace.symbols[walk.text(op, "callee")])


def refuse_active_globals(
    workspace: Workspace, activity: Activity, globals_: Sequence[ir.Operation]
) -> None:
    """A rule knows only its arguments. `globals_` are the last arguments of the function."""
    symbols, nodes = workspace.symbols, reversed(activity.graph.arguments)
    varied = [
        x for x, node in zip(reversed(globals_), nodes, strict=False) if node in activity.varied
    ]
    for function in workspace.closure(activity.graph.function) if varied else ():
        for op in walk.named(function, "func.call"):
            callee = symbols.ruled_callee(op)
            for used in reachable(symbols.module, [callee] if callee else []):
                if used in varied:
                    problem = f"it has a rule, and uses the active global @{walk.symbol_name(used)}"
                    raise error_at(op, f"cannot differentiate this call: {problem}")


class CustomRules:
    def __init__(
        self, workspace: Workspace, normalize: Callable[[ir.Operation, Mode | None], ir.Operation]
    ) -> None:
        self._workspace = workspace
        self._symbols = workspace.symbols
        self._normalize = normalize
        self.batched: dict[tuple[ir.Operation, int], ir.Operation] = {}
        """The functions that were batched with their rules, by the original and the size."""
        self._fitted: dict[tuple[ir.Operation, Pattern, tuple[int, ...]], Fitted] = {}
        self.derived = DerivedRules(workspace)

    def normalized(self, function: ir.Operation, mode: Mode | None = None) -> ir.Operation:
        return self._normalize(function, mode)

    def of(self, function: ir.Operation, attribute: str) -> ir.Operation:
        return self._symbols[walk.text(function, attribute)]

    def caller(self, function: ir.Operation, readonly: Sequence[int] = ()) -> ir.Operation:
        """Return a function that only calls `function`, which does not write `readonly`."""
        if function.name != "func.func":
            raise error_at(function, "a request can name an 'llvm.func' only if that has no rule")
        type_ = walk.function_type(function)
        outer = self._workspace.function(function, "caller", type_.inputs, type_.results)
        with ir.InsertionPoint(walk.body(outer)), function.location:
            made = build.call(function, list(walk.body(outer).arguments))
            build.op("func.return", list(made.results))
        if readonly and not walk.has_body(function):
            made.attributes[READONLY] = build.i64s(readonly)
        return outer

    def fitted(self, rule: ir.Operation, pattern: Pattern, readonly: Sequence[int] = ()) -> Fitted:
        key = (rule, pattern, tuple(readonly))
        if key not in self._fitted:
            copy = self._normalize(self.caller(rule, readonly), None)
            self._fitted[key] = fit(self._workspace, copy, pattern)
        return self._fitted[key]
