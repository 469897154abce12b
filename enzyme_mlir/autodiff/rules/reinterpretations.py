"""Views that spell out an offset and strides, as `expand-strided-metadata` writes them.

Those numbers suit the primal buffer alone: its shadow may start elsewhere, and with lanes it has
other strides. So while it is transformed, a `memref.reinterpret_cast` is an `enzyme.reinterpret`,
which counts from the first element of its source, and names the strides that it expects there. So
it can be applied to a shadow as it stands, and `ir.layouts` finds the same elements there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.behaviour import REINTERPRET, STRIDED_VIEWS
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.autodiff import assertions, registry
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.addresses import layout_of
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.ir.layouts import Part, relocate

_METADATA = "memref.extract_strided_metadata"
_ALLOCATION_USERS = (
    "memref.dealloc",
    "memref.extract_aligned_pointer_as_index",
    "memref.reinterpret_cast",
)
"""These see only the allocation behind their operand, so any view of it will do."""
_KEEP_OFFSET = STRIDED_VIEWS - {"arith.select"}
"""Views that start where their operand does, or for a subview, a stated way into it."""
_MISFIT = "a buffer is reinterpreted in a way that the layout of its shadow or its lanes rules out"


class _View(NamedTuple):
    """The operands of an `enzyme.reinterpret`. They leave out the lanes, which pass through."""

    source: ir.Value
    offset: Extent
    sizes: Sequence[Extent]
    strides: Sequence[Extent]
    expected: Sequence[Extent]

    @staticmethod
    def of(op: ir.Operation) -> _View:
        (source,), (offset,), *rest = walk.segments(op)
        return _View(source, offset, *rest)

    def build(self, type_: ir.Type) -> ir.Value:
        groups = [[self.offset], self.sizes, self.strides, self.expected]
        operands = [self.source, *(build.index(x) for group in groups for x in group)]
        return build.value(REINTERPRET, operands, type_, build.segment_sizes(1, *map(len, groups)))


def _layout(buffer: ir.Value) -> tuple[Extent, list[Extent]]:
    """Return the offset and the strides of `buffer`, from its type as far as that tells."""
    if types.has_identity_layout(buffer.type):
        extents = build.dims(buffer)
        return 0, [build.product(extents[axis + 1 :]) for axis in range(len(extents))]
    offset, strides = layout_of(buffer)
    return _offset_by_source(buffer) if _derives_offset(buffer) else offset, strides


def _derives_offset(buffer: ir.Value) -> bool:
    op = walk.definer(buffer)
    is_view = op is not None and op.name in _KEEP_OFFSET and types.is_strided(op.operands[0].type)
    return is_view and types.layout(buffer.type).offset == types.DYNAMIC


def _offset_by_source(view: ir.Value) -> Extent:
    """Count from the offset that the type of the source states, which lanes will not move."""
    op = view.owner.operation
    offset, strides = _layout(op.operands[0])
    starts = buffers.Slice.of(op).offsets if op.name == "memref.subview" else []
    for start, stride in zip(starts, strides, strict=False):
        offset = build.arith("addi", offset, build.arith("muli", start, stride))
    return offset


@registry.expansion(_METADATA)
def _metadata(_: Symbols, op: ir.Operation) -> bool:
    """Do without the base buffer, which lanes cannot join, and without asking what a type says."""
    source, (base, *numbers) = op.operands[0], op.results
    is_derived = walk.is_used(numbers[0]) and _derives_offset(source)
    if not (walk.is_used(base) or is_derived or types.has_identity_layout(source.type)):
        return False
    offset, strides = _layout(source)
    for user, position in [(use.owner.operation, use.operand_number) for use in base.uses]:
        if user.name in _ALLOCATION_USERS:
            user.operands[position] = source
    if walk.is_used(base):
        start = _View(source, build.arith("subi", 0, offset), [], [], strides)
        base.replace_all_uses_with(start.build(base.type))
    for old, new in zip(numbers, [offset, *build.dims(source), *strides], strict=True):
        old.replace_all_uses_with(build.index(new))
    op.erase()
    return True


@registry.replacement("memref.reinterpret_cast")
def _reinterpret(op: ir.Operation) -> list[ir.Value] | None:
    source, view = op.operands[0], buffers.Slice.of(op)
    if not types.is_memref(source.type) or not types.is_strided(source.type):
        return None
    start, expected = _layout(source)
    offset = build.arith("subi", view.offsets[0], start)
    return [_View(source, offset, view.sizes, view.strides, expected).build(op.result.type)]


def lower_reinterpretations(function: ir.Operation) -> bool:
    """Turn each `enzyme.reinterpret` into a `memref.reinterpret_cast`. Return whether any was."""
    found = walk.named(function, REINTERPRET)
    for op in found:
        with build.before(op):
            rewrite.replace(op, [_lowered(_View.of(op), op.result.type)])
    return bool(found)


def _lowered(view: _View, type_: ir.Type) -> ir.Value:
    source = view.source
    (start, strides), extents = _layout(source), build.dims(source)
    lanes = len(strides) - len(view.expected)
    part = Part(view.offset, view.sizes, view.strides)
    if lanes or not _is_as_expected(view, strides):
        part, fits = relocate(part, extents[lanes:], view.expected, strides[lanes:], lanes > 0)
        build.require(fits, _MISFIT)
    found = [build.arith("addi", start, part.offset), *strides[:lanes], *part.strides]
    wanted = types.layout(type_)
    offset, *steps = map(_as_stated, [wanted.offset, *wanted.strides], found)
    pairs = zip(types.shape(type_), [*extents[:lanes], *view.sizes], strict=True)
    sizes = [value if number == types.DYNAMIC else number for number, value in pairs]
    return buffers.Slice([offset], sizes, steps).apply("memref.reinterpret_cast", [source], type_)


def _is_as_expected(view: _View, strides: Sequence[Extent]) -> bool:
    """Whether the source has the expected strides by its type, or is where they were read from."""

    def is_own(expected: Extent) -> bool:
        query = None if isinstance(expected, int) else walk.definer(expected)
        return query is not None and query.name == _METADATA and query.operands[0] == view.source

    pairs = zip(strides, view.expected, strict=True)
    return types.has_identity_layout(view.source.type) or all(
        isinstance(stride, int) or is_own(expected) for stride, expected in pairs
    )


def _as_stated(number: int, value: Extent) -> Extent:
    """Return an offset or a stride in the form that the type of the view has it."""
    if number == types.DYNAMIC:
        return build.index(value)
    assertions.same_extents([value], [number], _MISFIT)
    return number
