"""Tables of rules by op name. The rules that are given a driver are in that driver's `rules`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.ir import rewrite, walk
from enzyme_mlir.ir.rewrite import Rewrite

Rule = TypeVar("Rule")


class Table(dict[str, Rule]):
    """Rules by op name. Calling the table with op names gives a decorator that adds a rule."""

    def __call__(self, *names: str) -> Callable[[Rule], Rule]:
        def add(rule: Rule) -> Rule:
            self.update(dict.fromkeys(names, rule))
            return rule

        return add

    def find(self, op: ir.Operation) -> Rule | None:
        """Return the rule of `op`. That of a call may be under its callee, as `@name`."""
        is_direct = op.name in behaviour.CALLS and "callee" in op.attributes
        own = self.get(f"@{walk.text(op, 'callee')}") if is_direct else None
        return self.get(op.name) if own is None else own


expansion: Table[Callable[[Symbols, ir.Operation], bool]] = Table()
"""Replaces an op before any transform sees it, and returns whether it did. Builds before it."""

before_reverse: Table[Callable[[ir.Operation], None]] = Table()
"""Replaces an op if it has a form that its reverse rule does not handle. Builds before it."""

lanes: Table[Callable[[ir.Operation, int, Sequence[int]], Sequence[int]]] = Table()
"""Returns which results get lanes in a batch of this size, from these operands. By default, all."""

collective: Table[Callable[[ir.Operation], bool]] = Table()
"""Whether an op may depend on the batch itself, and so is batched even if no operand has lanes."""

may_idle: Table[Callable[[ir.Operation], bool]] = Table()
"""Whether an op may run in a lane that would not have reached it. By default, if it is pure."""

shadow_allocation: Table[Callable[[ir.Operation], ir.Value]] = Table()
"""Builds zeroed memory like that which an op allocates."""


def replacement(*names: str) -> Callable[[Rewrite], Rewrite]:
    """Return a decorator that makes a `Rewrite` the `expansion` of these ops."""

    def add(make: Rewrite) -> Rewrite:
        @expansion(*names)
        def expand(_: Symbols, op: ir.Operation) -> bool:
            if (values := make(op)) is not None:
                rewrite.replace(op, values)
            return values is not None

        return make

    return add
