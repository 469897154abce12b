"""Running all the iterations of a short static loop at once, one in each lane of a vector.

    scf.for %i = 0 to 8                          %x = vector.load %m[0] : vector<8xf64>
      %a = memref.load %m[(%i + 1) % 8]    =>    %a = vector.shuffle %x [1, 2, 3, 4, 5, 6, 7, 0]
      memref.store %a * %a, %out[%i]             vector.store %a * %a, %out[0]

LLVM unrolls such a loop, and seldom finds these vectors again in the scalars. What cannot go along,
such as the lanes of a tangent, stays in the loop.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import permutations

import numpy as np
from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.dependences import Dependences
from enzyme_mlir.analysis.indices import Element
from enzyme_mlir.analysis.joins import LOOPS, Range
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.simd import Positions
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import build, llvm, remarks, symbols, types, walk
from enzyme_mlir.ir.loops import ROW, is_kept_as_built

_MAX_REGISTERS = 8
"""The iterations of a short loop fill from one register of doubles to this many."""
_MAX_OPS = 200
_MAX_INDEX = 1 << 31
_EXACT_MATH = frozenset({"math.absf", "math.fma", "math.sqrt"})
_Evaluate = Callable[..., Positions]
_SIGNED: dict[str, _Evaluate] = {
    "arith.addi": operator.add,
    "arith.andi": operator.and_,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.muli": operator.mul,
    "arith.select": np.where,
    "arith.subi": operator.sub,
}
_DIVISIONS: dict[str, _Evaluate] = {
    **dict.fromkeys(["arith.divsi", "arith.divui"], operator.floordiv),
    **dict.fromkeys(["arith.remsi", "arith.remui"], operator.mod),
}


def vectorize_short_loops(module: ir.Operation, target: Target) -> None:
    loops: dict[ir.Operation, list[ir.Operation]] = {}
    trip_counts = range(target.lanes(8), _MAX_REGISTERS * target.lanes(8) + 1)
    for loop in (x for x in walk.named(module, "scf.for") if _is_short(x, trip_counts)):
        if not is_kept_as_built(loop) and (function := walk.function_of(loop)) is not None:
            loops.setdefault(function, []).append(loop)
    if not loops:
        return
    aliasing, plans = ModuleAliasing(Symbols(module)), list[_Plan]()
    for function, positions in _distinct_arguments(list(loops), aliasing).items():
        facts = aliasing.of(function)
        for memory in facts.memories():
            if memory.arguments and positions.issuperset(memory.arguments) and not memory.foreign:
                memory.shared = False
        dependences = Dependences(facts)
        plans += [_Plan(loop, dependences) for loop in loops[function]]
    for plan in plans:
        if any(op.name == "memref.store" for op in plan.packed):
            with build.before(plan.loop):
                plan.build()
            remarks.on_loop(plan.loop, f"vectorized all {plan.count} iterations at once")


def _is_short(loop: ir.Operation, trip_counts: range) -> bool:
    """Whether `loop` is short, and runs to its end without library math, calls or loops."""
    counts = range(2, trip_counts.stop) if ROW in loop.attributes else trip_counts
    if len(loop.results) or Range.of(loop).static_count() not in counts:
        return False
    names = [op.name for op in walk.nested(loop)[1:]]
    return (
        "memref.store" in names
        and len(names) <= _MAX_OPS
        and _EXACT_MATH.issuperset(name for name in names if name.startswith("math."))
        and {"cf.assert", *LOOPS, *behaviour.CALLS}.isdisjoint(names)
    )


def _distinct_arguments(
    functions: Sequence[ir.Operation], aliasing: ModuleAliasing
) -> dict[ir.Operation, set[int]]:
    """Return the positions of the buffers that overlap no other in any call of each function."""
    uses = symbols.references(aliasing.symbols.module)
    calls = {f: uses.get(walk.symbol_name(f), []) for f in functions if not symbols.is_public(f)}
    calls = {f: x for f, x in calls.items() if x and all(op.name == "func.call" for op in x)}
    distinct = aliasing.distinct_operands([call for group in calls.values() for call in group])
    return {
        f: set.intersection(*(set(distinct[call]) for call in calls[f])) if f in calls else set()
        for f in functions
    }


def _evaluate(op: ir.Operation, operands: Sequence[Positions]) -> Positions | None:
    """Return the indices or conditions that `op` gives in each iteration, if it is plain to see."""
    if op.name == "arith.cmpi":
        predicate = build.predicate_of(op)
        is_as_signed = not predicate.startswith("u") or np.min(operands) >= 0
        compare: _Evaluate = getattr(operator, predicate[-2:])
        return compare(*operands) if op.operands[0].type == types.index() and is_as_signed else None
    if op.name in _DIVISIONS and operands[0].min() >= 0 and operands[1].min() > 0:
        return _DIVISIONS[op.name](*operands)
    is_plain = op.name in _SIGNED and op.result.type == types.index()
    return _SIGNED[op.name](*operands) if is_plain else None


class _Plan:
    """The ops of one loop that can run on vectors before it."""

    def __init__(self, loop: ir.Operation, facts: Dependences) -> None:
        self.loop, self._ops = loop, walk.ops(walk.body(loop))[:-1]
        self._function = facts.aliasing.function
        self._depends = cache(partial(facts.depends, loop=loop))
        facts.allow()
        iv = walk.body(loop).arguments[0]
        self._inside = {iv, *(result for op in self._ops for result in op.results)}
        self._indices: dict[ir.Value, Positions] = {}
        lower, upper, step = (walk.constant_int(x) or 0 for x in loop.operands)
        self.count = len(ivs := np.arange(lower, upper, step))
        self._note(iv, ivs if iv.type == types.index() else None)
        for op in self._ops:
            operands = [x for x in map(self._known, op.operands) if x is not None]
            if len(op.results) == 1 and len(operands) == len(op.operands) > 0:
                self._note(op.result, _evaluate(op, operands))
        self.packed = [op for op in self._ops if self._has_vector_form(op)]
        while stuck := self._stuck():
            self.packed = [op for op in self.packed if op not in stuck]

    def _note(self, value: ir.Value, numbers: Positions | None) -> None:
        if numbers is not None and numbers.min() > -_MAX_INDEX and numbers.max() < _MAX_INDEX:
            self._indices[value] = numbers

    def _known(self, value: ir.Value) -> Positions | None:
        if value.type == types.index() and (number := walk.constant_int(value)) is not None:
            self._note(value, np.full(self.count, number))
        return self._indices.get(value)

    def _places(self, access: ir.Operation) -> Positions:
        return self._indices[list(access.operands)[-1]]

    def _has_vector_form(self, op: ir.Operation) -> bool:
        if (element := Element.of(op)) is None:
            is_arithmetic = op.name.startswith("arith.") or op.name in _EXACT_MATH
            is_scalar = all(simd.is_scalar(x.type) for x in (*op.operands, *op.results))
            return is_arithmetic and is_scalar and behaviour.is_speculatable(op)
        if (
            not element.indices
            or (places := self._known(element.indices[-1])) is None
            or not self._inside.isdisjoint([element.buffer, *element.indices[:-1]])
            or not simd.has_packed_rows(element.buffer.type)
        ):
            return False
        span = int(np.ptp(places)) + 1
        if op.name == "memref.load":
            return span <= 2 * self.count
        return span == len(set(places)) == self.count

    def _stuck(self) -> set[ir.Operation]:
        """Return the packed ops that need a value of the loop, or may not change their order."""
        packed = set(self.packed)
        late = self._inside - {x for op in packed for x in op.results} - set(self._indices)
        stuck = {op for op in packed if not late.isdisjoint(op.operands)}
        accesses = enumerate(op for op in self._ops if not behaviour.is_pure(op))
        for (i, source), (j, sink) in permutations(accesses, 2):
            # All iterations of a packed op run before the loop, and before the later packed ops.
            if sink in packed and (j < i or source not in packed) and self._depends(source, sink):
                stuck |= packed & {source, sink}
        return stuck

    def build(self) -> None:
        vectors: dict[ir.Value, ir.Value] = {}

        def vector(x: ir.Value) -> ir.Value:
            if x not in self._inside:
                return simd.splat(x, self.count)
            return vectors[x] if x in vectors else simd.index_vector(self._indices[x])

        for op in self.packed:
            with op.location:
                vectors.update(zip(op.results, self._on_vectors(op, vector), strict=True))
        for op in reversed(self.packed):
            for result in filter(walk.is_used, op.results):
                if len(op.operands) and result not in self._indices:
                    self._hand_over(result, vectors[result])
            if not any(map(walk.is_used, op.results)):
                op.erase()

    def _on_vectors(
        self, op: ir.Operation, vector: Callable[[ir.Value], ir.Value]
    ) -> list[ir.Value]:
        if (element := Element.of(op)) is None:
            return simd.widen(op, list(map(vector, op.operands)), self.count)
        places = self._places(op)
        corner = [*element.indices[:-1], build.index(int(places.min()))]
        if op.name == "memref.store":
            in_order = simd.shuffle(vector(op.operands[0]), np.argsort(places))
            simd.store(in_order, element.buffer, corner)
            return []
        window = simd.load(element.buffer, corner, int(np.ptp(places)) + 1)
        return [simd.shuffle(window, places - places.min())]

    def _hand_over(self, scalar: ir.Value, vector: ir.Value) -> None:
        """Give what stays in the loop its lane of `vector`."""
        with build.after_definition(scalar):
            iteration = Range.of(self.loop).iteration(walk.body(self.loop).arguments[0])
            is_spread = all(user.name == "vector.broadcast" for user in walk.users(scalar))
            if is_spread and isinstance(scalar.type, (ir.F32Type, ir.F64Type)):
                lane = self._through_memory(vector, iteration)
            else:
                lane = simd.element(vector, iteration)
        scalar.replace_all_uses_with(lane)

    def _through_memory(self, vector: ir.Value, iteration: ir.Value) -> ir.Value:
        """A load broadcasts for free. It is volatile, or LLVM would make shuffles of it again."""
        with build.at_start(walk.body(self._function)):
            slot = llvm.alloca(vector.type)
        with build.before(self.loop):
            llvm.store(vector, slot)
        element = types.element_or_self(vector.type)
        position = build.cast_integer(iteration, types.integer(64))
        place = llvm.element_pointer(slot, element, [position])
        return llvm.load(place, element, {"volatile_": ir.UnitAttr.get()})
