"""Partial vectorization: the part of a loop that can run on vectors does so, ahead of the rest.

    for i                               for s step 8
      %t = a[i] / b[i]                    %t = a[s:s+8] / b[s:s+8];  c[s:s+8] = terms[:] = %t
      c[i] = %t                  =>       for i = s to s + 8
      dc[i] = da[i] * %t                    dc[i] = da[i] * terms[i - s];  %sum += terms[i - s]
      %sum += %t

LLVM vectorizes all of a loop or none. So lanes, a sum in order or a recurrence would keep the rest
scalar too: the whole primal of a wide tangent, or the divisions in a sum of forces. The last few
iterations compute their terms one by one, and share the loop of the rest, which LLVM compiles once.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Effects
from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.dependences import Dependences, by_function
from enzyme_mlir.analysis.indices import Element, Sum, is_inside, is_invariant
from enzyme_mlir.analysis.loop_candidates import SCALAR_ACCESSES, row_loops
from enzyme_mlir.analysis.reductions import terms_of_sum
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.maths import elementary
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import buffers, build, remarks, rewrite, types, walk
from enzyme_mlir.ir.loops import is_minor, keep_as_built, keep_rolled

_MAX_OPS = 400
_MIN_ITERATIONS = 65
"""A shorter loop may fit in registers as a whole."""
_OBSTACLES = (*behaviour.CALLS, *behaviour.ALLOCATIONS, "cf.assert")
_WORTHWHILE = 0.85
_PLAIN = ("arith.", "math.absf", "math.copysign", "math.fma")
_DIVIDING = ("arith.divf", "math.sqrt", "math.rsqrt")
_CYCLES = dict.fromkeys(_DIVIDING, 9) | {f"math.{name}": 30 for name in elementary.NAMES}
"""How long a scalar op holds up others, against 1 for a plain one."""


def vectorize_partially(module: ir.Operation, target: Target) -> None:
    for facts, loops in by_function(filter(_may_gain, row_loops(module, _MIN_ITERATIONS))):
        for split in [x for loop in loops if (x := _plan(loop, facts, target))]:
            split.install(target.lanes(8))


def _may_gain(loop: ir.Operation) -> bool:
    """Whether a loop has lanes or costly ops, and nothing in it can fail."""
    ops = walk.ops(walk.body(loop))
    return (
        len(ops) <= _MAX_OPS
        and any(op.name in _CYCLES or op.name == "enzyme.read" for op in ops)
        and not is_minor(loop)
        and not walk.named(loop, *_OBSTACLES)
        and not any(map(behaviour.may_fault, ops))
    )


def _plan(loop: ir.Operation, facts: Dependences, target: Target) -> _Split | None:
    block, effects = walk.body(loop), facts.aliasing.effects
    ops = walk.ops(block)[:-1]
    accesses = [op for op in ops if not behaviour.is_pure(op)]
    unfit = [op for op in ops if not _has_vector_form(op, loop)]
    written = {x for op in accesses if op not in unfit for x in effects(op).writes}
    carried = [walk.holder(op, block) for x in facts.carried(loop, written) for op in x.ops]
    in_order = any(terms_of_sum(loop, k) is None for k in range(len(loop.results)))
    if not (unfit or carried or in_order):
        return None

    def users(values: Iterable[ir.Value]) -> list[ir.Operation]:
        return [walk.holder(user, block) for x in values for user in walk.users(x)]

    @cache
    def rivals(own: Effects) -> list[ir.Operation]:
        return [x for x in accesses if own.conflicts_with(effects(x))]

    def followers(op: ir.Operation) -> list[ir.Operation]:
        return users(op.results) + (rivals(effects(op)) if op in accesses else [])

    def is_repeatable(op: ir.Operation) -> bool:
        if op.name == "memref.load":
            return not effects(op).conflicts_with(effects(loop))
        return not _is_float(op.results[0]) or is_invariant(op.results[0], loop)

    def needs(op: ir.Operation) -> list[ir.Operation]:
        return _sources(op, block) if op in serial or is_repeatable(op) else []

    seeds = [*unfit, *carried, *users(list(block.arguments)[1:]), walk.terminator(block)]
    serial = set(post_order(seeds, followers))
    needed = set(post_order(serial, needs))
    terms = [op for op in ops if op in needed and op not in serial and not is_repeatable(op)]
    stores = [op for op in accesses if op not in serial and op.name == "memref.store"]
    ahead = set(post_order([*terms, *stores], lambda x: _sources(x, block)))
    behind = needed.intersection(ops).difference(terms)
    costs = {op: _cost(op, loop, target) for op in ops}
    cost = sum(costs[op] / _gain(op, target) for op in ahead) + len(terms)
    cost += sum(costs[op] for op in behind)
    if not ahead or cost >= _WORTHWHILE * sum(costs.values()):
        return None
    return _Split(loop, [op for op in ops if op in ahead], [op.result for op in terms])


def _sources(op: ir.Operation, block: ir.Block) -> list[ir.Operation]:
    values = walk.inputs(op)
    return [x for x in map(walk.definer, values) if x is not None and x.block == block]


def _is_float(value: ir.Value) -> bool:
    return isinstance(types.element(value.type), (ir.F32Type, ir.F64Type))


def _direction(element: Element, loop: ir.Operation) -> int | None:
    """Return 1 or -1 for an access that goes along a row, and 0 for one that stays."""
    buffer, indices = element
    if not all(is_invariant(x, loop) for x in (buffer, *indices[:-1])):
        return None
    terms = (term for index in indices[-1:] for term in Sum.of(index).terms)
    moving = [term for term in terms if not is_invariant(term[0], loop)]
    if not moving:
        return 0
    is_dense = types.is_strided(buffer.type) and simd.has_packed_rows(buffer.type)
    iv = walk.body(loop).arguments[0]
    return next((x for x in (1, -1) if is_dense and moving == [(iv, x)]), None)


def _has_vector_form(op: ir.Operation, loop: ir.Operation) -> bool:
    if op.name in SCALAR_ACCESSES and (element := Element.of(op)):
        allowed = (1, -1, 0) if op.name == "memref.load" else (1, -1)
        return _is_float(element.buffer) and _direction(element, loop) in allowed
    return (op.name.startswith(_PLAIN) or op.name in _CYCLES) and all(
        simd.is_scalar(x.type) and _is_float(x) == isinstance(x.type, ir.FloatType)
        for x in (*op.operands, *op.results)
    )


def _cost(op: ir.Operation, loop: ir.Operation, target: Target) -> int:
    """That of indices, and of a load that a broadcast can do, is left out."""
    numbers = (x for x in (*op.results, *op.operands) if not types.is_memref(x.type))
    values = list(filter(_is_float, numbers))
    if not values or op.name == "tensor.splat" or any(is_invariant(x, loop) for x in op.results):
        return 0
    registers = math.ceil(abs(math.prod(types.shape(values[0].type))) / target.lanes(8))
    return registers * _CYCLES.get(op.name, 1)


def _gain(op: ir.Operation, target: Target) -> int:
    """A divider takes a vector of any width only twice as fast as its elements."""
    return 2 if op.name in _DIVIDING else target.lanes(8)


@dataclass(frozen=True)
class _Split:
    loop: ir.Operation
    ahead: Sequence[ir.Operation]
    """The ops that are to run on vectors, in order."""
    terms: Sequence[ir.Value]
    """What the others need of them."""

    def install(self, length: int) -> None:
        loop, (iv, *carried) = self.loop, walk.body(self.loop).arguments
        lower, upper, _, *inits = loop.operands
        remarks.on_loop(loop, f"vectorized by {length}, but for its lanes and recurrences")

        def strip(done: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
            start = build.arith("addi", lower, done)
            size = build.arith("minsi", build.arith("subi", count, done), length)
            is_whole = build.cmpi("eq", size, length)
            build.if_else(is_whole, partial(whole, start), partial(last, start, size))
            keep_rolled(rest := build.for_loop(0, size, carries, partial(iteration, start)))
            return list(rest.results)

        def whole(start: ir.Value) -> list[ir.Value]:
            vectors = self._on_vectors(start, length)
            for term, slot in slots.items():
                simd.store(vectors[term], slot, [0])
            return []

        def last(start: ir.Value, size: ir.Value) -> list[ir.Value]:
            def ahead(lane: ir.Value) -> None:
                values = {iv: build.arith("addi", start, lane)}
                for op in self.ahead:
                    rewrite.clone(op, values)
                for term, slot in slots.items():
                    buffers.store(values[term], slot, [lane])

            keep_as_built(build.each(0, size, 1, ahead))
            return []

        def iteration(start: ir.Value, lane: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
            values = {term: buffers.load(slot, [lane]) for term, slot in slots.items()}
            values.update(
                zip([iv, *carried], [build.arith("addi", start, lane), *carries], strict=True)
            )
            *ops, end = walk.ops(walk.body(loop))
            for op in ops:
                if op not in self.ahead or (len(op.results) and op.results[0] not in slots):
                    rewrite.clone(op, values)
            return [values.get(x, x) for x in end.operands]

        with build.before(loop):
            slots = {x: buffers.allocate([length], x.type, "memref.alloca") for x in self.terms}
            count = build.arith("subi", build.arith("maxsi", upper, lower), lower)
            strips = build.for_loop(0, count, inits, strip, length)
        rewrite.replace(loop, list(strips.results))

    def _on_vectors(self, start: ir.Value, length: int) -> rewrite.ValueMap:
        """Build the ops `ahead` for so many iterations from `start`. What is unused goes later."""
        iv = walk.body(self.loop).arguments[0]
        first: rewrite.ValueMap = {iv: start}
        wide: rewrite.ValueMap = {iv: simd.ramp(start, length)}

        def vector(value: ir.Value) -> ir.Value:
            return wide[value] if value in wide else simd.splat(first.get(value, value), length)

        for op in self.ahead:
            element = Element.of(op)
            if element is not None and (direction := _direction(element, self.loop)):
                *leading, last = (first.get(x, x) for x in element.indices)
                indices = [*leading, build.add(last, min(direction, 0) * (length - 1))]
                order = np.arange(length)[::direction]
                if op.name == "memref.load":
                    loaded = simd.load(element.buffer, indices, length)
                    wide[op.result] = simd.shuffle(loaded, order)
                else:
                    simd.store(simd.shuffle(vector(op.operands[0]), order), element.buffer, indices)
                continue
            if all(x in first or not is_inside(x, self.loop) for x in op.operands):
                rewrite.clone(op, first)
            if element is None and any(x in wide for x in op.operands):
                results = simd.widen(op, list(map(vector, op.operands)), length)
                wide.update(zip(op.results, results, strict=True))
        return {term: vector(term) for term in self.terms}
