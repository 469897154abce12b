"""Pooling. The loops visit only the elements of a window that lie in the image."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from enzyme_mlir.errors import Error
from enzyme_mlir.nn import options, windows
from enzyme_mlir.nn.kernel import Kernel, kernel_of
from enzyme_mlir.nn.options import Extents
from enzyme_mlir.nn.windows import Axis, Padding, Steps
from enzyme_mlir.nn.writer import Buffer, Function, Index, Scalar, reverse_pair, shadow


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
    f = pool.entry(name)
    with pool.each_window(f) as at:
        # Only the last load carries a derivative, so reverse mode keeps just the winner's place.
        corner = [f.index(start) for start, _, _ in at.ranges]
        first = Scalar(f.load(pool.x, [*at.plane, *corner]), dtype)

        def step(element: list[str], carries: list[str]) -> list[str]:
            best, new = carries[0], f.load(pool.x, [*at.plane, *element])
            beats = f.apply("arith.cmpf ugt,", dtype, new, best)
            wins = f.apply("arith.andi", "i1", beats, f.apply("arith.cmpf ord,", dtype, best, best))
            return [
                f.apply("arith.select", dtype, wins, new, best),
                f.apply("arith.select", "index", wins, pool.number(f, element), carries[1]),
            ]

        _, winner = f.fold(at.ranges, [first, Scalar(pool.number(f, corner), "index")], step)
        f.store(f.load(pool.x, [*at.plane, *pool.element(f, winner)]), pool.y, at.place)
    return kernel_of(pool.y.shape, f)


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
    f = pool.entry(name)
    with pool.each_window(f) as at:
        total = pool.fold(
            f, at, lambda sum_, element: f.apply("arith.addf", pool.wide, sum_, element)
        )
        count: Index = 1
        for axis, (start, stop, step) in zip(pool.axes, at.ranges, strict=True):
            taps: Index = axis.taps
            if not count_padding:
                span = f.on_indices("arith.subi", stop, start)
                taps = f.on_indices("arith.ceildivui", span, step)
            count = f.on_indices("arith.muli", count, taps)
        mean = f.apply("arith.divf", pool.wide, total, f.to_float(f.index(count), pool.wide))
        f.store(pool.narrow(f, mean), pool.y, at.place)
    return kernel_of(pool.y.shape, f)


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
    entry = pool.entry(name)
    # The pair keeps `x` once, where the body's adjoint would keep an element once per window.
    norms, augmented, reverse = reverse_pair(f"{name}.norms", pool.y, [pool.x])
    entry.call(norms.name, pool.y, pool.x)
    with pool.each_window(norms) as at:
        norms.store(pool.narrow(norms, _norm(norms, pool, at, p)), pool.y, at.place)
    _undo_norms(reverse, pool, p)
    return kernel_of(pool.y.shape, entry, norms, augmented, reverse)


@dataclass(frozen=True)
class _Window:
    place: list[str]
    """Its indices in the output."""
    ranges: list[tuple[Index, Index, Index]]
    """The start, stop and step of its elements along each spatial axis of the input."""

    @property
    def plane(self) -> list[str]:
        return self.place[:2]


@dataclass(frozen=True)
class _Pool:
    y: Buffer
    x: Buffer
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
        return _Pool(Buffer("%y", pooled, dtype), Buffer("%x", shape, dtype), axes)

    @property
    def wide(self) -> str:
        """The type of sums."""
        return "f64" if self.x.element == "f64" else "f32"

    def read(self, f: Function, buffer: Buffer, place: Sequence[str]) -> str:
        return f.convert("arith.extf", f.load(buffer, place), buffer.element, self.wide)

    def narrow(self, f: Function, value: str) -> str:
        return f.convert("arith.truncf", value, self.wide, self.x.element)

    def refuse_empty_windows(self) -> None:
        for position, axis in enumerate(self.axes, 2):
            if axis.has_empty_window:
                raise Error(f"'padding' leaves a window on axis {position} with no element of 'x'")

    def entry(self, name: str) -> Function:
        f = Function(options.function_name(name), [self.y, self.x], is_public=True)
        message = "y and x have different batch sizes"
        f.require_equal(f.extents(self.y)[:1], f.extents(self.x)[:1], message)
        f.require_apart(self.y, self.x)
        return f

    @contextmanager
    def each_window(self, f: Function) -> Iterator[_Window]:
        with f.loops(
            [*f.extents(self.x)[:2], *(a.windows for a in self.axes)], parallel=2
        ) as place:
            pairs = zip(self.axes, place[2:], strict=True)
            yield _Window(place, [_elements(f, axis, position) for axis, position in pairs])

    def fold(self, f: Function, at: _Window, step: Callable[[str, str], str]) -> str:
        """Start from zero, and combine it with each element of a window."""
        return f.fold(
            at.ranges,
            [Scalar(f.constant(0, self.wide), self.wide)],
            lambda element, carries: [
                step(carries[0], self.read(f, self.x, [*at.plane, *element]))
            ],
        )[0]

    def number(self, f: Function, element: Sequence[str]) -> str:
        """Return the row-major position of an element in its plane."""
        number = element[0]
        for axis, index in zip(self.axes[1:], element[1:], strict=True):
            number = f.on_indices(
                "arith.addi", f.on_indices("arith.muli", number, axis.length), index
            )
        return number

    def element(self, f: Function, number: str) -> list[str]:
        """The inverse of `number`."""
        lengths = [axis.length for axis in self.axes]
        rows = (
            f.on_indices("arith.divui", number, math.prod(lengths[k + 1 :]))
            for k in range(len(lengths))
        )
        return [f.on_indices("arith.remui", *pair) for pair in zip(rows, lengths, strict=True)]


def _elements(f: Function, axis: Axis, position: str) -> tuple[Index, Index, Index]:
    start = f.on_indices("arith.muli", position, axis.stride)
    if axis.low:
        start = f.on_indices("arith.subi", start, axis.low)
    stop = f.on_indices("arith.addi", start, axis.span)
    if axis.low:
        # The first tap at or after 0 is `start` modulo the dilation.
        shifted = f.on_indices("arith.addi", start, axis.low * axis.dilation)
        first = f.on_indices("arith.remui", shifted, axis.dilation)
        start = f.on_indices("arith.maxsi", start, first)
    if axis.high:
        stop = f.on_indices("arith.minsi", stop, axis.length)
    return start, stop, axis.dilation


def _power(f: Function, type_: str, base: str, exponent: float) -> str:
    if exponent == 0:
        return f.constant(1, type_)
    if exponent == 1:
        return base
    if exponent == 2:
        return f.apply("arith.mulf", type_, base, base)
    if exponent == 0.5:
        return f.apply("math.sqrt", type_, base)
    return f.apply("math.powf", type_, base, f.constant(exponent, type_))


def _is_zero(f: Function, type_: str, value: str) -> str:
    return f.apply("arith.cmpf oeq,", type_, value, f.constant(0, type_))


def _norm(f: Function, pool: _Pool, at: _Window, p: float) -> str:
    """Write the norm of a window. Elements are divided by the largest, so no power overflows."""
    wide = pool.wide
    zero, one = f.constant(0, wide), f.constant(1, wide)
    peak = pool.fold(
        f, at, lambda old, x: f.apply("arith.maximumf", wide, old, f.apply("math.absf", wide, x))
    )
    # Any scale gives the same norm, so no derivative needs to follow it.
    peak = f.value(f"enzyme.ignore_derivatives {peak} : {wide} -> {wide}")
    is_zero = _is_zero(f, wide, peak)
    unusable = f.apply("arith.ori", "i1", is_zero, f.apply("math.isinf", wide, peak))
    scale = f.apply("arith.select", wide, unusable, one, peak)

    def add(total: str, x: str) -> str:
        size = f.apply("math.absf", wide, x)
        if p == 1:
            size = f.apply("arith.select", wide, _is_zero(f, wide, x), zero, size)
        term = _power(f, wide, f.apply("arith.divf", wide, size, scale), p)
        return f.apply("arith.addf", wide, total, term)

    # The root has no finite slope at zero, so a window of zeros must not reach it.
    total = f.apply("arith.select", wide, is_zero, one, pool.fold(f, at, add))
    norm = f.apply("arith.mulf", wide, scale, _power(f, wide, total, 1 / p))
    return f.apply("arith.select", wide, is_zero, zero, norm)


def _undo_norms(f: Function, pool: _Pool, p: float) -> None:
    """Add `seed * sign(x) * (abs(x) / norm) ** (p - 1)` to the shadow of each element."""
    wide, dy, dx = pool.wide, shadow(pool.y), shadow(pool.x)
    with pool.each_window(f) as at, ExitStack() as stack:
        seed, norm = pool.read(f, dy, at.place), _norm(f, pool, at, p)
        f.store(f.constant(0, dy.element), dy, at.place)
        zero = f.constant(0, wide)
        stack.enter_context(f.region(f"scf.if {f.apply('arith.cmpf une,', wide, norm, zero)}"))
        element = [*at.plane, *(stack.enter_context(f.loop(*bounds)) for bounds in at.ranges)]
        x = pool.read(f, pool.x, element)
        slope = f.apply("arith.divf", wide, x, norm)
        if p != 2:
            stack.enter_context(f.region(f"scf.if {f.apply('arith.cmpf une,', wide, x, zero)}"))
            size = _power(f, wide, f.apply("math.absf", wide, slope), p - 1)
            slope = f.apply("math.copysign", wide, size, x)
        f.update(
            "arith.addf", dx, element, pool.narrow(f, f.apply("arith.mulf", wide, seed, slope))
        )
