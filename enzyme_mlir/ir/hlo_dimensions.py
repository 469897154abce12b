"""The attributes that say which axis of a StableHLO op plays which part, as plain data.

They are opaque to these bindings. jaxlib has printed each one that is read here, in its one
canonical spelling.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

from mlir import ir

from enzyme_mlir.ir import build, hlo, types, walk

_FIELDS = {
    "dot": "lhs_batching_dimensions rhs_batching_dimensions "
    "lhs_contracting_dimensions rhs_contracting_dimensions",
    "gather": "offset_dims collapsed_slice_dims operand_batching_dims "
    "start_indices_batching_dims start_index_map index_vector_dim",
    "scatter": "update_window_dims inserted_window_dims input_batching_dims "
    "scatter_indices_batching_dims scatter_dims_to_operand_dims index_vector_dim",
}


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"-?\d+", text)]


def _read(kind: str, attribute: ir.Attribute) -> list[Any]:
    found = dict(re.findall(r"(\w+) = (\[.*?\]|\d+)", str(attribute)))
    return [
        int(found.get(name, 0)) if name.endswith("_dim") else _numbers(found.get(name, ""))
        for name in _FIELDS[kind].split()
    ]


def _write(kind: str, values: Sequence[object]) -> ir.Attribute:
    pairs = zip(_FIELDS[kind].split(), values, strict=True)
    text = ", ".join(f"{name} = {value}" for name, value in pairs if value != [])
    return ir.Attribute.parse(f"#stablehlo.{kind}<{text}>")


@dataclass(frozen=True)
class Dot:
    """The result has the batch axes, then the free axes of the left, then those of the right."""

    left_batch: list[int]
    right_batch: list[int]
    left_summed: list[int]
    right_summed: list[int]

    @staticmethod
    def of(op: ir.Operation) -> Dot:
        return Dot(*_read("dot", op.attributes["dot_dimension_numbers"]))

    def free(self, left: ir.Value, right: ir.Value) -> tuple[list[int], list[int]]:
        return (
            hlo.others(hlo.rank(left), self.left_batch + self.left_summed),
            hlo.others(hlo.rank(right), self.right_batch + self.right_summed),
        )

    def apply(
        self,
        left: ir.Value,
        right: ir.Value,
        element: ir.Type | None = None,
        attributes: build.Attributes | None = None,
    ) -> ir.Value:
        left_free, right_free = self.free(left, right)
        extents = [hlo.shape(left)[axis] for axis in self.left_batch + left_free]
        extents += [hlo.shape(right)[axis] for axis in right_free]
        attributes = {**(attributes or {}), "dot_dimension_numbers": _write("dot", astuple(self))}
        return hlo.make("dot_general", [left, right], extents, element, **attributes)


@dataclass(frozen=True)
class Indexing:
    """How a gather or a scatter pairs the elements of a table with those of its windows."""

    window_axes: list[int]
    """The axes of the gathered or scattered values that run within one window."""
    collapsed: list[int]
    """The axes of the table along which a window has one element, and no axis."""
    table_batch: list[int]
    index_batch: list[int]
    indexed: list[int]
    """The axis of the table for each entry of an index vector."""
    vector_axis: int

    @staticmethod
    def of(op: ir.Operation) -> Indexing:
        kind = op.name.removeprefix("stablehlo.")
        name = "dimension_numbers" if kind == "gather" else "scatter_dimension_numbers"
        return Indexing(*_read(kind, op.attributes[name]))

    def attribute(self, kind: str) -> ir.Attribute:
        """Return the dimension numbers of a "gather" or a "scatter"."""
        return _write(kind, astuple(self))

    def sizes(self, table: ir.Value, updates: ir.Value) -> list[int]:
        """Return the extents of one scattered window, along every axis of the table."""
        axes = hlo.others(hlo.rank(table), self.collapsed + self.table_batch)
        known = {x: hlo.shape(updates)[y] for x, y in zip(axes, self.window_axes, strict=True)}
        return [known.get(axis, 1) for axis in range(hlo.rank(table))]

    def gather(self, table: ir.Value, indices: ir.Value, sizes: Sequence[int]) -> ir.Value:
        extents = [x for axis, x in enumerate(hlo.shape(indices)) if axis != self.vector_axis]
        axes = hlo.others(len(sizes), self.collapsed + self.table_batch)
        for position, axis in zip(self.window_axes, axes, strict=True):
            extents.insert(position, sizes[axis])
        if 0 in hlo.shape(table):
            return hlo.constant(0, types.tensor(extents, hlo.element_type(table)))
        attributes = {
            "dimension_numbers": self.attribute("gather"),
            "slice_sizes": build.i64s(sizes),
        }
        return hlo.make("gather", [table, indices], extents, None, **attributes)

    def scatter(self, table: ir.Value, indices: ir.Value, updates: ir.Value, name: str) -> ir.Value:
        """Combine by `stablehlo.<name>`, or overwrite if that is "second"."""
        attributes = {"scatter_dimension_numbers": self.attribute("scatter")}
        op = build.op("stablehlo.scatter", [table, indices, updates], [table.type], attributes, 2)
        return hlo.combining(op, 0, name)


class Layout(NamedTuple):
    """The axes of a convolution's operand. A kernel's `batch` is its output feature."""

    batch: int
    feature: int
    spatial: list[int]

    def swapped(self) -> Layout:
        return Layout(self.feature, self.batch, self.spatial)


_CONVOLUTION_LETTERS = (("b", "f"), ("o", "i"), ("b", "f"))


def convolution_layouts(op: ir.Operation) -> list[Layout]:
    """Return the layouts of the input, the kernel and the result."""
    groups = re.findall(r"\[(.*?)\]", str(op.attributes["dimension_numbers"]))
    layouts = []
    for group, (batch, feature) in zip(groups, _CONVOLUTION_LETTERS, strict=True):
        names = group.split(", ")
        spatial = [names.index(str(number)) for number in range(len(names) - 2)]
        layouts.append(Layout(names.index(batch), names.index(feature), spatial))
    return layouts


def convolution_attribute(layouts: Sequence[Layout]) -> ir.Attribute:
    groups = []
    for layout, (batch, feature) in zip(layouts, _CONVOLUTION_LETTERS, strict=True):
        names = {layout.batch: batch, layout.feature: feature}
        names.update((axis, str(number)) for number, axis in enumerate(layout.spatial))
        groups.append(", ".join(names[axis] for axis in sorted(names)))
    return ir.Attribute.parse("#stablehlo.conv<[{}]x[{}]->[{}]>".format(*groups))


class Slide(NamedTuple):
    """How a window moves along one axis of an input that is first dilated and padded."""

    size: int
    stride: int = 1
    low: int = 0
    high: int = 0
    input_dilation: int = 1
    dilation: int = 1

    @property
    def span(self) -> int:
        return hlo.dilated(self.size, self.dilation)

    def places(self, extent: int) -> int:
        """Return how many windows fit along an input of this extent."""
        padded = self.low + hlo.dilated(extent, self.input_dilation) + self.high
        return max((padded - self.span) // self.stride + 1, 0)

    def transposed(self, extent: int) -> Slide:
        """Return the slide over the results that meets all that one input element went to."""
        low = self.span - 1 - self.low
        high = hlo.dilated(extent, self.input_dilation) + self.low
        high -= hlo.dilated(self.places(extent), self.stride)
        return Slide(self.size, self.input_dilation, low, high, self.stride, self.dilation)


def _dilation_names(name: str) -> tuple[str, str]:
    if name == "stablehlo.convolution":
        return "lhs_dilation", "rhs_dilation"
    return "base_dilations", "window_dilations"


def slides_of(op: ir.Operation, sizes: Sequence[int] | None = None) -> list[Slide]:
    """Return the slides of a windowed op. A convolution needs the `sizes` of its kernel."""
    sizes = walk.integers(op, "window_dimensions") if sizes is None else sizes
    strides, *dilations = (
        walk.integers(op, name) if name in op.attributes else [1] * len(sizes)
        for name in ("window_strides", *_dilation_names(op.name))
    )
    padding = [0] * (2 * len(sizes))
    if sizes and "padding" in op.attributes:
        given = ir.DenseIntElementsAttr(op.attributes["padding"])
        padding = [given[position] for position in range(len(padding))]
    return list(map(Slide, sizes, strides, padding[::2], padding[1::2], *dilations))


def slide_attributes(name: str, slides: Sequence[Slide]) -> dict[str, ir.Attribute]:
    """Return the attributes that give the op `name` these slides."""
    padding = str([[x.low, x.high] for x in slides]) if slides else ""
    attributes = {
        "window_strides": build.i64s([x.stride for x in slides]),
        "padding": ir.Attribute.parse(f"dense<{padding}> : tensor<{len(slides)}x2xi64>"),
    }
    if name != "stablehlo.convolution":
        attributes["window_dimensions"] = build.i64s([x.size for x in slides])
    if name != "stablehlo.select_and_scatter":
        dilations = ([x.input_dilation for x in slides], [x.dilation for x in slides])
        attributes.update(zip(_dilation_names(name), map(build.i64s, dilations), strict=True))
    return attributes
