"""Finds the sums that a program adds to, in memory and in the carries of loops."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.indices import Element
from enzyme_mlir.analysis.joins import STRUCTURED
from enzyme_mlir.ir import walk


class Addition(NamedTuple):
    """`element += term` or `element -= term`, as three ops of one block."""

    element: Element
    load: ir.Operation
    add: ir.Operation
    store: ir.Operation

    @staticmethod
    def ending_in(store: ir.Operation) -> Addition | None:
        """Other ops may come between the three, and may use what the first two compute."""
        element, add = Element.of(store), walk.definer(store.operands[0])
        if element is None or add is None or add.name not in ("arith.addf", "arith.subf"):
            return None
        addends = list(add.operands)[: 1 if add.name == "arith.subf" else 2]
        for load in filter(None, map(walk.definer, addends)):
            if Element.of(load) == element and load.block == store.block:
                return Addition(element, load, add, store)
        return None

    @property
    def term(self) -> ir.Value:
        return self.add.operands[self.add.operands[0] == self.load.result]


def is_relaxed(op: ir.Operation) -> bool:
    """Whether an arithmetic op may be reassociated, as that of a derivative may."""
    return walk.has_fastmath(op, "reassoc")


def accesses_in(loop: ir.Operation) -> list[ir.Operation]:
    """Return the ops in `loop` that are not pure."""
    inner = (op for op in walk.nested(loop) if op.name not in STRUCTURED)
    return [op for op in inner if not behaviour.is_pure(op)]


def additions_in(loop: ir.Operation) -> list[Addition]:
    """Return each `element += term` that may be reassociated and whose values nothing else uses."""
    return [
        x
        for x in filter(None, map(Addition.ending_in, walk.named(loop, *behaviour.STORES)))
        if x.add.name == "arith.addf" and is_relaxed(x.add)
        if walk.users(x.load.result) == [x.add] and walk.users(x.add.result) == [x.store]
    ]


def commuting_additions(loop: ir.Operation) -> list[Addition]:
    """Return the additions with no other access between their load and their store."""
    following = dict(pairwise(accesses_in(loop)))
    return [x for x in additions_in(loop) if following[x.load] == x.store]


def terms_of_sum(loop: ir.Operation, position: int, ordered: bool = False) -> list[ir.Value] | None:
    """Return what `loop` and its inner loops add to a carry, if they do nothing else with it.

    Subtractions count too. Unless `ordered`, all must be free to reassociate.
    """
    body = walk.body(loop)
    total, result = body.arguments[1 + position], walk.terminator(body).operands[position]
    terms: list[ir.Value] = []
    while len(uses := list(total.uses)) == 1 and (op := uses[0].owner.operation).block == body:
        operand = uses[0].operand_number
        if op.name == "scf.yield":
            return terms if total == result else None
        is_addition = op.name == "arith.addf" or (op.name == "arith.subf" and operand == 0)
        if is_addition and (ordered or is_relaxed(op)):
            terms.append(op.operands[1 - operand])
            total = op.result
        elif op.name == "scf.for" and operand < 3:
            break
        elif op.name == "scf.for" and (inner := terms_of_sum(op, operand - 3, ordered)) is not None:
            terms += inner
            total = op.results[operand - 3]
        else:
            break
    return None
