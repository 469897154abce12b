"""The three loop nests of a convolution, which add to `y`, to `x` and to `w`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.ir import buffers, build, linalg, types
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.nn.bodies import arithmetic, loop, loops
from enzyme_mlir.nn.windows import Axis

_PARTIAL_SUMS = 8
"""The images' shares of the filter's gradient go to this many sums, which threads can divide."""

_MIN_REUSE = 4
"""With fewer output channels in a group, unfolding the windows costs more than it saves."""

_LONG_ROW = 16
"""A row of this many windows fills the vectors by itself, so it need not be unfolded."""


@dataclass(frozen=True)
class Layer:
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
        ends = replace(self, inputs=self.outputs, outputs=self.inputs)
        return replace(ends, axes=axes, flipped=not self.flipped, is_transposed=True)


def add_to_y(layer: Layer, y: ir.Value, x: ir.Value, w: ir.Value) -> None:
    has_short_rows = len(layer.axes) > 1 and layer.axes[-1].windows < _LONG_ROW
    _Nests(layer, y, x, w, has_short_rows and layer.outputs >= _MIN_REUSE).add_to_y()


def add_to_x(layer: Layer, y: ir.Value, x: ir.Value, w: ir.Value) -> None:
    if transposed := layer.transposed():
        add_to_y(transposed, x, y, w)
    else:
        _Nests(layer, y, x, w, layer.outputs >= _MIN_REUSE).add_to_x()


def add_to_w(layer: Layer, y: ir.Value, x: ir.Value, w: ir.Value) -> None:
    _Nests(layer, y, x, w, is_unfolded=False).add_to_w()


class Use(NamedTuple):
    """An operand of a `linalg.generic`, with an affine expression of named loops for each axis."""

    buffer: ir.Value
    indices: Sequence[str]

    def over(self, names: Sequence[str]) -> linalg.Operand:
        text = f"affine_map<({', '.join(names)}) -> ({', '.join(self.indices)})>"
        return linalg.Operand(self.buffer, ir.AffineMapAttr(ir.Attribute.parse(text)).value)


def _generic(names: Sequence[str], *uses: Use, body: Callable[..., ir.Value]) -> None:
    """The last of `uses` is the output."""
    *inputs, output = (use.over(names) for use in uses)
    linalg.create(inputs, [output], lambda elements: [body(*elements)])


def _add(term: ir.Value, total: ir.Value) -> ir.Value:
    return arithmetic("addf", total, term, "reassoc,contract")


def _copy(element: ir.Value, _: ir.Value) -> ir.Value:
    """Add zero: LLVM unrolls a plain copy into a `memcpy` a row, and compiles that slowly."""
    return arithmetic("addf", element, 0)


def _row(buffer: ir.Value, position: ir.Value) -> ir.Value:
    row = types.memref(types.shape(buffer.type)[1:], types.element(buffer.type))
    return buffers.lane(buffer, position, row)


def _reshape(buffer: ir.Value, shape: Sequence[int]) -> ir.Value:
    """View a static, contiguous buffer with another shape."""

    def shaped(extents: Sequence[int]) -> ir.Type:
        layout = types.Layout(types.row_major(extents).strides, types.layout(buffer.type).offset)
        is_plain = types.has_identity_layout(buffer.type)
        return types.memref(extents, types.element(buffer.type), None if is_plain else layout)

    def all_axes(extents: Sequence[int]) -> dict[str, ir.Attribute]:
        group = ir.ArrayAttr.get([*map(build.i64, range(len(extents)))])
        return {"reassociation": ir.ArrayAttr.get([group])}

    before = all_axes(types.shape(buffer.type))
    flat = build.value("memref.collapse_shape", [buffer], shaped([math.prod(shape)]), before)
    after = {**all_axes(shape), "static_output_shape": build.i64s(shape)}
    return build.value("memref.expand_shape", [flat], shaped(shape), after)


class _Nests:
    """Builds the loops of one adder, which take an image at a time.

    The sums run over the windows where they lie, or if `is_unfolded`, over copies of them that are
    the columns of a matrix for each group.
    """

    def __init__(
        self, layer: Layer, y: ir.Value, x: ir.Value, w: ir.Value, is_unfolded: bool
    ) -> None:
        self.layer, self.y, self.x, self.w, self.dtype = layer, y, x, w, types.element(y.type)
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
        w = self._scaled_filters()
        with loops([build.dim(self.y, 0)], parallel=1) as (n,):
            self._contract(w, self._read_windows(n), self._outputs(n))

    def add_to_x(self) -> None:
        w = self._scaled_filters()
        with loops([build.dim(self.y, 0)], parallel=1) as (n,):
            padded = self._padded()
            if self.is_unfolded:
                matrices, elements = self._matrices()
                buffers.clear(matrices.buffer)
                self._contract(w, self._outputs(n), matrices)
                _generic(elements.indices, elements, self._slid(padded), body=_add)
            else:
                self._contract(w, self._outputs(n), self._slid(padded))
            image = self._image(n)
            _generic(image.indices, self._inside(padded), image, body=_add)

    def add_to_w(self) -> None:
        layer, batch = self.layer, build.dim(self.y, 0)
        count: Extent = (
            min(batch, _PARTIAL_SUMS)
            if isinstance(batch, int)
            else build.arith("minui", batch, _PARTIAL_SUMS)
        )
        # The output channels come last, so that the products' vectors run along them.
        sums = buffers.allocate([count, layer.groups, self.rows, layer.outputs], self.dtype)
        buffers.clear(sums)
        with loops([count], parallel=1) as (part,):
            total = self._reshaped(_row(sums, part), ["g", *self.filter, "o"])
            with loop(part, batch, _PARTIAL_SUMS) as n:
                x = self._read_windows(n)
                self._contract(self._outputs(n), x, total)
        uses = Use(sums, "sgro"), self._reshaped(self.w, "gor")
        _generic("sgor", *uses, body=lambda term, old: _add(self._scale(term), old))

    def _scale(self, value: ir.Value) -> ir.Value:
        return value if self.layer.alpha == 1 else arithmetic("mulf", value, self.layer.alpha)

    def _contract(self, *uses: Use) -> None:
        def body(a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
            return _add(arithmetic("mulf", a, b, "contract"), total)

        # The back end takes the rows of a register tile from the last loop that can give them.
        channels, *taps = self.filter
        _generic(["g", "o", *taps, channels, *self.positions], *uses, body=body)

    def _reshaped(self, buffer: ir.Value, names: Sequence[str]) -> Use:
        """View `buffer` as having one axis for each of these loops."""
        layer = self.layer
        extents = {"g": layer.groups, "o": layer.outputs, "c": layer.inputs}
        extents |= {"r": self.rows, "p": self.columns}
        extents |= zip([*self.taps, *self.places], [*self.counts, *self.windows], strict=True)
        extents |= {f"i{k}": axis.length for k, axis in enumerate(layer.axes)}
        return Use(_reshape(buffer, [extents[name] for name in names]), names)

    def _outputs(self, n: ir.Value) -> Use:
        return self._reshaped(_row(self.y, n), ["g", "o", *self.positions])

    def _image(self, n: ir.Value) -> Use:
        elements = [f"i{k}" for k in range(len(self.layer.axes))]
        return self._reshaped(_row(self.x, n), ["g", "c", *elements])

    def _scaled_filters(self) -> Use:
        """Return `alpha * w`, with the output channels first."""
        layer, names = self.layer, ["g", "o", *self.filter]
        if layer.alpha == 1 and not layer.is_transposed:
            return self._reshaped(self.w, names)
        buffer = buffers.allocate([layer.groups, layer.outputs, self.rows], self.dtype)
        given = self._reshaped(self.w, ["g", *("co" if layer.is_transposed else "oc"), *self.taps])
        scaled = self._reshaped(buffer, ["g", "o", "c", *self.taps])
        _generic(scaled.indices, given, scaled, body=lambda x, old: _copy(self._scale(x), old))
        return self._reshaped(buffer, names)

    def _padded(self) -> ir.Value:
        extents = [self.layer.groups, self.layer.inputs, *(axis.padded for axis in self.layer.axes)]
        buffers.clear(buffer := buffers.allocate(extents, self.dtype))
        return buffer

    def _inside(self, padded: ir.Value) -> Use:
        axes = self.layer.axes
        shape = [self.layer.groups, self.layer.inputs, *(axis.length for axis in axes)]
        box = buffers.Slice([0, 0, *(axis.low for axis in axes)], [*shape], [1] * len(shape))
        view = box.apply("memref.subview", [padded], box.view_type(padded.type, shape))
        return Use(view, ["g", "c", *(f"i{k}" for k in range(len(axes)))])

    def _slid(self, padded: ir.Value) -> Use:
        """Index a padded image by window and by the tap of the filter that meets the element."""
        indices = []
        for axis, place, tap in zip(self.layer.axes, self.places, self.taps, strict=True):
            offset = tap if self.layer.flipped else f"({axis.taps - 1} - {tap})"
            indices.append(f"{place} * {axis.stride} + {offset} * {axis.dilation}")
        return Use(padded, ["g", "c", *indices])

    def _matrices(self) -> tuple[Use, Use]:
        """Allocate the unfolded windows. Return them as matrices, and with all their axes."""
        buffer = buffers.allocate([self.layer.groups, self.rows, self.columns], self.dtype)
        return Use(buffer, "grp"), self._reshaped(buffer, ["g", "c", *self.taps, *self.places])

    def _read_windows(self, n: ir.Value) -> Use:
        """Return the windows of image `n` as an input of `_contract`."""
        image = self._image(n)
        padded = image.buffer
        if any(axis.low or axis.high for axis in self.layer.axes):
            padded = self._padded()
            _generic(image.indices, image, self._inside(padded), body=_copy)
        if not self.is_unfolded:
            return self._slid(padded)
        matrices, elements = self._matrices()
        _generic(elements.indices, self._slid(padded), elements, body=_copy)
        return matrices
