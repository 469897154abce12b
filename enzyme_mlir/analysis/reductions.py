"""The ops that reduce, and where a program uses them so: in a loop's carry, or in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.indices import Element
from enzyme_mlir.analysis.joins import STRUCTURED
from enzyme_mlir.dialect.generated_ops import AtomicKind
from enzyme_mlir.ir import build, types, walk


class Reduction(NamedTuple):
    """A binary op that is associative and commutative, but for rounding."""

    name: str
    atomic_kind: AtomicKind
    vector_kind: str
    neutral: float
    """The identity. For integers, an infinity stands for the end of the signed range."""
    is_idempotent: bool = False
    rounds: bool = False
    """Whether the order of the terms changes the result."""

    def identity(self, type_: ir.Type) -> ir.Value:
        element = types.element_or_self(type_)
        if isinstance(element, ir.FloatType) or not math.isinf(self.neutral):
            return build.constant(self.neutral, type_)
        half = 1 << (element.width if isinstance(element, ir.IntegerType) else 64) - 1
        return build.constant(half - 1 if self.neutral > 0 else -half, type_)

    def partial_start(self, init: ir.Value) -> ir.Value:
        """Build the start of a partial result, when another one starts from `init`."""
        return init if self.is_idempotent else self.identity(init.type)

    def apply(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return build.value(self.name, [a, b])

    def atomically(self, term: ir.Value, buffer: ir.Value, indices: Sequence[ir.Value]) -> None:
        kind = {"kind": build.i64(self.atomic_kind)}
        build.op("memref.atomic_rmw", [term, buffer, *indices], [term.type], kind)


TABLE = (
    SUM := Reduction("arith.addf", AtomicKind.ADDF, "add", -0.0, rounds=True),
    Reduction("arith.mulf", AtomicKind.MULF, "mul", 1.0, rounds=True),
    Reduction("arith.maximumf", AtomicKind.MAXIMUMF, "maximumf", -math.inf, True),
    Reduction("arith.minimumf", AtomicKind.MINIMUMF, "minimumf", math.inf, True),
    Reduction("arith.maxnumf", AtomicKind.MAXNUMF, "maxnumf", math.nan, True),
    Reduction("arith.minnumf", AtomicKind.MINNUMF, "minnumf", math.nan, True),
    Reduction("arith.addi", AtomicKind.ADDI, "add", 0),
    Reduction("arith.muli", AtomicKind.MULI, "mul", 1),
    Reduction("arith.xori", AtomicKind.XORI, "xor", 0),
    Reduction("arith.andi", AtomicKind.ANDI, "and", -1, True),
    Reduction("arith.ori", AtomicKind.ORI, "or", 0, True),
    LARGEST := Reduction("arith.maxsi", AtomicKind.MAXS, "maxsi", -math.inf, True),
    Reduction("arith.minsi", AtomicKind.MINS, "minsi", math.inf, True),
    Reduction("arith.maxui", AtomicKind.MAXU, "maxui", 0, True),
    Reduction("arith.minui", AtomicKind.MINU, "minui", -1, True),
)
BY_NAME = {x.name: x for x in TABLE}
IDEMPOTENT = frozenset(x.name for x in TABLE if x.is_idempotent)


def of_atomic(op: ir.Operation) -> Reduction | None:
    """Return what a `memref.atomic_rmw` does, unless it assigns. Any other op gives None."""
    kind = ir.IntegerAttr(op.attributes["kind"]).value if op.name == "memref.atomic_rmw" else None
    return next((x for x in TABLE if x.atomic_kind == kind), None)


def of_vector_kind(kind: str, type_: ir.Type) -> Reduction:
    """Return what a `#vector.kind` means for elements of this type."""
    is_float = isinstance(types.element_or_self(type_), ir.FloatType)
    return next(x for x in TABLE if x.vector_kind == kind and (is_float or not x.rounds))


def is_relaxed(op: ir.Operation) -> bool:
    """Whether an arithmetic op may be reassociated, as that of a derivative may."""
    return walk.has_fastmath(op, "reassoc")


class Step(NamedTuple):
    """`total op term`: one step of a reduction. Subtracting a term is a step of a sum."""

    kind: Reduction
    op: ir.Operation
    total: ir.Value
    term: ir.Value

    @staticmethod
    def of(op: ir.Operation, total: ir.Value) -> Step | None:
        name, operands = op.name, list(op.operands)
        kind = SUM if name == "arith.subf" and operands[0] == total else BY_NAME.get(name)
        if kind is None or operands.count(total) != 1:
            return None
        return Step(kind, op, total, operands[operands[0] == total])

    @staticmethod
    def between(total: ir.Value, result: ir.Value) -> Step | None:
        """Return the step from `total` to `result`, if each of the two is used only once."""
        op = walk.definer(result)
        if op is None or walk.users(total) != [op] or len(walk.users(result)) != 1:
            return None
        return Step.of(op, total)

    @property
    def is_reorderable(self) -> bool:
        """Whether any order of such steps gives one result, or their flags allow any."""
        return not self.kind.rounds or is_relaxed(self.op)

    @property
    def subtracts(self) -> bool:
        return self.op.name != self.kind.name

    def signed_term(self) -> ir.Value:
        """Build what `kind` is to take in."""
        return build.value("arith.negf", [self.term]) if self.subtracts else self.term


def steps_of_carry(loop: ir.Operation, position: int) -> list[Step] | None:
    """Return the steps of one kind that an `scf.for` and its inner loops take with a carry, if
    they do nothing else with it.
    """
    body = walk.body(loop)
    total, result = body.arguments[1 + position], walk.terminator(body).operands[position]
    steps: list[Step] = []
    while len(uses := list(total.uses)) == 1 and (op := uses[0].owner.operation).block == body:
        passed = uses[0].operand_number - 3
        if op.name == "scf.yield":
            return steps if total == result and len({x.kind for x in steps}) <= 1 else None
        if (step := Step.of(op, total)) is not None:
            steps.append(step)
            total = op.result
        elif op.name != "scf.for" or passed < 0 or (inner := steps_of_carry(op, passed)) is None:
            break
        else:
            steps += inner
            total = op.results[passed]
    return None


def terms_of_sum(loop: ir.Operation, position: int, ordered: bool = False) -> list[ir.Value] | None:
    """Return the terms of a carry that is a sum: one that may be reordered, unless `ordered`."""
    steps = steps_of_carry(loop, position)
    if steps is None or not all(x.kind is SUM and (ordered or x.is_reorderable) for x in steps):
        return None
    return [x.term for x in steps]


class Update(NamedTuple):
    """`element = element op term`, as three ops of one block."""

    element: Element
    load: ir.Operation
    step: Step
    store: ir.Operation

    @staticmethod
    def ending_in(store: ir.Operation) -> Update | None:
        """Other ops may come between the three, and may use what the first two compute."""
        element = Element.of(store) if store.name in behaviour.STORES else None
        if element is None or (op := walk.definer(store.operands[0])) is None:
            return None
        for old in op.operands:
            if (step := Step.of(op, old)) and (load := walk.definer(old)):
                source = Element.of(load)
                if source is not None and source.is_alike(element) and load.block == store.block:
                    return Update(element, load, step, store)
        return None

    @property
    def is_unobserved(self) -> bool:
        """Whether nothing else uses the old value or the new."""
        return Step.between(self.step.total, self.step.op.result) is not None


def accesses_in(loop: ir.Operation) -> list[ir.Operation]:
    """Return the ops in `loop` that are not pure."""
    inner = (op for op in walk.nested(loop) if op.name not in STRUCTURED)
    return [op for op in inner if not behaviour.is_pure(op)]


def additions_in(loop: ir.Operation) -> list[Update]:
    """Return each `element += term` that may be reassociated and whose values nothing else uses."""
    updates = filter(None, map(Update.ending_in, walk.named(loop, *behaviour.STORES)))
    adding = (x for x in updates if x.step.op.name == SUM.name and x.step.is_reorderable)
    return [x for x in adding if x.is_unobserved]


def commuting_additions(loop: ir.Operation) -> list[Update]:
    """Return the additions with no other access between their load and their store."""
    following = dict(pairwise(accesses_in(loop)))
    return [x for x in additions_in(loop) if following[x.load] == x.store]
