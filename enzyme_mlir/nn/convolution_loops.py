"""The three loop nests of a convolution, which add to `y`, to `x` and to `w`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from enzyme_mlir.nn.windows import Axis
from enzyme_mlir.nn.writer import Buffer, Function, Use

_PARTIAL_SUMS = 8
"""The images' shares of the filter's gradient go to this many sums, which threads can divide."""

_MIN_REUSE = 4
"""With fewer output channels in a group, unfolding the windows costs more than it saves."""

_LONG_ROW = 16
"""A row of this many windows fills the vectors by itself, so it need not be unfolded."""


@dataclass(frozen=True)
class Layer:
    y: Buffer
    x: Buffer
    w: Buffer
    axes: Sequence[Axis]
    groups: int
    inputs: int
    """The input channels of one group."""
    outputs: int
    flipped: bool
    alpha: float
    is_transposed: bool = False
    """Whether `w` has its input channels before its output channels."""

    def transposed(self) -> Layer | None:
        """Return the layer from `y` back to `x`, if that is a convolution too."""
        if any(a.stride > 1 or max(a.low, a.high) >= a.span for a in self.axes):
            return None
        axes = [
            replace(a, length=a.windows, low=a.span - 1 - a.low, high=a.span - 1 - a.high)
            for a in self.axes
        ]
        ends = replace(self, y=self.x, x=self.y, inputs=self.outputs, outputs=self.inputs)
        return replace(ends, axes=axes, flipped=not self.flipped, is_transposed=True)


def add_to_y(f: Function, layer: Layer) -> None:
    has_short_rows = len(layer.axes) > 1 and layer.axes[-1].windows < _LONG_ROW
    _Nests(f, layer, is_unfolded=has_short_rows and layer.outputs >= _MIN_REUSE).add_to_y()


def add_to_x(f: Function, layer: Layer) -> None:
    if transposed := layer.transposed():
        add_to_y(f, transposed)
    else:
        _Nests(f, layer, is_unfolded=layer.outputs >= _MIN_REUSE).add_to_x()


def add_to_w(f: Function, layer: Layer) -> None:
    _Nests(f, layer, is_unfolded=False).add_to_w()


class _Nests:
    """Writes the loops of one adder, which take an image at a time.

    The sums run over the windows where they lie, or if `is_unfolded`, over copies of them that are
    the columns of a matrix for each group.
    """

    def __init__(self, f: Function, layer: Layer, *, is_unfolded: bool) -> None:
        self.f, self.layer, self.dtype = f, layer, layer.y.element
        self.is_unfolded = is_unfolded
        self.counts = [axis.taps for axis in layer.axes]
        self.windows = [axis.windows for axis in layer.axes]
        self.rows, self.columns = layer.inputs * math.prod(self.counts), math.prod(self.windows)
        self.taps = [f"k{i}" for i in range(len(layer.axes))]
        self.places = [f"p{i}" for i in range(len(layer.axes))]
        # The loops, and the indices of a filter and of the positions of a window in them.
        self.filter = ["r"] if self.is_unfolded else ["c", *self.taps]
        self.positions = ["p"] if self.is_unfolded else self.places

    def add_to_y(self) -> None:
        f, layer = self.f, self.layer
        with (
            self._scaled_filters() as w,
            f.loops(f.extents(layer.y)[:1], parallel=1) as (n,),
            self._read_windows(n) as x,
        ):
            self._contract(w, x, self._outputs(n))

    def add_to_x(self) -> None:
        f, layer = self.f, self.layer
        with (
            self._scaled_filters() as w,
            f.loops(f.extents(layer.y)[:1], parallel=1) as (n,),
            self._padded() as padded,
        ):
            f.fill(padded, 0)
            if self.is_unfolded:
                with self._matrices() as (matrices, elements):
                    f.fill(matrices.buffer, 0)
                    self._contract(w, self._outputs(n), matrices)
                    f.generic(elements.indices, [elements], self._slid(padded), self._add)
            else:
                self._contract(w, self._outputs(n), self._slid(padded))
            image, inside = self._image(n), self._inside(padded)
            f.generic(image.indices, [inside], image, self._add)

    def add_to_w(self) -> None:
        f, layer = self.f, self.layer
        batch = f.extents(layer.y)[0]
        if isinstance(batch, int):
            count: int | str = min(batch, _PARTIAL_SUMS)
        else:
            count = f.on_indices("arith.minui", batch, _PARTIAL_SUMS)
        # The output channels come last, so that the products' vectors run along them.
        with f.scratch([count, layer.groups, self.rows, layer.outputs], self.dtype) as sums:
            f.fill(sums, 0)
            with f.loops([count], parallel=1) as (part,):
                total = self._reshaped(f.row(sums, part), ["g", *self.filter, "o"])
                with f.loop(part, batch, _PARTIAL_SUMS) as n, self._read_windows(n) as x:
                    self._contract(self._outputs(n), x, total)
            filters = self._reshaped(layer.w, ["g", "o", "r"])
            f.generic(
                ["s", "g", "o", "r"],
                [Use(sums, ["s", "g", "r", "o"])],
                filters,
                lambda term, old: self._add(self._scale(term), old),
            )

    def _add(self, term: str, total: str) -> str:
        return self.f.value(f"arith.addf {total}, {term} fastmath<reassoc,contract> : {self.dtype}")

    def _copy(self, element: str, _: str) -> str:
        """Add zero: LLVM unrolls a plain copy into a `memcpy` a row, and compiles that slowly."""
        return self.f.apply("arith.addf", self.dtype, element, self.f.constant(0, self.dtype))

    def _scale(self, value: str) -> str:
        f, alpha = self.f, self.layer.alpha
        if alpha == 1:
            return value
        return f.apply("arith.mulf", self.dtype, value, f.constant(alpha, self.dtype))

    def _contract(self, first: Use, second: Use, output: Use) -> None:
        def body(a: str, b: str, total: str) -> str:
            product = self.f.value(f"arith.mulf {a}, {b} fastmath<contract> : {self.dtype}")
            return self._add(product, total)

        # The back end takes the rows of a register tile from the last loop that can give them.
        channels, *taps = self.filter
        loops = ["g", "o", *taps, channels, *self.positions]
        self.f.generic(loops, [first, second], output, body)

    def _reshaped(self, buffer: Buffer, loops: Sequence[str]) -> Use:
        """View `buffer` as having one axis for each of `loops`."""
        layer = self.layer
        iterations = {"g": layer.groups, "o": layer.outputs, "c": layer.inputs}
        iterations |= {"r": self.rows, "p": self.columns}
        iterations |= zip([*self.taps, *self.places], [*self.counts, *self.windows], strict=True)
        iterations |= {f"i{k}": axis.length for k, axis in enumerate(layer.axes)}
        return Use(self.f.reshape(buffer, [iterations[loop] for loop in loops]), loops)

    def _outputs(self, n: str) -> Use:
        return self._reshaped(self.f.row(self.layer.y, n), ["g", "o", *self.positions])

    def _image(self, n: str) -> Use:
        elements = [f"i{k}" for k in range(len(self.layer.axes))]
        return self._reshaped(self.f.row(self.layer.x, n), ["g", "c", *elements])

    @contextmanager
    def _scaled_filters(self) -> Iterator[Use]:
        """Give `alpha * w`, with the output channels first."""
        f, layer, loops = self.f, self.layer, ["g", "o", *self.filter]
        if layer.alpha == 1 and not layer.is_transposed:
            yield self._reshaped(layer.w, loops)
            return
        with f.scratch([layer.groups, layer.outputs, self.rows], self.dtype) as buffer:
            given = self._reshaped(
                layer.w, ["g", *("co" if layer.is_transposed else "oc"), *self.taps]
            )
            scaled = self._reshaped(buffer, ["g", "o", "c", *self.taps])
            f.generic(
                scaled.indices, [given], scaled, lambda x, old: self._copy(self._scale(x), old)
            )
            yield self._reshaped(buffer, loops)

    @contextmanager
    def _padded(self) -> Iterator[Buffer]:
        layer = self.layer
        extents = [layer.groups, layer.inputs, *(axis.padded for axis in layer.axes)]
        with self.f.scratch(extents, self.dtype) as buffer:
            yield buffer

    def _inside(self, padded: Buffer) -> Use:
        axes = self.layer.axes
        view = self.f.window(
            padded,
            [0, 0, *(axis.low for axis in axes)],
            [self.layer.groups, self.layer.inputs, *(axis.length for axis in axes)],
        )
        return Use(view, ["g", "c", *(f"i{k}" for k in range(len(axes)))])

    def _slid(self, padded: Buffer) -> Use:
        """Index a padded image by window and by the tap of the filter that meets the element."""
        indices = []
        for axis, place, tap in zip(self.layer.axes, self.places, self.taps, strict=True):
            offset = tap if self.layer.flipped else f"({axis.taps - 1} - {tap})"
            indices.append(f"{place} * {axis.stride} + {offset} * {axis.dilation}")
        return Use(padded, ["g", "c", *indices])

    @contextmanager
    def _matrices(self) -> Iterator[tuple[Use, Use]]:
        """Allocate the unfolded windows. Give them as matrices, and with all their axes."""
        with self.f.scratch([self.layer.groups, self.rows, self.columns], self.dtype) as buffer:
            elements = self._reshaped(buffer, ["g", "c", *self.taps, *self.places])
            yield Use(buffer, ["g", "r", "p"]), elements

    @contextmanager
    def _read_windows(self, n: str) -> Iterator[Use]:
        """Give the windows of image `n` as an input of `_contract`."""
        f, image = self.f, self._image(n)
        with ExitStack() as stack:
            padded = image.buffer
            if any(axis.low or axis.high for axis in self.layer.axes):
                padded = stack.enter_context(self._padded())
                f.fill(padded, 0)
                f.generic(image.indices, [image], self._inside(padded), self._copy)
            if self.is_unfolded:
                matrices, elements = stack.enter_context(self._matrices())
                f.generic(elements.indices, [self._slid(padded)], elements, self._copy)
                yield matrices
            else:
                yield self._slid(padded)
