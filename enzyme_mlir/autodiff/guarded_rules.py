"""Puts guards in the code of a custom rule, for a call whose derivatives may be discarded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial, reduce

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.autodiff import guards
from enzyme_mlir.autodiff.stablehlo.absorbing import CONTRACTIONS, absorb, guard_matrices
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.ir import build, rewrite, types

_Call = tuple[ir.Operation, tuple[int, ...]]

_NUMBERS = (ir.FloatType, ir.ComplexType)
_ON_MATRICES = ("stablehlo.custom_call", "stablehlo.triangular_solve")


def guard_rule(workspace: Workspace, rule: ir.Operation, derivatives: Iterable[int]) -> None:
    """Guard each op that scales these arguments, in a normalized rule and in its callees."""
    own, users = workspace.closure(rule), dict[ir.Operation, list[int]]()

    def visit(call: _Call) -> Iterator[_Call]:
        activity = workspace.activity(call[0], Marks(call[1], ()))
        for op in activity.aliasing.ops:
            nodes = activity.graph.nodes(op.operands)
            if varied := [i for i, node in enumerate(nodes) if node in activity.varied]:
                if (callee := workspace.symbols.callee(op)) is not None and callee in own:
                    yield callee, tuple(varied)
                else:
                    users[op] = varied

    if arguments := tuple(derivatives):
        post_order([(rule, arguments)], visit)
    for op, varied in users.items():
        if op.name in CONTRACTIONS and len(varied) == 1:
            absorb(op, varied[0])
            continue
        uses = rewrite.uses_of(op)
        with build.after(op):
            rewrite.redirect(uses, [_guarded(op, varied, result) for result in op.results])


def _guarded(op: ir.Operation, varied: list[int], result: ir.Value) -> ir.Value:
    if not types.is_differentiable(result.type):
        return result
    derivatives = [op.operands[i] for i in varied]
    if (op.name in guards.PRODUCTS and len(varied) == 1) or (
        op.name in guards.QUOTIENTS and varied == [0]
    ):
        return guards.guard(derivatives[0], result)
    if op.name in _ON_MATRICES:
        return guard_matrices(derivatives, result)
    is_on_numbers = all(isinstance(x.type, _NUMBERS) for x in [*derivatives, result])
    if op.name in behaviour.CALLS and is_on_numbers:
        zeros = map(guards.is_zero, derivatives)
        return guards.without_nan(result, reduce(partial(build.arith, "andi"), zeros))
    return result
