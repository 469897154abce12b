"""Building, before a counted loop of the LLVM dialect, the values that its iterations will have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.backends.cpu.llvm.control_flow import ControlFlow, Loop
from enzyme_mlir.backends.cpu.llvm.words import PREDICATES, binary, icmp, select, widened, word
from enzyme_mlir.ir import build, llvm, offsets, types, walk

_PURE = frozenset(
    f"llvm.{name}"
    for name in """add and ashr extractvalue getelementptr icmp intr.smax intr.smin intr.umax
    intr.umin lshr mlir.addressof mlir.constant mul or ptrtoint select sext shl sub trunc xor
    zext""".split()
)
_PROMISES = ("isDisjoint", "isExact", "nonNeg")
"""The others are properties, which a copy lacks anyway."""
_NEGATED = dict(zip(PREDICATES, "ne eq sge sgt sle slt uge ugt ule ult".split(), strict=True))
_SWAPPED = dict(zip(PREDICATES, "eq ne sgt sge slt sle ugt uge ult ule".split(), strict=True))
_ENDLESS = 1 << 62
"""More iterations than any object has bytes."""


class Recurrence(NamedTuple):
    """An integer or a pointer that each iteration changes by the same amount."""

    first: ir.Value
    second: ir.Value
    step: int | None
    """That amount, if it is a constant."""
    extended: tuple[Recurrence, ...] = ()
    """The wide copies of the `i32`s that it is made from. It holds while those fit an `i32`."""

    @property
    def varies(self) -> bool:
        return self.first != self.second

    def stays_below(self, offset: ir.Value, end: ir.Value, last: ir.Value) -> ir.Value:
        """Build whether `offset`, moving as this does, is below `end` up to iteration `last`."""
        step = binary("sub", _number(self.second), _number(self.first))
        rises = icmp("ult", step, word(1 << 62))
        speed = select(rises, step, binary("sub", word(0), step))
        span = _saturating_product(speed, last)
        # Where this loop is in another, usually only `offset` changes.
        least = binary("sub", offset, select(rises, word(0), span))
        return icmp("ult", least, binary("intr.usub.sat", end, span))

    def holds(self, last: ir.Value) -> list[ir.Value]:
        """Build the conditions for this to be the value, up to iteration `last`."""
        return [
            x.stays_below(binary("add", x.first, word(1 << 31)), word(1 << 32), last)
            for x in self.extended
        ]


class Recurrences:
    """Those of one loop. The insertion point must be at the end of its preheader."""

    def __init__(self, flow: ControlFlow, loop: Loop) -> None:
        self._flow, self._loop = flow, loop
        self._known: dict[ir.Value, Recurrence | None] = {}
        self._repeats = self._count()

    def runs(self, block: ir.Block) -> ir.Value | None:
        """Build how often a block runs that is in every whole iteration, if the loop is counted."""
        if self._repeats is None or not self._flow.dominates(block, self._loop.exiting):
            return self._repeats
        return binary("intr.uadd.sat", self._repeats, word(1))

    def of(self, value: ir.Value) -> Recurrence | None:
        for each in post_order([value], self._unseen_sources):
            if each not in self._known:
                self._known[each] = None  # What an induction variable grows by may not need it.
                self._known[each] = self._translate(each)
        return self._known[value]

    def _sources(self, value: ir.Value) -> list[ir.Value]:
        if (op := walk.definer(value)) is not None:
            return list(op.operands) if op.name in _PURE else []
        passed = list((self._flow.incoming(value) or {}).values())
        return passed if len(passed) == 1 else []

    def _unseen_sources(self, value: ir.Value) -> list[ir.Value]:
        is_new = value not in self._known and walk.block_of(value) in self._loop.blocks
        return self._sources(value) if is_new else []

    def _translate(self, value: ir.Value) -> Recurrence | None:
        if walk.block_of(value) not in self._loop.blocks:
            return Recurrence(value, value, 0)
        op, sources = walk.definer(value), [self._known[x] for x in self._sources(value)]
        if op is None:
            return sources[0] if sources else self._induction(value)
        operands = [x for x in sources if x is not None]
        if op.name not in _PURE or len(operands) < len(sources):
            return None
        return _apply(op, operands)

    def _induction(self, value: ir.Value) -> Recurrence | None:
        loop, passed = self._loop, self._flow.incoming(value)
        if passed is None or walk.block_of(value) != loop.header:
            return None
        update = walk.definer(self._resolved(passed[loop.latch]))
        if update is None or update.name not in ("llvm.add", "llvm.sub", "llvm.getelementptr"):
            return None
        own, *rest = update.operands
        amounts = [x for x in map(self.of, rest) if x is not None and not x.varies]
        if self._resolved(own) != value or len(amounts) < len(rest):
            return None
        first = passed[loop.preheader]
        second = _copy(update, [first, *(x.first for x in amounts)])
        if types.is_pointer(value.type):
            return Recurrence(first, second, offsets.distance(update).exact)
        step = offsets.constant_of(rest[0])
        return Recurrence(first, second, step and (-step if update.name == "llvm.sub" else step))

    def _resolved(self, value: ir.Value) -> ir.Value:
        """Look through the arguments of blocks that have one predecessor."""
        while walk.definer(value) is None and (sources := self._sources(value)):
            (value,) = sources
        return value

    def _count(self) -> ir.Value | None:
        """Build how often the loop goes back to its header."""
        branch = walk.terminator(self._loop.exiting)
        if branch.name != "llvm.cond_br":
            return None
        test, stays = walk.definer(branch.operands[0]), branch.successors[0] in self._loop.blocks
        if test is not None and test.name == "llvm.xor" and _is_true(test.operands[1]):
            test, stays = walk.definer(test.operands[0]), not stays
        if test is None or test.name != "llvm.icmp":
            return None
        predicate = PREDICATES[ir.IntegerAttr(test.attributes["predicate"]).value]
        predicate = predicate if stays else _NEGATED[predicate]
        iv, bound = map(self.of, test.operands)
        if iv is None or bound is None or iv.varies == bound.varies:
            return None
        if bound.varies:
            iv, bound, predicate = bound, iv, _SWAPPED[predicate]
        return None if iv.extended else _trip_count(iv, predicate, bound.first)


def _is_true(condition: ir.Value) -> bool:
    op = walk.definer(condition)
    return op is not None and op.attributes.get("value") == ir.BoolAttr.get(True)


def _number(value: ir.Value) -> ir.Value:
    return llvm.address(value) if types.is_pointer(value.type) else value


def _saturating_product(a: ir.Value, b: ir.Value) -> ir.Value:
    a, b, most = (build.value("llvm.zext", [x], types.integer(128)) for x in (a, b, word(-1)))
    return build.value("llvm.trunc", [binary("intr.umin", binary("mul", a, b), most)], word(0).type)


def _copy(op: ir.Operation, operands: Sequence[ir.Value]) -> ir.Value:
    """Leave out the promises of `op`: they need not hold where the loop does not get to it."""
    kept = {name: x for name, x in walk.attributes(op).items() if name not in _PROMISES}
    return build.value(op.name, operands, op.result.type, kept)


def _apply(op: ir.Operation, operands: list[Recurrence]) -> Recurrence | None:
    varying = [position for position, x in enumerate(operands) if x.varies]
    if not varying:
        same = _copy(op, [x.first for x in operands])
        return Recurrence(same, same, 0)
    name = op.name.removeprefix("llvm.")
    if isinstance(op.result.type, ir.VectorType) or not _is_linear(op, varying):
        return None
    if name in ("sext", "zext"):
        return _extended(operands[0]) if op.result.type == types.integer(64) else None
    if name == "getelementptr":
        indices = [_extended(x) if x.varies else x for x in operands[1:]]
        if None in indices:
            return None
        operands = [operands[0], *filter(None, indices)]
    sides = [x.first for x in operands], [x.second for x in operands]
    first, second = (binary("add", *x) if name == "or" else _copy(op, x) for x in sides)
    keeps_step = name in ("add", "getelementptr", "or", "sub", "trunc") and varying == [0]
    extended = tuple(dict.fromkeys(y for x in operands for y in x.extended))
    return Recurrence(first, second, operands[0].step if keeps_step else None, extended)


def _is_linear(op: ir.Operation, varying: list[int]) -> bool:
    match op.name.removeprefix("llvm."):
        case "mul":
            return len(varying) == 1
        case "shl":
            return varying == [0]
        case "xor":
            return offsets.constant_of(op.operands[1]) == -1
        case "or" | "zext":
            return "isDisjoint" in op.attributes or "nonNeg" in op.attributes
        case name:
            return name in ("add", "getelementptr", "sext", "sub", "trunc")


def _extended(index: Recurrence) -> Recurrence | None:
    """An `i32` index that wraps round leaves its object. A narrower one may be meant to."""
    wide = types.integer(64)
    if index.first.type != types.integer(32):
        return index if index.first.type == wide else None
    step = binary("sub", index.second, index.first)
    first, step = (build.value("llvm.sext", [x], wide) for x in (index.first, step))
    found = Recurrence(first, binary("add", first, step), None)
    return found._replace(extended=(*index.extended, found))


def _trip_count(iv: Recurrence, predicate: str, bound: ir.Value) -> ir.Value | None:
    """Build how many values of `iv` pass `predicate` before one fails.

    An induction variable that steps over its bound wraps round, and with these steps then runs
    `_ENDLESS`ly.
    """
    start, bound, step = _number(iv.first), _number(bound), iv.step
    if start.type not in (types.integer(32), types.integer(64)) or not step or predicate == "eq":
        return None
    size, width = abs(step), ir.IntegerType(start.type).width
    is_small = size < 1 << 16 and (size.bit_count() == 1 or width == 64)
    if not is_small or (predicate != "ne" and (predicate[1] == "l") != (step > 0)):
        return None
    # Flip bits, so that the induction variable rises and is unsigned.
    top = word((1 << width) - 1 if width < 64 else -1)
    start, bound = widened(start), widened(bound)
    for flips, bits in ((predicate[0] == "s", word(-1 << width - 1)), (step < 0, top)):
        if flips:
            start, bound = (binary("and", binary("xor", x, bits), top) for x in (start, bound))
    distance = binary("and", binary("sub", bound, start), top)
    if predicate == "ne":
        ends = icmp("eq", binary("urem", distance, word(size)), word(0))
        return select(ends, binary("udiv", distance, word(size)), word(_ENDLESS))
    is_strict = predicate[2] == "t"
    steps = binary("udiv", binary("sub", distance, word(is_strict)), word(size))
    room = binary("sub", binary("sub", top, start), binary("mul", steps, word(size)))
    count = select(icmp("ule", word(size), room), binary("add", steps, word(1)), word(_ENDLESS))
    return select(icmp("ult" if is_strict else "ule", start, bound), count, word(0))
