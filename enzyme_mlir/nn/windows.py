"""The geometry of a window that slides over the spatial axes of an image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from enzyme_mlir.errors import Error
from enzyme_mlir.nn import options
from enzyme_mlir.nn.options import Extents, Shape

Steps = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]]


@dataclass(frozen=True)
class Axis:
    """Tap `k` of window `p` lies at `p * stride + k * dilation - low`."""

    length: int
    taps: int
    stride: int
    dilation: int
    low: int
    high: int

    @property
    def padded(self) -> int:
        return self.low + self.length + self.high

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def windows(self) -> int:
        return (self.padded - self.span) // self.stride + 1

    @property
    def has_empty_window(self) -> bool:
        """Whether some window meets only padding."""
        last = (self.windows - 1) * self.stride - self.low
        if self.span <= self.low or last >= self.length:
            return True
        # The taps of a window that starts in the padding may also step over the whole image.
        starts = range(-self.low, min(0, last + 1), self.stride)
        return any(start % self.dilation >= self.length for start in starts[: self.dilation])


def images(x: Extents) -> Shape:
    """Check a shape of (batch, channels, space...), in which only the batch may be unknown."""
    shape = options.shape("x", x)
    if not 3 <= len(shape) <= 5:
        raise options.refusal("x", "a shape of batch, channels and 1 to 3 spatial axes", x)
    options.static("x", shape, 1)
    return shape


def axes(x: Shape, taps: Steps, stride: Steps, padding: Padding, dilation: Steps) -> list[Axis]:
    lengths = options.static("x", x, 2)
    counts, strides, dilations = (
        [options.integer(option, item, 1) for item in options.per_axis(option, value, len(lengths))]
        for option, value in (("window", taps), ("stride", stride), ("dilation", dilation))
    )
    pads = map(_sides, options.per_axis("padding", padding, len(lengths)))
    found = [
        Axis(length, count, step, gap, *sides)
        for length, count, step, gap, sides in zip(
            lengths, counts, strides, dilations, pads, strict=True
        )
    ]
    for position, axis in enumerate(found, 2):
        if axis.span > axis.padded:
            raise Error(
                f"the window spans {axis.span} elements with its 'dilation', but axis {position} "
                f"of 'x' has only {axis.padded} with its 'padding'"
            )
    return found


def _sides(padding: object) -> tuple[int, int]:
    pair = padding if isinstance(padding, tuple | list) else (padding, padding)
    if len(pair) != 2:
        raise options.refusal("padding", "a number or a pair (low, high) on each axis", padding)
    return options.integer("padding", pair[0], 0), options.integer("padding", pair[1], 0)
