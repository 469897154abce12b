"""Running a series of short loops on wide lanes once for each register of lanes.

    scf.for { vector<16xf64> ... }          scf.for { lanes 0 to 7 }   scf.for { lanes 0 to 7 }
    scf.for { vector<16xf64> ... }    =>    scf.for { lanes 8 to 15 }  scf.for { lanes 8 to 15 }

What one loop hands to the next then stays in registers, where all the lanes together would not.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from itertools import chain, product

import numpy as np
from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing, ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.indices import Sum
from enzyme_mlir.analysis.joins import LOOPS, Range
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import build, types, walk

_MAX_TRIP_COUNT = 16
_MAX_UNROLLED_OPS = 20_000
"""The size to which one series may grow, once LLVM has unrolled it."""
_WHOLE_BITS = 512
"""Lanes of up to so many bits stay together: in two registers of AVX, strips were slower."""
_ACCESSES = ("vector.load", "vector.store")
_SCALAR_LOADS = ("llvm.load", "memref.load")


@dataclass(frozen=True)
class _Loop:
    """A short loop that works on wide vectors, each lane by itself."""

    op: ir.Operation
    kind: ir.VectorType
    room: int
    """How many lanes fill a register."""
    unrolled_ops: int
    written: set[ir.Value]
    on_lanes: set[ir.Value]
    """The buffers that it accesses in vectors, each starting at a multiple of its length."""
    on_scalars: set[ir.Value]

    @staticmethod
    def of(loop: ir.Operation, target: Target) -> _Loop | None:
        trip_count = Range.of(loop).static_count() or 0
        if len(loop.results) or not 0 < trip_count <= _MAX_TRIP_COUNT:
            return None
        ops = walk.ops(walk.body(loop))[:-1]
        stores = [op for op in ops if op.name == "vector.store"]
        kind = ir.VectorType(stores[0].operands[0].type) if stores else None
        if kind is None or kind.rank != 1 or kind.scalable or not simd.is_scalar(kind.element_type):
            return None
        room = max(target.vector_bits // simd.width(kind), 1)
        is_wide = kind.shape[0] > room and kind.shape[0] * simd.width(kind) > _WHOLE_BITS
        if not is_wide or not all(_is_lanewise(op, kind) for op in ops):
            return None
        return _Loop(
            loop,
            kind,
            room,
            trip_count * len(ops) * kind.shape[0] // room,
            {op.operands[1] for op in stores},
            {list(op.operands)[-2] for op in ops if op.name in _ACCESSES},
            {op.operands[0] for op in ops if op.name in _SCALAR_LOADS},
        )


def strip_mine_lanes(module: ir.Operation, target: Target) -> None:
    loops = {op: x for op in walk.named(module, "scf.for") if (x := _Loop.of(op, target))}
    facts_of, found = cache(ModuleAliasing(Symbols(module)).of), list[list[_Loop]]()
    for block, loop in {op.block: op for op in loops}.items():
        function = walk.function_of(loop)
        if function is not None and any(x.name in LOOPS for x in walk.ancestors(loop)):
            found += _series(block, loops, facts_of(function))
    for series in found:
        (length,), room = series[0].kind.shape, series[0].room
        with build.before(series[-1].op):
            for start, member in product(range(0, length, room), series):
                _narrowed(member.op, np.arange(length)[start : start + room])
        for member in series:
            member.op.erase()


def _has_vectors(op: ir.Operation) -> bool:
    return any(isinstance(x, ir.VectorType) for x in op.results.types)


def _is_lanewise(op: ir.Operation, kind: ir.VectorType) -> bool:
    if op.name in _ACCESSES:
        vector, _, *indices = chain(op.results, op.operands)
        if vector.type != kind or len(indices) != 1 or "alignment" in op.attributes:
            return False
        terms, constant = Sum.of(indices[0])
        return not any(step % kind.shape[0] for step in (constant, *dict(terms).values()))
    vectors = [x for x in op.operands if isinstance(x.type, ir.VectorType)]
    if not _has_vectors(op):
        is_repeatable = op.name in _SCALAR_LOADS or (behaviour.is_pure(op) and not len(op.regions))
        is_scalar = all(walk.block_of(x) != op.block for x in vectors)
        return is_repeatable and is_scalar and not any(map(types.is_memref, op.results.types))
    is_elementwise = op.name.startswith(("arith.", "math.", "vector.fma")) and bool(vectors)
    is_splat = op.name == "vector.broadcast" and not vectors
    return (is_elementwise or is_splat) and ir.VectorType(op.results[0].type).shape == kind.shape


def _series(
    block: ir.Block, loops: dict[ir.Operation, _Loop], facts: Aliasing
) -> list[list[_Loop]]:
    """Return the series of a block: loops that can all wait for the last of them."""
    found: list[list[_Loop]] = [[]]
    for op in walk.ops(block):
        if op in loops:
            if not _go_together([*found[-1], loops[op]], facts):
                found.append([])
            if _go_together([*found[-1], loops[op]], facts):
                found[-1].append(loops[op])
        elif found[-1] and (
            walk.named(op, "cf.assert", *behaviour.CALLS)
            or any(facts.effects(x.op).conflicts_with(facts.effects(op)) for x in found[-1])
        ):
            found.append([])
    return [series for series in found if len(series) > 1]


def _go_together(loops: list[_Loop], facts: Aliasing) -> bool:
    """Whether a lane of these loops reads nothing that another lane writes."""
    written = {x for loop in loops for x in loop.written}
    on_lanes = {x for loop in loops for x in loop.on_lanes}
    on_scalars = {x for loop in loops for x in loop.on_scalars}
    return (
        all(loop.kind == loops[0].kind for loop in loops)
        and sum(loop.unrolled_ops for loop in loops) <= _MAX_UNROLLED_OPS
        and not any(
            facts.memory(x).may_alias(facts.memory(y))
            for x in written
            for y in on_lanes - {x} | on_scalars
        )
    )


def _narrowed(loop: ir.Operation, lanes: simd.Positions) -> None:
    """Build a copy of `loop` that works on only these lanes."""
    copy = loop.clone().operation
    for op in walk.ops(body := walk.body(copy)):
        if op.name in _ACCESSES:
            *others, index = op.operands
            with build.before(op):
                op.operands[len(others)] = build.arith("addi", index, int(lanes[0]))
        elif not _has_vectors(op):
            continue
        for position, x in enumerate(op.operands):
            if isinstance(x.type, ir.VectorType) and walk.block_of(x) != body:
                with build.before(copy):
                    op.operands[position] = simd.shuffle(x, lanes)
        for result in op.results:
            result.set_type(simd.flat_vector(len(lanes), types.element_or_self(result.type)))
