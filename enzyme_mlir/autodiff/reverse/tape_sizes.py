"""Estimates the bytes that finished code will tape, before that code runs.

    scf.for %t = 0 to %steps {                   %bytes = 8.0 * %steps * %n
      scf.for %i = 0 to %n {            ==>
        enzyme.push %stack, %x : f64 } }

An extent or a trip count that varies is taken from the middle iteration of the loops around it. One
that only the run itself would tell is asked of `trip_counts`, or else guessed. Sizes are floats, so
no product wraps round.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce

from mlir import ir

from enzyme_mlir.analysis import behaviour, shapes
from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.analysis.indices import Sum
from enzyme_mlir.analysis.joins import LOOPS, Range, controls
from enzyme_mlir.autodiff.reverse import trip_counts
from enzyme_mlir.autodiff.reverse.costs import UNKNOWN_COUNT
from enzyme_mlir.ir import build, types, walk
from enzyme_mlir.ir.addresses import element_bytes

Size = float | ir.Value
"""A number where it is static or guessed, and an `f64` otherwise."""

_TAPE = "tape"
_MAX_CALLS = 256
"""Further calls are not looked into, so that the time stays linear."""


@contextmanager
def noting_tapes(function: ir.Operation) -> Iterator[None]:
    """Take what is allocated meanwhile for tapes. Locations say so, since rewrites keep those."""
    others = set(walk.named(function, "memref.alloc"))
    yield
    for op in walk.named(function, "memref.alloc"):
        if op not in others:
            op.location = ir.Location.name(_TAPE, op.location)


def is_tape(op: ir.Operation) -> bool:
    return op.name == "memref.alloc" and op.location.is_a_name() and op.location.name_str == _TAPE


def real(size: Size) -> ir.Value:
    return size if isinstance(size, ir.Value) else build.constant(size, ir.F64Type.get())


def as_size(count: ir.Value) -> ir.Value:
    return build.value(
        "arith.uitofp", [build.cast_integer(count, types.integer(64))], ir.F64Type.get()
    )


def as_count(size: Size, least: int = 1) -> ir.Value:
    """Round down to an index."""
    bounded = combine("minnumf", combine("maxnumf", size, least), 2.0**60)
    whole = build.value("arith.fptoui", [bounded], types.integer(64))
    return build.cast_integer(whole, types.index())


def combine(name: str, a: Size, b: Size) -> ir.Value:
    return build.value(f"arith.{name}", [real(a), real(b)])


def total(sizes: Iterable[Size]) -> Size:
    return _fold(sizes, "addf", 0.0, lambda a, b: a + b)


def product(*sizes: Size) -> Size:
    return _fold(sizes, "mulf", 1.0, lambda a, b: a * b)


def _share(size: Size, among: Size) -> Size:
    if isinstance(among, ir.Value):
        return combine("divf", size, combine("maxnumf", among, 1))
    return product(size, 1 / (among or 1))


def _fold(
    sizes: Iterable[Size], name: str, unit: float, apply: Callable[[float, float], float]
) -> Size:
    every = list(sizes)
    static = reduce(apply, [x for x in every if not isinstance(x, ir.Value)], unit)
    terms: list[Size] = [x for x in every if isinstance(x, ir.Value)]
    if not terms or static != unit:
        terms.append(static)
    return reduce(lambda a, b: combine(name, a, b), terms)


class Estimate:
    """Builds sizes at the insertion point, from the values of a function that are `given` there.

    If nothing is given, nothing is built, and every size is a number.
    """

    def __init__(
        self,
        symbols: Symbols,
        given: Mapping[ir.Value, ir.Value] | None = None,
        guess: float = UNKNOWN_COUNT,
        passed: Mapping[ir.Value, ir.Value] | None = None,
    ) -> None:
        self._symbols, self._guess, self._builds = symbols, float(guess), given is not None
        self._numbers: dict[ir.Value, ir.Value | None] = dict(given or {})
        self._counts: dict[ir.Operation, Size] = {}
        self._passed = dict(passed or {})
        """For the arguments of the callees that are being looked into, their operands."""
        self._callees: list[ir.Operation] = []
        self._calls = 0
        self.missed: list[ir.Value] = []
        """The values that would have been of use, and that only the run itself computes."""
        self.has_guessed = False

    def within(self, op: ir.Operation) -> Size:
        """Return what one run of the regions of `op` tapes, as for one iteration of a loop."""
        return total(self._parts(op, op))

    def of_op(self, op: ir.Operation) -> Size:
        """Return what one run of `op` tapes, with its part of the tapes allocated before it."""
        return total(self._parts(op, op.parent))

    def of_value(self, value: ir.Value) -> Size:
        """Return the bytes of a number, or of all the elements of a tensor or buffer."""
        sizes: list[Size] = [element_bytes(types.element(value.type))]
        for axis in range(len(types.shape(value.type))):
            sizes.append(self._length(value, axis) or self._guessed())
        return product(*sizes)

    def _guessed(self) -> float:
        self.has_guessed = True
        return self._guess

    def _length(self, shaped: ir.Value, axis: int) -> Size | None:
        extent = self._extent(shaped, axis)
        return as_size(extent) if isinstance(extent, ir.Value) else extent

    def _parts(self, op: ir.Operation, top: ir.Operation | None) -> Iterator[Size]:
        """Pushes pile up in the loops inside `top`, which free the tapes that they allocate."""
        pushed: dict[ir.Block, list[Size]] = {}
        stores: dict[ir.Operation, ir.Operation] = {}
        for inner in walk.named(op, "enzyme.push", "func.call", *behaviour.STORES):
            if inner.name == "enzyme.push":
                entry = inner.operands[1]
                size = element_bytes(entry.type) if types.is_handle(entry.type) else None
                pushed.setdefault(inner.block, []).append(size or self.of_value(entry))
            elif inner.name != "func.call":
                if (source := walk.definer(behaviour.viewed(inner.operands[1]))) is not None:
                    stores[source] = inner
            elif any(types.is_stack(x.type) for x in inner.operands):
                pushed.setdefault(inner.block, []).extend(self._of_call(inner))
            else:
                yield from self._of_call(inner)
        for block, sizes in pushed.items():
            yield product(total(sizes), self._runs(walk.terminator(block), top))
        for tape, store in stores.items():
            if is_tape(tape) and not _is_staging(tape):
                yield self._of_tape(tape, store, op)

    def _of_tape(self, tape: ir.Operation, store: ir.Operation, op: ir.Operation) -> Size:
        """Return the part of an indexed tape that one run of `op` fills."""
        if any(x is not None and x.name in LOOPS for x in map(walk.definer, tape.operands)):
            # A loop has counted its entries, and `store` writes each once.
            size = product(self.of_value(store.operands[0]), self._runs(store, tape.parent))
        else:
            size = self.of_value(tape.result)
        return _share(size, 1 if op in walk.ancestors(tape) else self._runs(op, tape.parent))

    def _of_call(self, call: ir.Operation) -> list[Size]:
        callee, self._calls = self._symbols.definition(call), self._calls + 1
        if callee is None or callee in self._callees or self._calls > _MAX_CALLS:
            return []
        outside = self._numbers, self._counts, self._passed, self._callees
        self._numbers, self._counts = dict(self._numbers), {}
        self._passed = self._passed | dict(zip(walk.body(callee).arguments, call.operands))  # noqa: B905
        self._callees = [*self._callees, callee]
        sizes = list(self._parts(callee, callee))
        self._numbers, self._counts, self._passed, self._callees = outside
        return sizes

    def _runs(self, op: ir.Operation, top: ir.Operation | None) -> Size:
        return product(*(self._count(x) for x in walk.around(op, top) if x.name in LOOPS))

    def _count(self, loop: ir.Operation) -> Size:
        if loop not in self._counts:
            count = None
            if loop.name == "scf.for":
                count = self._count_of_for(loop)
            elif loop.name == "scf.while":
                count = self._count_of_while(loop)
            self._counts[loop] = self._guessed() if count is None else count
        return self._counts[loop]

    def _count_of_while(self, loop: ir.Operation) -> Size | None:
        if (counter := trip_counts.counter_of(loop)) is None:
            return None
        first, end, step = counter
        span = self._between(first, end) if step > 0 else self._between(end, first)
        return None if span is None else _share(span, abs(step))

    def _count_of_for(self, loop: ir.Operation) -> Size | None:
        lower, upper, step = controls(loop)
        count = self._between(lower, upper, step, Range.of(loop).unsigned)
        if count is not None or not self._builds:
            return count
        rows = trip_counts.loop_over_rows(loop)
        if rows is None and walk.constant_int(lower) is None:
            return None
        lengths = (self._length(*x) for x in trip_counts.walked_axes(loop))
        if (length := next((x for x in lengths if x is not None), None)) is None:
            return None
        return length if rows is None else _share(length, self._count(rows))

    def _between(
        self, lower: ir.Value, upper: ir.Value, step: ir.Value | None = None, unsigned: bool = False
    ) -> Size | None:
        span = Sum.of(upper).plus(Sum.of(lower), -1)
        stride = 1 if step is None else walk.constant_int(step)
        if not span.terms and stride:
            return max(-(-span.constant // stride), 0)
        first, end = self.number(lower), self.number(upper)
        if first is None or end is None:
            return None
        if (each := build.constant(1, first.type) if step is None else self.number(step)) is None:
            return None
        iterations = Range(first, end, build.arith("maxsi", each, 1), unsigned)
        return as_size(build.index(iterations.count()))

    def _extent(self, shaped: ir.Value, axis: int) -> build.Extent | None:
        """A carry is taken to keep the shape with which it starts."""
        while (extent := types.shape(shaped.type)[axis]) == types.DYNAMIC:
            source = walk.definer(shaped)
            if (here := self._numbers.get(shaped)) is not None:
                return build.dim(here, axis)
            if isinstance(given := shapes.given_extent(shaped, axis), tuple):
                shaped, axis = given
            elif given is not None:
                return given if isinstance(given, int) else self.number(given)
            elif shaped in self._passed:
                shaped = self._passed[shaped]
            elif source is not None and source.name == "enzyme.read":
                shaped = source.operands[0]
            elif (alike := shapes.same_shape_as(shaped)) and not types.is_unranked(alike[0].type):
                shaped = alike[0]
            else:
                self.missed.append(shaped)
                return None
        return extent

    def number(self, value: ir.Value) -> ir.Value | None:
        """Build `value` here, if arithmetic alone leads to it."""
        for each in post_order([value], self._ingredients) if self._builds else ():
            if each not in self._numbers:
                self._numbers[each] = self._compute(each)
        return self._numbers.get(value)

    def _ingredients(self, value: ir.Value) -> Sequence[ir.Value]:
        op, block = walk.definer(value), walk.block_of(value)
        if value in self._numbers:
            return []
        if value in self._passed:
            return [self._passed[value]]
        if op is None and block.owner.name == "scf.for" and value == block.arguments[0]:
            return controls(block.owner.operation)[:2]
        return list(op.operands) if op is not None and _is_arithmetic(op) else []

    def _compute(self, value: ir.Value) -> ir.Value | None:
        op, ingredients = walk.definer(value), self._ingredients(value)
        known = [x for x in map(self._numbers.get, ingredients) if x is not None]
        if len(known) < len(ingredients):
            return None
        if value in self._passed:
            return known[0]
        if op is None and known:
            return build.arith("shrsi", build.arith("addi", *known), 1)
        if op is not None and _is_arithmetic(op):
            if behaviour.may_fault(op):  # The program itself might not get here.
                known[1] = build.arith("maxsi", known[1], 1)
            copy = build.op(op.name, known, op.results.types, walk.attributes(op))
            return copy.results[ir.OpResult(value).result_number]
        if op is not None and op.name in ("memref.dim", "tensor.dim"):
            shaped, axis = op.operands[0], walk.constant_int(op.operands[1])
            if axis is not None and axis in range(len(types.shape(shaped.type))):
                return (
                    None if (extent := self._extent(shaped, axis)) is None else build.index(extent)
                )
        self.missed.append(value)
        return None


def _is_staging(tape: ir.Operation) -> bool:
    """Whether it is only filled to be pushed as a tensor."""
    return any(x.name == "enzyme.read" and len(x.operands) == 1 for x in walk.users(tape.result))


def _is_arithmetic(op: ir.Operation) -> bool:
    is_scalar = not any(types.is_tensor(x) or types.is_handle(x) for x in op.results.types)
    return is_scalar and behaviour.dialect(op.name) in ("arith", "index", "math")
