"""One view of structured control flow: where values from several places meet."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.ir import build, rewrite, types, walk

LOOPS = ("scf.for", "scf.while")
STRUCTURED = (*LOOPS, "scf.if")
"""The control flow that is left in a normalized function."""

PARALLEL_MARK = "enzyme.parallel"
"""Marks an `scf.for` that stands for a parallel loop."""

BLOCKS_MARK = "enzyme.blocks"
"""Marks the parallel loop over the blocks of a `gpu.launch`. Those inside are over its threads."""


def adjoint_mark() -> ir.Attribute:
    """Return the value of `PARALLEL_MARK` on the adjoint of a parallel loop."""
    return ir.StringAttr.get("adjoint")


def unproved_mark() -> ir.Attribute:
    """Return the value of `PARALLEL_MARK` on a loop whose iterations may share any element."""
    return ir.StringAttr.get("unproved")


def is_independent(loop: ir.Operation) -> bool:
    """Whether a marked loop is known to carry no dependence through memory."""
    return isinstance(loop.attributes[PARALLEL_MARK], ir.UnitAttr)


def serialize_around(op: ir.Operation) -> None:
    """Make sequential the loops around an op whose executions must not run at once."""
    for loop in walk.ancestors(op):
        rewrite.discard(loop, PARALLEL_MARK)


class Use(NamedTuple):
    op: ir.Operation
    position: int

    @property
    def value(self) -> ir.Value:
        return self.op.operands[self.position]


class Join(NamedTuple):
    """Operands that flow to the same block arguments and results, all of one type."""

    sources: list[Use]
    targets: list[ir.Value]


def joins(op: ir.Operation) -> list[Join]:
    """Return the joins of a `STRUCTURED` op."""
    bodies = walk.blocks(op)
    ends = [walk.terminator(block) for block in bodies]
    results = enumerate(op.results)
    if op.name == "scf.if":
        return [Join([Use(end, i) for end in ends], [result]) for i, result in results]
    if op.name == "scf.for":
        carries = list(bodies[0].arguments)[1:]
        return [Join([Use(op, 3 + i), Use(ends[0], i)], [carries[i], x]) for i, x in results]
    tested = enumerate(bodies[0].arguments)
    return [
        *(Join([Use(op, i), Use(ends[1], i)], [carry]) for i, carry in tested),
        *(Join([Use(ends[0], 1 + i)], [bodies[1].arguments[i], x]) for i, x in results),
    ]


def controls(op: ir.Operation) -> list[ir.Value]:
    """Return the values that decide which regions of a `STRUCTURED` op run, and how often."""
    if op.name == "scf.while":
        return [walk.terminator(walk.body(op)).operands[0]]
    return list(op.operands)[:3]


@dataclass(frozen=True)
class Range:
    """The values that the induction variable of an `scf.for` takes."""

    lower: ir.Value
    upper: ir.Value
    step: ir.Value
    unsigned: bool = False

    @staticmethod
    def of(loop: ir.Operation) -> Range:
        lower, upper, step = controls(loop)
        return Range(lower, upper, step, "unsignedCmp" in loop.attributes)

    def static_count(self) -> int | None:
        lower, upper, step = map(walk.constant_int, (self.lower, self.upper, self.step))
        if lower is None or upper is None or step is None or step <= 0:
            return None
        if self.unsigned and min(lower, upper) < 0:
            return None
        return len(range(lower, upper, step))

    def is_short(self) -> bool:
        """Whether there are known to be so few iterations that a compiler unrolls them all."""
        return self.static_count() in range(16)

    def is_consecutive(self) -> bool:
        """Whether these are signed indices, in steps of 1."""
        is_index = self.step.type == types.index() and not self.unsigned
        return is_index and walk.constant_int(self.step) == 1

    def count(self) -> build.Extent:
        """Build the number of iterations, as an index."""
        known = self.static_count()
        if known is not None:
            return known
        lower, upper, step = map(self._widen, (self.lower, self.upper, self.step))
        end = build.arith("maxui" if self.unsigned else "maxsi", upper, lower)
        return build.arith("ceildivui", build.arith("subi", end, lower), step)

    def iteration(self, iv: ir.Value) -> ir.Value:
        """Build the number of iterations before the one with this induction variable."""
        distance = build.arith("subi", self._widen(iv), self._widen(self.lower))
        return build.arith("divui", distance, self._widen(self.step))

    def iv(self, iteration: ir.Value) -> ir.Value:
        """Build the induction variable of an iteration: the converse of `iteration`."""
        distance = build.arith("muli", build.cast_integer(iteration, self.lower.type), self.step)
        return build.arith("addi", self.lower, distance)

    def _widen(self, number: ir.Value) -> ir.Value:
        return build.cast_integer(number, types.index(), self.unsigned)


def static_count(op: ir.Operation) -> int | None:
    """Return the trip count of `op`, if it is an `scf.for` with a known one."""
    return Range.of(op).static_count() if op.name == "scf.for" else None
