"""What the forward and reverse drivers have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.activity import Activity
from enzyme_mlir.analysis.attributes import Consumer, refuse_attributes
from enzyme_mlir.analysis.calls import INACTIVE_MARK
from enzyme_mlir.analysis.discards import Discards
from enzyme_mlir.autodiff.algebra import Algebra
from enzyme_mlir.autodiff.registry import Table
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.errors import Error, error_at, position_of
from enzyme_mlir.ir import rewrite, types, walk

Rule = TypeVar("Rule")


class Differentiator:
    direction: str
    discards: Discards
    needed: set[ir.Operation]
    """The ops that have a derivative, or hold an op that has."""

    def __init__(self, workspace: Workspace, algebra: Algebra, activity: Activity) -> None:
        self.workspace = workspace
        self.algebra = algebra
        self.function = activity.graph.function
        self.activity = activity
        self.aliasing = activity.aliasing
        self.active = activity.values
        self._replaced: list[tuple[ir.Operation, Sequence[ir.Value]]] = []

    def is_active(self, value: ir.Value) -> bool:
        return value in self.active

    def is_needed(self, result: ir.Value) -> bool:
        def is_dropped(user: ir.Operation, position: int) -> bool:
            marked = user.name == "func.return" and behaviour.UNNEEDED_MARK in user.attributes
            return marked and position in walk.integers(user, behaviour.UNNEEDED_MARK)

        return not all(is_dropped(x.owner.operation, x.operand_number) for x in result.uses)

    def replace_primal(self, op: ir.Operation, values: Sequence[ir.Value]) -> None:
        """The driver does this last, so that what it knows of the results holds until then."""
        if [value.type for value in values] != list(op.results.types):
            raise error_at(op, f"a {self.direction} rule gave results of other types than its op's")
        self._replaced.append((op, values))

    def rule(self, table: Table[Rule], op: ir.Operation) -> Rule:
        rule = table.find(op)
        if rule is None:
            raise self.refusal(op, f"no {self.direction} rule for '{op.name}'")
        refuse_attributes(op, Consumer.DERIVATIVE)
        # Arithmetic keeps the rank, so an unranked value is refused where it comes from.
        values = () if behaviour.is_arithmetic(op.name) else [*op.operands, *op.results]
        if any(types.is_unranked(value.type) for value in values):
            raise self.refusal(op, f"cannot differentiate '{op.name}' on an unranked type")
        return rule

    def refusal(self, op: ir.Operation, problem: str) -> Error:
        """Return an error at `op` that also says why it needs a derivative."""
        if position_of(op.location) is None:
            # Canonicalization drops the location of a constant that it moves, such as an address.
            users = [user for result in op.results for user in walk.users(result)]
            op.location = ir.Location.fused([op.location, *(user.location for user in users[::-1])])
        for kind, values in (("operand", op.operands), ("result", op.results)):
            if positions := self.activity.positions(values):
                return error_at(op, f"{problem}; {kind} {positions[0]} is active")
        return error_at(op, f"{problem}; it holds an active value")

    def callee(self, call: ir.Operation) -> ir.Operation:
        callee = self.workspace.symbols.callee(call)
        if callee is None:
            name = call.attributes["callee"]
            problem = f"{name} has no body, no rule and no {INACTIVE_MARK} mark"
            raise self.refusal(call, f"cannot differentiate this call: {problem}")
        return callee

    def check_type(self, value: ir.Value, derivative: ir.Value) -> None:
        if derivative.type != value.type:
            problem = f"a {self.direction} rule gave {derivative.type} for a value of {value.type}"
            raise Error(problem, position_of(derivative.location))

    def forget(self, op: ir.Operation) -> None:
        """Drop what is known of the inside of `op`, whose addresses new values may reuse."""
        for inner in walk.nested(op):
            self.needed.discard(inner)
            for value in walk.defined(inner):
                self.forget_value(value)

    def forget_value(self, value: ir.Value) -> None:
        self.active.discard(value)
        self.discards.forget(value)

    def copy_block(
        self, block: ir.Block, arguments: Sequence[ir.Value]
    ) -> tuple[list[ir.Operation], list[ir.Value]]:
        """Copy `block` here, with its activity. Return the ops and what the block would yield."""
        values: rewrite.ValueMap = dict(zip(block.arguments, arguments, strict=True))
        *body, last = walk.ops(block)
        copies = [rewrite.clone(op, values) for op in body]
        for op, copy in zip(body, copies, strict=True):
            for old, new in zip(walk.nested(op), walk.nested(copy), strict=True):
                self.needed.update([new] * (old in self.needed))
                values.update(zip(old.results, new.results, strict=True))
                for source, target in zip(walk.blocks(old), walk.blocks(new), strict=True):
                    values.update(zip(source.arguments, target.arguments, strict=True))
        self.active.update([new for old, new in values.items() if old in self.active])
        self.discards.assign([(new, self.discards.level(old)) for old, new in values.items()])
        return copies, [values.get(operand, operand) for operand in last.operands]
