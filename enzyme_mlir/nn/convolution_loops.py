"""The three contractions of a convolution, which add to `y`, to `x` and to `w`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.ir import buffers, build, linalg, types, walk
from enzyme_mlir.nn.bodies import arithmetic, loop, loops
from enzyme_mlir.nn.windows import Axis

_ANY_ORDER = "reassoc,nsz,contract"

_PARTIAL_SUMS = 8
"""The images' shares of the filter's gradient go to this many sums, which threads can divide."""

_GROUP_WINDOWS = 512
"""Small images go in groups of about so many windows, which share a pass over those sums."""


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
    nests = _Nests(layer, y, x, w)
    with nests.each_group() as group:
        nests.contract(nests.filters(), nests.windows(group), nests.outputs(group), layer.alpha)


def add_to_x(layer: Layer, y: ir.Value, x: ir.Value, w: ir.Value) -> None:
    """As a convolution, this multiplies `w` by the zeros around `y`, so `w` has to be finite."""
    if (transposed := layer.transposed()) is None:
        return _scatter_to_x(layer, y, x, w, _ANY_ORDER)
    choice = build.if_else(_is_finite(w), list)
    with build.at_start(walk.body(choice)):
        add_to_y(transposed, x, y, w)
    with build.at_start(walk.body(choice, 1)):
        _scatter_to_x(layer, y, x, w, "none")


def _is_finite(buffer: ir.Value) -> ir.Value:
    def body(element: ir.Value, total: ir.Value) -> ir.Value:
        return arithmetic("maximumf", total, build.value("math.absf", [element]))

    names = [f"i{k}" for k in range(len(types.shape(buffer.type)))]
    buffers.clear(total := buffers.allocate([], types.element(buffer.type)))
    _generic(names, Use(buffer, names), Use(total, []), body=body)
    largest = buffers.load(total, [])
    return build.cmpf("olt", largest, build.constant(math.inf, largest.type))


def _scatter_to_x(layer: Layer, y: ir.Value, x: ir.Value, w: ir.Value, flags: str) -> None:
    nests = _Nests(layer, y, x, w)
    with nests.each_group() as group:
        images = nests.images(group)
        padded = nests.padded(images.buffer)
        nests.contract(
            nests.filters(), nests.outputs(group), nests.slid(padded), layer.alpha, flags
        )
        if padded != images.buffer:
            _generic(images.indices, nests.inside(padded), images, body=_add)


def add_to_w(layer: Layer, y: ir.Value, x: ir.Value, w: ir.Value) -> None:
    nests = _Nests(layer, y, x, w)
    count = build.arith("minui", nests.groups, _PARTIAL_SUMS)
    # The output channels come last, so that the products' vectors can run along them.
    shape = [layer.groups, layer.inputs, *(axis.taps for axis in layer.axes), layer.outputs]
    names, element = ["g", "c", *nests.taps, "o"], types.element(w.type)
    buffers.clear(sums := buffers.allocate([count, *shape], element))
    with loops([count], parallel=1) as (part,):
        total = Use(buffers.lane(sums, part, types.memref(shape, element)), names)
        with loop(part, nests.groups, _PARTIAL_SUMS) as group:
            nests.contract(nests.outputs(group), nests.windows(group), total, 1)
    uses = Use(sums, ["s", *names]), nests.filters()
    _generic(["s", *names], *uses, body=lambda term, old: _add(_scale(term, layer.alpha), old))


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
    return arithmetic("addf", total, term, _ANY_ORDER)


def _scale(value: ir.Value, factor: float) -> ir.Value:
    return value if factor == 1 else arithmetic("mulf", value, factor, _ANY_ORDER)


def _copy(element: ir.Value, _: ir.Value) -> ir.Value:
    """Add zero: LLVM unrolls a plain copy into a `memcpy` a row, and compiles that slowly."""
    return arithmetic("addf", element, 0)


def _split(buffer: ir.Value, axis: int, groups: int) -> ir.Value:
    """View a row-major buffer with a static axis cut into so many groups."""
    extents = build.dims(buffer)
    extents[axis : axis + 1] = groups, types.shape(buffer.type)[axis] // groups
    static, dynamic = build.split_extents(extents)
    parts = [[k + (k > axis)] + [k + 1] * (k == axis) for k in range(len(static) - 1)]
    attributes = {
        "reassociation": ir.ArrayAttr.get([ir.ArrayAttr.get([*map(build.i64, x)]) for x in parts]),
        "static_output_shape": build.i64s(static),
    }
    type_ = types.memref(static, types.element(buffer.type))
    return build.value("memref.expand_shape", [buffer, *dynamic], type_, attributes)


class _Nests:
    """The operands of one adder, for a group of images at a time.

    The loops are `n` for the images, `g` for the groups of channels, `o` and `c` for the output and
    input channels in those, and on each axis the `taps` of a filter and the `places` of a window.
    """

    def __init__(self, layer: Layer, y: ir.Value, x: ir.Value, w: ir.Value) -> None:
        self.layer, self.batch = layer, build.dim(y, 0)
        self.y, self.x = _split(y, 1, layer.groups), _split(x, 1, layer.groups)
        self.w = _split(w, 0, layer.groups)
        self.size = -(-_GROUP_WINDOWS // math.prod(axis.windows for axis in layer.axes))
        self.groups = build.arith("divui", build.add(self.batch, self.size - 1), self.size)
        self.is_padded = any(axis.low or axis.high for axis in layer.axes)
        self.taps, self.places, self.elements = (
            [f"{letter}{k}" for k in range(len(layer.axes))] for letter in "kpi"
        )

    @contextmanager
    def each_group(self) -> Iterator[ir.Value | None]:
        """Take a large image at a time if it needs a padded copy, which then stays in the cache.

        Else the whole batch is one op, shown as None, which leaves all the threads something to do.
        """
        if self.size == 1 and self.is_padded:
            with loops([self.groups], parallel=1) as (group,):
                yield group
        else:
            yield None

    def contract(self, a: Use, b: Use, sums: Use, factor: float, flags: str = _ANY_ORDER) -> None:
        def body(first: ir.Value, second: ir.Value, total: ir.Value) -> ir.Value:
            term = arithmetic("mulf", _scale(first, factor), second, flags)
            return arithmetic("addf", total, term, flags)

        _generic(["n", "g", "o", "c", *self.places, *self.taps], a, b, sums, body=body)

    def filters(self) -> Use:
        return Use(self.w, ["g", *("co" if self.layer.is_transposed else "oc"), *self.taps])

    def _part(self, buffer: ir.Value, group: ir.Value | None) -> ir.Value:
        if group is None:
            return buffer
        part = buffers.Slice.whole(build.dims(buffer))
        part.offsets[0] = first = build.multiply(group, self.size)
        left = build.arith("subi", self.batch, first)
        part.sizes[0] = 1 if self.size == 1 else build.arith("minui", left, self.size)
        return part.view(buffer)

    def outputs(self, group: ir.Value | None) -> Use:
        return Use(self._part(self.y, group), ["n", "g", "o", *self.places])

    def images(self, group: ir.Value | None) -> Use:
        return Use(self._part(self.x, group), ["n", "g", "c", *self.elements])

    def padded(self, images: ir.Value) -> ir.Value:
        """Return zeros in the shape of the padded images, or those if they have no padding."""
        if not self.is_padded:
            return images
        extents = [*build.dims(images)[:3], *(axis.padded for axis in self.layer.axes)]
        buffers.clear(buffer := buffers.allocate(extents, types.element(images.type)))
        return buffer

    def inside(self, padded: ir.Value) -> Use:
        box = buffers.Slice.whole(build.dims(padded))
        box.offsets[3:] = (axis.low for axis in self.layer.axes)
        box.sizes[3:] = (axis.length for axis in self.layer.axes)
        return Use(box.view(padded), ["n", "g", "c", *self.elements])

    def slid(self, padded: ir.Value) -> Use:
        """Index padded images by window and by the tap of the filter that meets the element."""
        indices = []
        for axis, place, tap in zip(self.layer.axes, self.places, self.taps, strict=True):
            offset = tap if self.layer.flipped else f"({axis.taps - 1} - {tap})"
            indices.append(f"{place} * {axis.stride} + {offset} * {axis.dilation}")
        return Use(padded, ["n", "g", "c", *indices])

    def windows(self, group: ir.Value | None) -> Use:
        images = self.images(group)
        if (padded := self.padded(images.buffer)) != images.buffer:
            _generic(images.indices, images, self.inside(padded), body=_copy)
        return self.slid(padded)
