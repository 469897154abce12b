"""Pooling. The loops visit only the elements of a window that lie in the image."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from mlir import ir

from enzyme_mlir.autodiff.assertions import same_extents
from enzyme_mlir.errors import Error
from enzyme_mlir.ir import buffers, build, types
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.nn import bodies, kernel, options, windows
from enzyme_mlir.nn.bodies import arithmetic, as_float, linear_index, loops, store, widened
from enzyme_mlir.nn.kernel import Kernel, buffer_type
from enzyme_mlir.nn.options import Extents
from enzyme_mlir.nn.windows import Axis, Padding, Steps


@kernel.new_module()
def max_pool(
    name: str,
    x: Extents,
    window: Steps,
    *,
    dtype: str = "f32",
    stride: Steps | None = None,
    padding: Padding = 0,
    dilation: Steps = 1,
) -> Kernel:
    """Emit `name(y, x)`, which sets `y` to the first maximum, or first NaN, of each window."""
    pool = _Pool.of(x, window, dtype, stride, padding, dilation)
    pool.refuse_empty_windows()
    with pool.entry(name) as (y, images), pool.each_window(images) as at:
        # Only the last load carries a derivative, so reverse mode keeps just the winner's place.
        corner = [start for start, _, _ in at.ranges]

        def step(indices: list[ir.Value], carries: list[ir.Value]) -> list[ir.Value]:
            (best, winner), new = carries, at.load(indices)
            wins = build.arith("andi", build.cmpf("ugt", new, best), build.cmpf("ord", best, best))
            return [build.select(wins, new, best), build.select(wins, pool.number(indices), winner)]

        _, winner = at.nest([at.load(corner), pool.number(corner)], step)
        store(at.load(pool.indices(winner)), y, at.place)
    return kernel.finish()


@kernel.new_module()
def mean_pool(
    name: str,
    x: Extents,
    window: Steps,
    *,
    dtype: str = "f32",
    stride: Steps | None = None,
    padding: Padding = 0,
    dilation: Steps = 1,
    count_padding: bool = True,
) -> Kernel:
    """Emit `name(y, x)`, which sets `y` to each window's mean. Padding is zero, or left out."""
    pool = _Pool.of(x, window, dtype, stride, padding, dilation)
    if not options.flag("count_padding", count_padding):
        pool.refuse_empty_windows()
    with pool.entry(name) as (y, images), pool.each_window(images) as at:
        total, count = at.fold(partial(arithmetic, "addf")), build.index(1)
        for axis, (start, stop, step) in zip(pool.axes, at.ranges, strict=True):
            taps: Extent = axis.taps
            if not count_padding:
                taps = build.arith("ceildivui", build.arith("subi", stop, start), step)
            count = build.arith("muli", count, taps)
        store(arithmetic("divf", total, as_float(count, total.type)), y, at.place)
    return kernel.finish()


@kernel.new_module()
def lp_pool(
    name: str,
    x: Extents,
    window: Steps,
    p: float = 2,
    *,
    dtype: str = "f32",
    stride: Steps | None = None,
    padding: Padding = 0,
    dilation: Steps = 1,
) -> Kernel:
    """Emit `name(y, x)`, which sets `y` to `sum(abs(x) ** p) ** (1 / p)` over each window."""
    pool = _Pool.of(x, window, dtype, stride, padding, dilation)
    if (p := options.number("p", p, dtype)) < 1:
        raise options.refusal("p", "at least 1", p)
    with pool.entry(name) as arguments:
        kernel.call(norms := f"{name}.norms", *arguments)
    # The rule keeps `x` once, where the body's adjoint would keep an element once per window.
    with kernel.ruled_function(norms, pool.types) as (y, images), pool.each_window(images) as at:
        store(_norm(at, p), y, at.place)
    with (
        kernel.function(f"{norms}.reverse", [pool.types[1], *pool.types]) as (images, dy, dx),
        pool.each_window(images) as at,
    ):
        _norm_adjoint(at, p, dy, dx)
    return kernel.finish()


_Step = Callable[[list[ir.Value], list[ir.Value]], Sequence[ir.Value]]


@dataclass(frozen=True)
class _Window:
    x: ir.Value
    place: list[ir.Value]
    """Its indices in the output."""
    ranges: list[tuple[ir.Value, ir.Value, int]]
    """The start, stop and step of its elements along each spatial axis of the input."""

    def load(self, indices: Sequence[ir.Value]) -> ir.Value:
        return buffers.load(self.x, [*self.place[:2], *indices])

    def nest(
        self, inits: list[ir.Value], step: _Step, ivs: Sequence[ir.Value] = ()
    ) -> list[ir.Value]:
        """Carry values over the elements. `step` takes their spatial indices and the carries."""
        if len(ivs) == len(self.ranges):
            return list(step(list(ivs), inits))
        start, stop, by = self.ranges[len(ivs)]
        loop = build.for_loop(start, stop, inits, lambda i, x: self.nest(x, step, [*ivs, i]), by)
        return list(loop.results)

    def fold(self, step: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
        """Start from zero, and combine it with each element."""
        zero = widened(build.constant(0, types.element(self.x.type)))
        return self.nest([zero], lambda at, old: [step(old[0], widened(self.load(at)))])[0]


@dataclass(frozen=True)
class _Pool:
    types: list[ir.Type]
    """Those of `y` and `x`."""
    axes: Sequence[Axis]

    @staticmethod
    def of(
        x: Extents,
        window: Steps,
        dtype: str,
        stride: Steps | None,
        padding: Padding,
        dilation: Steps,
    ) -> _Pool:
        shape, dtype = windows.images(x), options.choice("dtype", dtype, options.FLOATS)
        axes = windows.axes(shape, window, window if stride is None else stride, padding, dilation)
        pooled = (*shape[:2], *(axis.windows for axis in axes))
        return _Pool([buffer_type(pooled, dtype), buffer_type(shape, dtype)], axes)

    def refuse_empty_windows(self) -> None:
        for position, axis in enumerate(self.axes, 2):
            if axis.has_empty_window:
                raise Error(f"'padding' leaves a window on axis {position} with no element of 'x'")

    @contextmanager
    def entry(self, name: str) -> Iterator[list[ir.Value]]:
        with kernel.entry(name, dict(zip("yx", self.types, strict=True))) as (y, x):
            same_extents([build.dim(y, 0)], [build.dim(x, 0)], "y and x have different batch sizes")
            yield [y, x]

    @contextmanager
    def each_window(self, x: ir.Value) -> Iterator[_Window]:
        with loops([*build.dims(x)[:2], *(a.windows for a in self.axes)], parallel=2) as place:
            yield _Window(x, place, [*map(_range, self.axes, place[2:])])

    def number(self, indices: Sequence[ir.Value]) -> ir.Value:
        """Return the row-major position of an element in its plane."""
        return linear_index(indices, [axis.length for axis in self.axes])

    def indices(self, number: ir.Value) -> list[ir.Value]:
        """The inverse of `number`."""
        lengths = [axis.length for axis in self.axes]
        rows = (build.arith("divui", number, x) for x in types.row_major(lengths).strides)
        return [build.arith("remui", *pair) for pair in zip(rows, lengths, strict=True)]


def _range(axis: Axis, position: ir.Value) -> tuple[ir.Value, ir.Value, int]:
    start = build.arith("muli", position, axis.stride)
    if axis.low:
        start = build.arith("subi", start, axis.low)
    stop = build.arith("addi", start, axis.span)
    if axis.low:
        # The first tap at or after 0 is `start` modulo the dilation.
        shifted = build.arith("addi", start, axis.low * axis.dilation)
        start = build.arith("maxsi", start, build.arith("remui", shifted, axis.dilation))
    if axis.high:
        stop = build.arith("minsi", stop, axis.length)
    return start, stop, axis.dilation


def _power(base: ir.Value, exponent: float) -> ir.Value:
    if exponent == 0:
        return build.constant(1, base.type)
    if exponent == 1:
        return base
    if exponent == 2:
        return arithmetic("mulf", base, base)
    if exponent == 0.5:
        return build.value("math.sqrt", [base])
    return build.value("math.powf", [base, build.constant(exponent, base.type)])


def _norm(at: _Window, p: float) -> ir.Value:
    """Build the norm of a window. Elements are divided by the largest, so no power overflows."""
    peak = at.fold(lambda old, x: arithmetic("maximumf", old, build.value("math.absf", [x])))
    zero, one = build.constant(0, peak.type), build.constant(1, peak.type)
    # Any scale gives the same norm, so no derivative needs to follow it.
    peak = build.value("enzyme.ignore_derivatives", [peak])
    is_zero = build.cmpf("oeq", peak, zero)
    unusable = build.arith("ori", is_zero, build.value("math.isinf", [peak], is_zero.type))
    scale = build.select(unusable, one, peak)

    def add(total: ir.Value, x: ir.Value) -> ir.Value:
        size = build.value("math.absf", [x])
        if p == 1:
            size = build.select(build.cmpf("oeq", x, zero), zero, size)
        return arithmetic("addf", total, _power(arithmetic("divf", size, scale), p))

    # The root has no finite slope at zero, so a window of zeros must not reach it.
    total = build.select(is_zero, one, at.fold(add))
    return build.select(is_zero, zero, arithmetic("mulf", scale, _power(total, 1 / p)))


def _norm_adjoint(at: _Window, p: float, dy: ir.Value, dx: ir.Value) -> None:
    """Add `seed * sign(x) * (abs(x) / norm) ** (p - 1)` to the shadow of each element."""
    seed, norm = widened(buffers.load(dy, at.place)), _norm(at, p)
    store(zero := build.constant(0, norm.type), dy, at.place)
    with bodies.inside(build.if_else(build.cmpf("une", norm, zero), list)), ExitStack() as stack:
        indices = [stack.enter_context(bodies.loop(*bounds)) for bounds in at.ranges]
        x, place = widened(at.load(indices)), [*at.place[:2], *indices]
        slope = arithmetic("divf", x, norm)
        if p != 2:
            stack.enter_context(bodies.inside(build.if_else(build.cmpf("une", x, zero), list)))
            size = _power(build.value("math.absf", [slope]), p - 1)
            slope = build.value("math.copysign", [size, x])
        old = buffers.load(dx, place)
        term = as_float(arithmetic("mulf", seed, slope), old.type)
        store(arithmetic("addf", old, term), dx, place)
