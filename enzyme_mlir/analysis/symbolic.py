"""The integers and extents of a function as polynomials, in the manner of scalar evolution.

Narrow integers are extended to 64 bits. A condition is a symbol of its own, or the number 0 or 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from mlir import ir

from enzyme_mlir.analysis import joins, shapes
from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.operations import Operations, facts_of
from enzyme_mlir.analysis.polynomials import (
    ONE,
    ZERO,
    Fact,
    Interval,
    Polynomial,
    Symbol,
    no_overflow,
)
from enzyme_mlir.ir import build, types, walk

MAX_EXTENT = 1 << 48
"""No address space holds more elements."""

_MAX_HEIGHT = 12
"""A value that takes a longer chain of operations is a symbol."""

_UNSEEN = 1 << 30
"""The depth of a block that has not been entered: its values are invariant nowhere."""

_SIGNED = frozenset("divsi remsi floordivsi ceildivsi minsi maxsi".split())
_UNSIGNED = frozenset("divui remui ceildivui minui maxui".split())
_CASTS = {"index_cast": False, "extsi": False, "trunci": False, "index_castui": True, "extui": True}
"""Whether each takes its operand as unsigned."""
_OTHERS = frozenset("addi subi muli shli shrsi shrui andi ori xori cmpi select".split())
_NAMES = {f"arith.{name}": name for name in (*_SIGNED, *_UNSIGNED, *_CASTS, *_OTHERS)}
_NAMES |= {f"index.{name[:-1]}": name for name in (*_SIGNED, *_UNSIGNED, "addi", "subi", "muli")}


@dataclass(frozen=True, eq=False)
class Scope:
    """A region, or one dimension of a loop over it."""

    facts: Sequence[Fact] = ()
    condition: Polynomial | None = None
    """When it runs at all, if that is known."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Loop(Scope):
    iv: Symbol
    lower: Polynomial
    upper: Polynomial
    step: Polynomial
    last: Polynomial
    """The trip count less one, as an unsigned number, if there are any."""


def bits_of(value: ir.Value) -> int | None:
    if isinstance(type_ := value.type, ir.IntegerType):
        return type_.width if type_.width <= 64 else None
    return 64 if isinstance(type_, ir.IndexType) else None


def _forget_unseen(known: dict[Any, Polynomial], settled: int) -> int:
    """Drop what the extent of a carry has found in blocks ahead, and count what is left."""
    for key in list(islice(reversed(known), len(known) - settled)):
        if known[key].depth >= _UNSEEN:
            del known[key]
    return len(known)


class Symbolic(Operations):
    """Translates the values of one function. Its user enters each block before asking about it."""

    def __init__(self) -> None:
        super().__init__()
        self._depths: dict[ir.Block, int] = {}
        self._values: dict[ir.Value, Polynomial] = {}
        self._extents: dict[tuple[ir.Value, int], Polynomial] = {}
        self._settled = 0, 0
        """How many values and extents were known when a block was last entered."""

    def enter(self, block: ir.Block, depth: int) -> None:
        self._depths[block] = depth
        self._settled = (
            _forget_unseen(self._values, self._settled[0]),
            _forget_unseen(self._extents, self._settled[1]),
        )

    def depth_of(self, value: ir.Value) -> int:
        """Return the number of enclosing scopes in which `value` may vary."""
        return self._depths.get(walk.block_of(value), _UNSEEN)

    def may_wrap(self, op: ir.Operation) -> bool:
        """Whether to allow for overflow in an op on narrow integers. A check trusts no flag."""
        return True

    def define(self, value: ir.Value, meaning: Polynomial) -> None:
        self._values[value] = meaning

    def branch(self, condition: Polynomial) -> Scope:
        return Scope(facts_of(condition), condition)

    def loop(self, depth: int, lower: Polynomial, upper: Polynomial, step: Polynomial) -> Loop:
        """Describe a counted loop that lies in `depth` scopes."""
        interval = Interval(self.interval(lower).low, self.interval(upper).high - 1)
        iv = Symbol(Interval(interval.low, max(interval)), depth + 1, 0)
        own, needs = Polynomial.of(iv), no_overflow(lower, upper)
        last = self.apply("divui", upper - lower - 1, step)
        iv.facts = [Fact(own - lower, needs), Fact(upper - 1 - own, needs)]
        if step != ONE:
            needs = [*needs, *no_overflow(step, upper - lower)]
            iv.facts.append(Fact(lower + step * last - own, needs))
        runs = self.apply("slt", lower, upper)
        return Loop(facts_of(runs), runs, iv=iv, lower=lower, upper=upper, step=step, last=last)

    def bounds(self, op: ir.Operation) -> list[list[Polynomial]]:
        """Return the lower bound, upper bound and step of each loop that an op of `scf` counts."""
        groups: Sequence[Sequence[build.Extent]] = []
        if op.name == "scf.for" and (bits_of(op.operands[0]) or 0) > 1:
            groups = [[x] for x in joins.controls(op)]
        elif op.name == "scf.parallel":
            groups = walk.segments(op)[:3]
        elif op.name == "scf.forall":
            static = (walk.integers(op, f"static{x}") for x in ("LowerBound", "UpperBound", "Step"))
            groups = list(map(build.join_extents, static, walk.segments(op)))
        return [list(map(self.of, controls)) for controls in zip(*groups, strict=True)]

    def of(self, value: build.Extent) -> Polynomial:
        """Return an integer of up to 64 bits as a signed number, or a condition."""
        if isinstance(value, int):
            return Polynomial.of(value)
        if value not in self._values:
            for each in post_order([value], self._unknown_operands):
                if each not in self._values:
                    self._values[each] = self._translate(each) or self.opaque(each)
        return self._values[value]

    def unsigned(self, value: ir.Value) -> Polynomial:
        signed, bits = self.of(value), bits_of(value) or 64
        if bits == 1:
            return self.apply("select", signed, ONE, ZERO)
        if bits == 64 or self.interval(signed).low >= 0:
            return signed
        return self.apply("andi", signed, Polynomial.of((1 << bits) - 1))

    def extents(self, shaped: ir.Value) -> list[Polynomial]:
        return [self.extent(shaped, axis) for axis in range(len(types.shape(shaped.type)))]

    def extent(self, shaped: ir.Value, axis: int) -> Polynomial:
        """Return an extent, in terms of where `shaped` got its shape."""
        chain = []
        while (found := self._known_extent(shaped, axis)) is None:
            chain.append(shaped)
            sources = shapes.same_shape_as(shaped)
            if len(sources) != 1 or walk.definer(shaped) is None or shapes.is_joined(shaped):
                found = self._new_extent(shaped, axis)
                break
            shaped = sources[0]
        self._extents.update(((each, axis), found) for each in chain)
        return found

    def _known_extent(self, shaped: ir.Value, axis: int) -> Polynomial | None:
        static = types.DYNAMIC if types.is_unranked(shaped.type) else types.shape(shaped.type)[axis]
        return self._extents.get((shaped, axis)) if static == types.DYNAMIC else self.of(static)

    def _new_extent(self, shaped: ir.Value, axis: int) -> Polynomial:
        """Find the one extent of all that flows into `shaped`, by induction where it is carried."""
        depth = self.depth_of(shaped)
        own = Polynomial.of(Symbol(Interval(0, MAX_EXTENT), depth, depth, shaped, axis))
        if (given := shapes.given_extent(shaped, axis)) is not None:
            return self.extent(*given) if isinstance(given, tuple) else self.of(given)

        def sources(value: ir.Value) -> list[ir.Value]:
            is_known = value != shaped and self._known_extent(value, axis) is not None
            return [] if is_known else shapes.same_shape_as(value)

        self._extents[shaped, axis] = own
        origins = [x for x in post_order([shaped], sources) if not sources(x)]
        match list({self.extent(origin, axis) for origin in origins} - {own}):
            case [only] if only.depth < depth + (walk.definer(shaped) is not None):
                return only
        return own

    def opaque(self, value: ir.Value) -> Polynomial:
        """Make the symbol of a value that is no arithmetic."""
        depth, bits = self.depth_of(value), bits_of(value) or 64
        interval = Interval(0, 1) if bits == 1 else Interval.signed(bits)
        return Polynomial.of(Symbol(interval, depth, depth, value))

    def _unknown_operands(self, value: ir.Value) -> list[ir.Value]:
        op = None if value in self._values else walk.definer(value)
        is_arithmetic = op is not None and op.name in _NAMES and bits_of(value)
        return [x for x in op.operands if x not in self._values] if op and is_arithmetic else []

    def _translate(self, value: ir.Value) -> Polynomial | None:
        op, bits = walk.definer(value), bits_of(value)
        if op is None or bits is None:
            return None
        if op.name in ("arith.constant", "index.constant"):
            number = ir.IntegerAttr(op.attributes["value"]).value
            return Polynomial.of(int(bool(number)) if bits == 1 else number)
        if op.name in ("memref.dim", "tensor.dim"):
            shaped, axis = op.operands[0], self.of(op.operands[1]).constant
            is_valid = axis is not None and axis in range(len(types.shape(shaped.type)))
            return self.extent(shaped, axis) if axis is not None and is_valid else None
        if op.name not in _NAMES or not all(map(bits_of, op.operands)):
            return None
        name = _NAMES[op.name]
        found = self._condition(name, op) if bits == 1 else self._arithmetic(name, op, bits)
        if found is None or found.is_complicated:
            return None
        if any(symbol.height > _MAX_HEIGHT for symbol in found.symbols):
            return None
        return self.truncate(found, bits) if bits not in (1, 64) and self.may_wrap(op) else found

    def _condition(self, name: str, op: ir.Operation) -> Polynomial | None:
        operands = list(map(self.of, op.operands))
        if name == "cmpi" and bits_of(op.operands[0]) != 1:
            # Extending by the sign keeps the unsigned order too.
            return self.apply(build.predicate_of(op), *operands)
        if name == "xori" and operands[1] == ONE:
            return self.apply("not", operands[0])
        return self.apply(name[:-1], *operands) if name in ("andi", "ori") else None

    def _arithmetic(self, name: str, op: ir.Operation, bits: int) -> Polynomial | None:
        is_unsigned = name in (*_UNSIGNED, "shrui") or _CASTS.get(name, False)
        first, *rest = map(self.unsigned if is_unsigned else self.of, op.operands)
        if name in _CASTS:
            is_sign_of_bit = not is_unsigned and bits_of(op.operands[0]) == 1
            return -self.unsigned(op.operands[0]) if is_sign_of_bit else first
        if name in ("shli", "shrsi", "shrui"):
            if (count := rest[0].constant) is None or count not in range(min(bits, 63)):
                return None
            power = Polynomial.of(1 << count)
            division = "divui" if is_unsigned else "floordivsi"
            return first * power if name == "shli" else self.apply(division, first, power)
        return self.apply(name, first, *rest)
