"""The ops that choose, and how much each can hide. `discards` follows that through a function.

Under JAX, the ops around a choice count too. An infinity or a NaN in an operand of a contraction
spreads over a whole row or column of its result. So the contraction needs a repair only if a choice
may discard all of such a row.
"""

from __future__ import annotations

import math
from enum import IntEnum

from mlir import ir

from enzyme_mlir.analysis.calls import Summaries, Symbols
from enzyme_mlir.dialect import custom_rules
from enzyme_mlir.ir import hlo, types, walk


class Level(IntEnum):
    """Why a derivative, or an element of it, may have no term at all."""

    KEPT = 0
    """It always has one."""
    UNUSED = 1
    """Nothing reads the element, or it is a constant. That needs no guard by itself."""
    PARTIAL = 2
    """A choice discards elements, but no row that a contraction has filled with NaN."""
    SKIPPED = 3
    """A loop has no iterations, or a vector's lane is dropped. Memory does not pass this on."""
    DISCARDED = 4

    @property
    def needs_guard(self) -> bool:
        return self >= Level.PARTIAL

    @property
    def needs_repair(self) -> bool:
        """Whether contractions and solves need a guard too, which costs more than a product's."""
        return self >= Level.SKIPPED


CHOICES = frozenset(
    {
        *(f"arith.{name}" for name in "maximumf maxnumf minimumf minnumf select".split()),
        *(f"stablehlo.{name}" for name in "clamp maximum minimum select".split()),
        "math.clampf",
    }
)
"""The elementwise ops whose result is one of their operands."""

ABSORBING = "enzyme.absorbing"
"""On a contraction: the operands whose zeros absorb the other's infinities and NaNs."""
CHOOSES = "enzyme.chooses"
"""On a custom call whose derivative may pass over an operand."""

_BRANCHES = ("scf.if", "scf.index_switch", "affine.if", "stablehlo.if", "stablehlo.case")

_SELECT = "stablehlo.select"
_COMPARE = "stablehlo.compare"
_CONTRACTIONS = ("stablehlo.convolution", "stablehlo.dot_general")
_SAME = frozenset({"sdy.sharding_constraint", "stablehlo.convert"})
_MOVES = _SAME | {f"stablehlo.{x}" for x in "broadcast_in_dim reshape slice transpose".split()}
_LOGIC = frozenset(f"stablehlo.{x}" for x in "and compare not or select".split())
_ARITHMETIC = _SAME | {
    "chlo.square",
    *(f"stablehlo.{x}" for x in "abs add divide multiply negate sqrt subtract tanh".split()),
    *(f"stablehlo.{x}" for x in "exponential exponential_minus_one log log_plus_one".split()),
}
_MAX_DEPTH = 10
"""How many ops to look back through from a `select`."""
_MAX_SHARED = 6
"""The same for both sides of a `select` together, where all paths are followed."""


class Choices:
    """The level of what each op passes over. `as_jax` spares the guards that it can."""

    def __init__(self, symbols: Symbols, as_jax: bool) -> None:
        self.as_jax = as_jax
        self._symbols = symbols
        self._functions = Summaries(symbols, Level.KEPT, self.of_function, through_rules=True)
        self.callees: dict[tuple[object, ...], list[tuple[Level, Level]]] = {}
        """What `Discards._through` has found."""

    def level(self, op: ir.Operation) -> Level:
        """`op` is not structured. It is `KEPT` if it is no choice."""
        if op.name == "func.call":
            return self._functions[self._symbols[walk.text(op, "callee")]]
        if not _is_choice(op) or (self.as_jax and _keeps_nan(op)):
            return Level.KEPT
        return Level.PARTIAL if self.as_jax and not _hides_rows(op) else Level.DISCARDED

    def of_function(self, function: ir.Operation) -> Level:
        """Return the highest in a function, its rules and what they call."""
        rules = [x for x in custom_rules.ATTRIBUTES if x in function.attributes]
        parts = [function, *(self._symbols[walk.text(function, name)] for name in rules)]
        levels = [
            Level.DISCARDED if op.name in _BRANCHES else self.level(op)
            for part in parts
            for op in walk.named(part, *CHOICES, *_BRANCHES, "stablehlo.custom_call")
            if op.name == "scf.if" or any(types.is_differentiable(x.type) for x in op.results)
        ]
        levels += [self._functions[x] for part in parts for x in self._symbols.definitions(part)]
        return max(levels, default=Level.KEPT)


def _is_choice(op: ir.Operation) -> bool:
    if op.name == "stablehlo.custom_call":
        return CHOOSES in op.attributes
    if hlo.is_hlo(op) and len(op.regions):
        return op.name == "stablehlo.select_and_scatter" or bool(walk.named(op, *CHOICES))
    return op.name in CHOICES or (hlo.is_hlo(op) and ABSORBING in op.attributes)


def _keeps_nan(choice: ir.Operation) -> bool:
    """Whether NaN in what `choice` passes over must reach the derivative, as it does in JAX.

    A maximum of NaN is NaN, and a finite gradient would hide that from a test for overflow. A
    `select` may only mark as NaN a gather out of bounds, or the variance of too few numbers.
    """
    if choice.name != _SELECT:
        return choice.name not in (*_CONTRACTIONS, "stablehlo.custom_call")
    if not _is_nan(choice.operands[2]):
        return False
    source = walk.definer(choice.operands[1])
    is_gather = source is not None and source.name == "stablehlo.gather"
    return is_gather or _is_fixed(choice.operands[0])


def _hides_rows(choice: ir.Operation) -> bool:
    """A triangle or a diagonal keeps a part of its rows and columns.

    A custom call has a derivative of its own, which is taken to hide nothing.
    """
    if choice.name == _SELECT:
        return not _is_band(choice.operands[0])
    return choice.name in _CONTRACTIONS


def used_either_way(op: ir.Operation) -> set[ir.Value]:
    """Return what both sides of a `select` are computed from, as in `x > 0 ? x : 0.01 * x`."""
    return _sources(op.result, {}, _MAX_SHARED) - {op.result} if op.name == _SELECT else set()


def _sources(value: ir.Value, known: dict[ir.Value, int], depth: int) -> set[ir.Value]:
    """Return the values whose every element has a part in `value`, on these sides of conditions."""
    if not depth or (op := walk.definer(value)) is None:
        return {value}
    if op.name == _SELECT:
        condition = op.operands[0]
        sides = [known[condition]] if condition in known else [1, 2]
        each = (_sources(op.operands[i], {**known, condition: i}, depth - 1) for i in sides)
        return {value} | set.intersection(*each)
    operands = op.operands if op.name in _ARITHMETIC else ()
    return {value}.union(*(_sources(x, known, depth - 1) for x in operands))


def _is_band(mask: ir.Value, depth: int = _MAX_DEPTH) -> bool:
    """Whether `mask` comes from comparing one index with another, as in `tril` and `eye`."""
    if (op := walk.definer(mask)) is None or op.name not in _MOVES | _LOGIC or not depth:
        return False
    if op.name == _COMPARE and all(map(_is_index, op.operands)):
        return True
    varying = [x for x in op.operands if not _is_fixed(x)]
    return bool(varying) and all(_is_band(x, depth - 1) for x in varying)


def _is_index(value: ir.Value) -> bool:
    if (op := walk.definer(value)) is None:
        return False
    if op.name not in _MOVES | {"stablehlo.add", "stablehlo.subtract"}:
        return op.name == "stablehlo.iota"
    varying = [x for x in op.operands if not _is_fixed(x)]
    return len(varying) == 1 and _is_index(varying[0])


def _is_nan(value: ir.Value) -> bool:
    if (op := walk.definer(value)) is not None and op.name in _MOVES:
        return _is_nan(op.operands[0])
    return math.isnan(hlo.number_in(value) or 0)


def _is_fixed(value: ir.Value, depth: int = _MAX_DEPTH) -> bool:
    """Whether one number, which follows from constants, is in all its elements."""
    if hlo.number_in(value) is not None:
        return True
    if (op := walk.definer(value)) is None or not depth:
        return False
    is_known = op.name in _MOVES | _ARITHMETIC or op.name == _COMPARE
    return is_known and all(_is_fixed(x, depth - 1) for x in op.operands)
