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

from enzyme_mlir.backends.cpu.llvm.call_graph import defined_functions
from enzyme_mlir.backends.cpu.llvm.control_flow import BRANCHES
from enzyme_mlir.backends.cpu.llvm.shuffles import Elements, Shuffler, elements_of
from enzyme_mlir.backends.cpu.llvm.words import struct
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import build, llvm, types, walk

_SHUFFLE = "llvm.shufflevector"
ELEMENTWISE = frozenset(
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


def cut_wide_vectors(module: ir.Operation, target: Target) -> None:
    """Rewrite each function that has a vector which LLVM would handle badly.

    llvm.fadd %a, %b : vector<12xf64>   =>   llvm.fadd %a0, %b0 : vector<8xf64>
                                             llvm.fadd %a1, %b1 : vector<4xf64>
    """
    for function in defined_functions(module):
        if (cutter := _Cutter(function, target.vector_bits)).pays():
            cutter.run()


class _Cutter:
    def __init__(self, function: ir.Operation, register_bits: int) -> None:
        self._function, self._bits = function, register_bits
        self._elements: dict[ir.Value, Elements] = {}
        """The vectors that have been cut. Their ops stay to the end, for any use that remains."""
        self._shuffler = Shuffler()
        self._joined: dict[ir.Value, ir.Value] = {}
        """Those that have been put together again in the current block."""

    def pays(self) -> bool:
        if not any(map(self._is_awkward, walk.named(self._function, _SHUFFLE, "llvm.load"))):
            return False
        ops = walk.nested(self._function)[1:]
        if any(len(op.successors) and op.name not in BRANCHES for op in ops):
            return False
        made = (x for op in ops if op.name != _SHUFFLE for x in op.results)
        return sum(self._count(x) - 1 for x in made) <= _MAX_PIECES

    def run(self) -> None:
        blocks = {block: walk.ops(block) for block in walk.blocks(self._function)}
        for block in list(blocks)[1:]:
            with build.at_start(block):
                for argument in filter(self._is_uneven, block.arguments):
                    self._receive(argument)
        cut = []
        for ops in blocks.values():
            self._shuffler, self._joined = Shuffler(), {}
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
        values = (*op.operands, *op.results) if op.name in ELEMENTWISE else ()
        vectors = [x for x in values if isinstance(x.type, ir.VectorType)]
        if not all(map(_is_plain, vectors)) or all(self._count(x) == 1 for x in vectors):
            return False
        room, attributes, made = min(map(self._room, vectors)), walk.attributes(op), []
        pieces = {x: self._pieces(x, room) for x in vectors[:-1]}
        for k, type_ in enumerate(_piece_types(op.result, room)):
            operands = [pieces[x][k] if x in pieces else x for x in op.operands]
            made.append(build.value(op.name, operands, type_, attributes))
        self._define(op.result, made)
        return True

    def _access(self, op: ir.Operation) -> bool:
        vector, start = chain(op.results, op.operands)
        attributes, size = walk.attributes(op), self._bits // 8
        if self._count(vector) == 1 or simd.width(vector.type) == 1 or "volatile_" in attributes:
            return False
        alignment = ir.IntegerAttr(attributes.get("alignment", build.i64(size))).value
        attributes["alignment"] = build.i64(math.gcd(alignment, size))
        kinds = _piece_types(vector, self._room(vector))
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
            if op.name in BRANCHES and self._is_uneven(operand):
                op.operands[position] = llvm.aggregate(self._pieces(operand), self._struct(operand))
            elif operand in self._elements:
                if operand not in self._joined:
                    self._joined[operand] = self._shuffler.join(self._pieces(operand))
                op.operands[position] = self._joined[operand]

    def _receive(self, argument: ir.Value) -> None:
        uses, count = [(x.owner, x.operand_number) for x in argument.uses], self._count(argument)
        argument.set_type(self._struct(argument))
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
        pieces = map(self._shuffler.pick, _chunks(elements_of(vector), self._room(vector)))
        return tuple(chain(*map(elements_of, pieces)))

    def _pieces(self, vector: ir.Value, length: int | None = None) -> list[ir.Value]:
        room = self._room(vector)
        return self._shuffler.gather(_chunks(self._of(vector), length or room), room)

    def _room(self, vector: ir.Value) -> int:
        return self._bits // simd.width(vector.type)

    def _count(self, value: ir.Value) -> int:
        return -(-simd.length_of(value) // self._room(value)) if _is_plain(value) else 1

    def _is_uneven(self, value: ir.Value) -> bool:
        return self._count(value) > 1 and simd.length_of(value).bit_count() > 1

    def _is_awkward(self, op: ir.Operation) -> bool:
        is_wide = (
            op.name == _SHUFFLE and min(self._count(op.result), self._count(op.operands[0])) > 1
        )
        return (is_wide and any(walk.integers(op, "mask"))) or self._is_uneven(op.result)

    def _struct(self, vector: ir.Value) -> ir.Type:
        return struct(_piece_types(vector, self._room(vector)))


def _chunks(elements: Elements, length: int) -> list[Elements]:
    return [elements[start : start + length] for start in range(0, len(elements), length)]


def _piece_types(vector: ir.Value, length: int) -> list[ir.Type]:
    total, element = simd.length_of(vector), types.element_or_self(vector.type)
    return [simd.flat_vector(min(length, total - k), element) for k in range(0, total, length)]
