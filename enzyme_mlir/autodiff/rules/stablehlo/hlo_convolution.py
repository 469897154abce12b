"""`stablehlo.convolution`. Both its transposes, and all its batches, are convolutions again."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.rules.stablehlo.common import bilinear
from enzyme_mlir.ir import build, hlo, walk
from enzyme_mlir.ir import hlo_dimensions as dimensions
from enzyme_mlir.ir.hlo_dimensions import Layout, Slide

_NAME = "stablehlo.convolution"


@dataclass(frozen=True)
class _Convolution:
    input: Layout
    kernel: Layout
    output: Layout
    slides: list[Slide]
    feature_groups: int
    batch_groups: int
    attributes: build.Attributes

    @staticmethod
    def of(op: ir.Operation, kernel_extents: list[int]) -> _Convolution:
        source, kernel, output = dimensions.convolution_layouts(op)
        slides = dimensions.slides_of(op, [kernel_extents[axis] for axis in kernel.spatial])
        features, batches = (hlo.integer(op, f"{x}_group_count") for x in ("feature", "batch"))
        return _Convolution(source, kernel, output, slides, features, batches, walk.attributes(op))

    def apply(self, source: ir.Value, kernel: ir.Value, element: ir.Type) -> ir.Value:
        extents = [0] * hlo.rank(source)
        extents[self.output.batch] = hlo.shape(source)[self.input.batch] // self.batch_groups
        extents[self.output.feature] = hlo.shape(kernel)[self.kernel.batch]
        for slide, x, y in zip(self.slides, self.input.spatial, self.output.spatial, strict=True):
            extents[y] = slide.places(hlo.shape(source)[x])
        layouts = (self.input, self.kernel, self.output)
        attributes = {
            **self.attributes,
            **dimensions.slide_attributes(_NAME, self.slides),
            "dimension_numbers": dimensions.convolution_attribute(layouts),
            "feature_group_count": build.i64(self.feature_groups),
            "batch_group_count": build.i64(self.batch_groups),
        }
        return hlo.make("convolution", [source, kernel], extents, element, **attributes)


def _merge(x: ir.Value, axis: int, major: bool) -> ir.Value:
    """Fold the leading axis into what is `axis` without it, as the slower or the faster part."""
    extents = hlo.shape(x)[1:]
    extents[axis] *= hlo.shape(x)[0]
    return hlo.reshape(hlo.move_axis(x, 0, axis + (not major)), extents)


def _split(x: ir.Value, axis: int, count: int, major: bool) -> ir.Value:
    """The converse of `_merge`, for a leading axis of `count`."""
    extents = hlo.shape(x)
    extents[axis] //= count
    extents.insert(axis + (not major), count)
    return hlo.move_axis(hlo.reshape(x, extents), axis + (not major), 0)


@registry.expansion(_NAME)
def _reverse_the_kernel(_: Symbols, op: ir.Operation) -> bool:
    if "window_reversal" not in op.attributes:
        return False
    flags = ir.DenseBoolArrayAttr(op.attributes["window_reversal"])
    spatial = dimensions.convolution_layouts(op)[1].spatial
    axes = [axis for axis, flag in zip(spatial, flags, strict=False) if flag]
    op.operands[1] = hlo.reverse(op.operands[1], axes)
    del op.attributes["window_reversal"]
    return True


@bilinear(_NAME)
def _adjoint(op: ir.Operation, seed: ir.Value, position: int) -> ir.Value:
    source, kernel = op.operands
    c, element = _Convolution.of(op, hlo.shape(kernel)), hlo.element_type(seed)
    extents = [hlo.shape(source)[axis] for axis in c.input.spatial]
    other = hlo.conj(hlo.convert(op.operands[1 - position], element))
    if position == 1:
        slides = list(map(_over_the_seed, c.slides, extents))
        layouts = (c.input.swapped(), c.output.swapped(), c.kernel.swapped())
        back = _Convolution(*layouts, slides, c.batch_groups, c.feature_groups, c.attributes)
        return back.apply(other, seed, element)
    groups = c.feature_groups * c.batch_groups
    if groups > 1:
        other = _merge(_split(other, c.kernel.batch, groups, True), c.kernel.feature, True)
    slides = list(map(Slide.transposed, c.slides, extents))
    back = _Convolution(c.output, c.kernel.swapped(), c.input, slides, groups, 1, c.attributes)
    adjoint = back.apply(seed, hlo.reverse(other, c.kernel.spatial), element)
    if c.batch_groups > 1:
        return _merge(_split(adjoint, c.input.feature, groups, True), c.input.batch, True)
    return adjoint


def _over_the_seed(slide: Slide, extent: int) -> Slide:
    """Return the slide whose window is the seed, and that has one place for each kernel element."""
    places = slide.places(extent)
    needed = hlo.dilated(places, slide.stride) + slide.span - 1
    high = needed - hlo.dilated(extent, slide.input_dilation) - slide.low
    return Slide(places, slide.dilation, slide.low, high, slide.input_dilation, slide.stride)


@Batch.rules(_NAME)
def _batch(b: Batch, op: ir.Operation) -> None:
    """Lanes are more images, more output features or, if both operands have them, more groups."""
    source, kernel = op.operands
    in_source, in_kernel = b.has_lanes(source), b.has_lanes(kernel)
    c, both = _Convolution.of(op, hlo.shape(kernel)[in_kernel:]), in_source and in_kernel
    if both and c.batch_groups == 1:
        source = _merge(source, c.input.feature, True)
        c = replace(c, feature_groups=c.feature_groups * b.size)
    elif in_source:
        source = _merge(source, c.input.batch, both)
        c = replace(c, batch_groups=c.batch_groups * (b.size if both else 1))
    if in_kernel:
        kernel = _merge(kernel, c.kernel.batch, both)
    result = c.apply(source, kernel, hlo.element_type(op.result))
    b.replace(op, [_split(result, c.output.feature if in_kernel else c.output.batch, b.size, both)])
