"""Cutting vectors that are wider than a register into pieces of one register each.

LLVM does that well only for arithmetic on 2^n elements. It takes a vector of any other length apart
into scalars wherever it passes from one block to another, and a wide shuffle into a great many
narrow ones. Here a shuffle builds nothing: it only changes which element of which piece stands for
each of its own, and whatever needs those gathers them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain, repeat

from mlir import ir

from enzyme_mlir.backends.cpu.llvm.shuffles import Elements, Shuffler, elements_of
from enzyme_mlir.codegen import simd
from enzyme_mlir.ir import build, llvm, types, walk

_SHUFFLE = "llvm.shufflevector"
_BRANCHES = ("llvm.br", "llvm.cond_br", "llvm.switch")
_ELEMENTWISE = frozenset(
    f"llvm.{name}"
    for name in """add and ashr fadd fcmp fdiv fmul fneg fpext fptosi fptrunc fsub icmp lshr mul or
    select sext shl sitofp sub trunc uitofp xor zext intr.copysign intr.fabs intr.fma intr.fmuladd
    intr.sqrt""".split()
)
_MAX_PIECES = 20_000
"""LLVM's optimiser is quicker on whole vectors, which counts in a long function."""


def _is_plain(vector: ir.Value) -> bool:
    type_ = vector.type
    return (
        isinstance(type_, ir.VectorType)
        and not type_.scalable
        and simd.is_scalar(type_.element_type)
        and simd.width(type_) in (1, 8, 16, 32, 64)
    )


def _room(vector: ir.Value) -> int:
    return simd.REGISTER_BITS // simd.width(vector.type)


def _count(value: ir.Value) -> int:
    return -(-simd.length_of(value) // _room(value)) if _is_plain(value) else 1


def _is_uneven(value: ir.Value) -> bool:
    return _count(value) > 1 and simd.length_of(value).bit_count() > 1


def _is_awkward(op: ir.Operation) -> bool:
    is_wide = op.name == _SHUFFLE and min(_count(op.result), _count(op.operands[0])) > 1
    return (is_wide and any(walk.integers(op, "mask"))) or _is_uneven(op.result)


def cut_wide_vectors(function: ir.Operation) -> None:
    """Rewrite an `llvm.func`, if it has a vector that LLVM would handle badly."""
    if not any(map(_is_awkward, walk.named(function, _SHUFFLE, "llvm.load"))):
        return
    ops = walk.nested(function)[1:]
    if any(len(op.successors) and op.name not in _BRANCHES for op in ops):
        return
    if sum(_count(x) - 1 for op in ops if op.name != _SHUFFLE for x in op.results) <= _MAX_PIECES:
        _Cutter(function).run()


class _Cutter:
    def __init__(self, function: ir.Operation) -> None:
        self._blocks = {block: walk.ops(block) for block in walk.blocks(function)}
        self._elements: dict[ir.Value, Elements] = {}
        """The vectors that have been cut. Their ops stay to the end, for any use that remains."""
        self._shuffler = Shuffler()

    def run(self) -> None:
        for block in list(self._blocks)[1:]:
            with build.at_start(block):
                for argument in filter(_is_uneven, block.arguments):
                    self._receive(argument)
        cut = []
        for ops in self._blocks.values():
            self._shuffler = Shuffler()
            for op in ops:
                with build.before(op):
                    if self._cut(op):
                        cut.append(op)
                    else:
                        self._keep(op)
        for op in reversed(cut):
            if not any(map(walk.is_used, op.results)):
                op.erase()

    def _cut(self, op: ir.Operation) -> bool:
        if op.name == _SHUFFLE and _is_plain(op.result):
            both = [*self._of(op.operands[0]), *self._of(op.operands[1])]
            self._elements[op.result] = tuple(both[max(k, 0)] for k in walk.integers(op, "mask"))
            return True
        if op.name in ("llvm.load", "llvm.store"):
            return self._access(op)
        vectors = [x for x in (*op.operands, *op.results) if isinstance(x.type, ir.VectorType)]
        if (
            op.name not in _ELEMENTWISE
            or not all(map(_is_plain, vectors))
            or all(_count(x) == 1 for x in vectors)
        ):
            return False
        room, attributes, made = min(map(_room, vectors)), walk.attributes(op), []
        pieces = {x: self._pieces(x, room) for x in vectors[:-1]}
        for k, type_ in enumerate(_piece_types(op.result, room)):
            operands = [pieces[x][k] if x in pieces else x for x in op.operands]
            made.append(build.value(op.name, operands, type_, attributes))
        self._define(op.result, made)
        return True

    def _access(self, op: ir.Operation) -> bool:
        vector, start = chain(op.results, op.operands)
        attributes, size = walk.attributes(op), simd.REGISTER_BITS // 8
        if _count(vector) == 1 or simd.width(vector.type) == 1 or "volatile_" in attributes:
            return False
        alignment = ir.IntegerAttr(attributes.get("alignment", build.i64(size))).value
        attributes["alignment"] = build.i64(math.gcd(alignment, size))
        kinds = _piece_types(vector, _room(vector))
        places = [llvm.element_pointer(start, kinds[0], [k]) for k in range(len(kinds))]
        if op.name == "llvm.load":
            self._define(vector, [*map(llvm.load, places, kinds, repeat(attributes))])
        else:
            for piece, place in zip(self._pieces(vector), places, strict=True):
                llvm.store(piece, place, attributes)
        return True

    def _keep(self, op: ir.Operation) -> None:
        """Give an op whole vectors, or a branch the pieces of each uneven one in a struct."""
        for position, operand in enumerate(op.operands):
            if op.name in _BRANCHES and _is_uneven(operand):
                op.operands[position] = llvm.aggregate(self._pieces(operand), _struct(operand))
            elif operand in self._elements:
                op.operands[position] = self._shuffler.join(self._pieces(operand))

    def _receive(self, argument: ir.Value) -> None:
        uses, count = [(x.owner, x.operand_number) for x in argument.uses], _count(argument)
        argument.set_type(_struct(argument))
        pieces = [llvm.member(argument, k) for k in range(count)]
        self._define(whole := Shuffler().join(pieces), pieces)
        for user, position in uses:
            user.operands[position] = whole

    def _define(self, vector: ir.Value, pieces: Sequence[ir.Value]) -> None:
        self._elements[vector] = tuple(chain(*map(elements_of, pieces)))

    def _of(self, vector: ir.Value) -> Elements:
        """Return the elements of `vector`, in sources of at most one register."""
        if vector in self._elements:
            return self._elements[vector]
        pieces = map(self._shuffler.pick, _chunks(elements_of(vector), _room(vector)))
        return tuple(chain(*map(elements_of, pieces)))

    def _pieces(self, vector: ir.Value, length: int | None = None) -> list[ir.Value]:
        room = _room(vector)
        return self._shuffler.gather(_chunks(self._of(vector), length or room), room)


def _chunks(elements: Elements, length: int) -> list[Elements]:
    return [elements[start : start + length] for start in range(0, len(elements), length)]


def _piece_types(vector: ir.Value, length: int) -> list[ir.Type]:
    total, element = simd.length_of(vector), types.element_or_self(vector.type)
    return [simd.flat_vector(min(length, total - k), element) for k in range(0, total, length)]


def _struct(vector: ir.Value) -> ir.Type:
    members = map(str, _piece_types(vector, _room(vector)))
    return ir.Type.parse(f"!llvm.struct<({', '.join(members)})>")
