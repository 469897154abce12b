"""Questions about types, and the types that lanes, layouts and stacks give rise to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

DYNAMIC: int = ir.ShapedType.get_dynamic_size()
"""Marks an extent, stride or offset that is known only at run time."""

_STACK_PREFIX = "Cache<"


def index() -> ir.Type:
    return ir.IndexType.get()


def integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def element_or_self(type_: ir.Type) -> ir.Type:
    """Return the element type of a tensor, memref or vector, and any other type unchanged."""
    return type_.element_type if isinstance(type_, ir.ShapedType) else type_


def shape(type_: ir.Type) -> list[int]:
    """Return the shape of a ranked tensor or memref. All else, vectors too, is one element."""
    return list(type_.shape) if isinstance(type_, (ir.RankedTensorType, ir.MemRefType)) else []


def element(type_: ir.Type) -> ir.Type:
    """Return what each position of `shape(type_)` holds."""
    return type_.element_type if isinstance(type_, (ir.RankedTensorType, ir.MemRefType)) else type_


def is_tensor(type_: ir.Type) -> bool:
    return isinstance(type_, ir.RankedTensorType)


def is_memref(type_: ir.Type) -> bool:
    return isinstance(type_, ir.MemRefType)


def is_unranked(type_: ir.Type) -> bool:
    return isinstance(type_, (ir.UnrankedTensorType, ir.UnrankedMemRefType))


def is_pointer(type_: ir.Type) -> bool:
    return type(type_).__name__ in ("Type", "PointerType") and str(type_).startswith("!llvm.ptr")


def is_aggregate(type_: ir.Type) -> bool:
    """Whether this is a struct or array of the `llvm` dialect."""
    kinds = ("!llvm.struct", "!llvm.array")
    return type(type_).__name__ in ("Type", "StructType") and str(type_).startswith(kinds)


def array_parts(type_: ir.Type) -> tuple[int, ir.Type] | None:
    """Return the length and the element of an `!llvm.array`. The bindings have no accessors."""
    if not is_aggregate(type_) or not (text := str(type_)).startswith("!llvm.array"):
        return None
    count, _, entry = text.removeprefix("!llvm.array<")[:-1].partition(" x ")
    return int(count), members(ir.Type.parse(f"!llvm.struct<({entry})>", type_.context))[0]


def members(type_: ir.Type) -> list[ir.Type]:
    """Return the types in an aggregate. Any other type has none."""
    if not is_aggregate(type_):
        return []
    if (array := array_parts(type_)) is not None:
        return [array[1]] * array[0]
    from mlir.dialects import llvm

    body = llvm.StructType(type_).body or []  # type: ignore[attr-defined]
    return [member.maybe_downcast() for member in body]


def is_stack(type_: ir.Type) -> bool:
    return (
        isinstance(type_, ir.OpaqueType)
        and type_.dialect_namespace == "enzyme"
        and type_.data.startswith(_STACK_PREFIX)
    )


def is_handle(type_: ir.Type) -> bool:
    """Whether a value of this type refers to mutable memory."""
    if isinstance(type_, (ir.FloatType, ir.IndexType, ir.IntegerType, ir.RankedTensorType)):
        return False
    return (
        isinstance(type_, (ir.MemRefType, ir.UnrankedMemRefType))
        or is_stack(type_)
        or is_pointer(type_)
    )


def stack_of(type_: ir.Type) -> ir.Type:
    """Return `!enzyme.Cache<type_>`."""
    return ir.OpaqueType.get("enzyme", f"{_STACK_PREFIX}{type_}>")


def stack_entry(stack: ir.Type) -> ir.Type:
    """Return `t` for `!enzyme.Cache<t>`."""
    assert isinstance(stack, ir.OpaqueType)
    return ir.Type.parse(stack.data[len(_STACK_PREFIX) : -1], stack.context)


def contents(type_: ir.Type) -> ir.Type:
    """Return what a stack, tensor, memref or vector holds, and any other type unchanged."""
    return stack_entry(type_) if is_stack(type_) else element_or_self(type_)


def holds_handles(type_: ir.Type) -> bool:
    """Whether this is a buffer or stack whose entries are handles themselves."""
    return is_handle(type_) and not is_pointer(type_) and is_handle(contents(type_))


def is_differentiable(type_: ir.Type) -> bool:
    """Whether the type is, holds or may point to floating-point numbers."""
    while (inner := contents(type_)) != type_:
        type_ = inner
    if isinstance(type_, ir.ComplexType):
        type_ = type_.element_type
    if is_aggregate(type_):
        return any(map(is_differentiable, set(members(type_))))
    return isinstance(type_, ir.FloatType) or is_pointer(type_)


def is_dynamic(type_: ir.Type) -> bool:
    """Whether some part of the shape is known only at run time."""
    return is_unranked(type_) or DYNAMIC in shape(type_)


def byte_size(type_: ir.Type) -> int | None:
    """Return the bytes that a number takes in memory, or None for any other type."""
    if isinstance(type_, ir.ComplexType):
        return 2 * (byte_size(type_.element_type) or 0)
    if isinstance(type_, (ir.FloatType, ir.IntegerType)):
        return (type_.width + 7) // 8
    return 8 if isinstance(type_, ir.IndexType) else None


def tensor(extents: Sequence[int], element_type: ir.Type) -> ir.Type:
    return ir.RankedTensorType.get(list(extents), element_type)


def with_shape(type_: ir.Type, extents: Sequence[int]) -> ir.Type:
    """Return a tensor or row-major memref type like `type_` that has these extents."""
    if is_memref(type_):
        return memref(extents, element(type_), like=type_)
    return tensor(extents, element(type_))


def with_element(type_: ir.Type, element_type: ir.Type) -> ir.Type:
    """Return a scalar, vector or tensor type like `type_` that holds `element_type`."""
    if isinstance(type_, ir.RankedTensorType):
        return tensor(type_.shape, with_element(type_.element_type, element_type))
    if isinstance(type_, ir.VectorType):
        return ir.VectorType.get(type_.shape, element_type, scalable=type_.scalable_dims)
    return element_type


class Layout(NamedTuple):
    """The strides and offset of a memref, in elements. Each may be `DYNAMIC`."""

    strides: list[int]
    offset: int


def times(a: int, b: int) -> int:
    """Multiply two extents or strides, either of which may be `DYNAMIC`."""
    if a == 0 or b == 0:
        return 0
    return DYNAMIC if DYNAMIC in (a, b) else a * b


def row_major(extents: Sequence[int]) -> Layout:
    strides, stride = [], 1
    for extent in reversed(extents):
        strides.append(stride)
        stride = times(stride, extent)
    return Layout(strides[::-1], 0)


def layout(type_: ir.Type) -> Layout:
    assert isinstance(type_, ir.MemRefType)
    strides, offset = type_.get_strides_and_offset()
    return Layout(list(strides), offset)


def is_strided(type_: ir.Type) -> bool:
    """Whether this is a memref that has a `layout`."""
    try:
        return is_memref(type_) and bool(layout(type_))
    except RuntimeError:
        return False


def is_contiguous(type_: ir.Type) -> bool:
    """Whether the rows of a tensor or memref of this type always follow one another."""
    if not is_memref(type_) or has_identity_layout(type_):
        return True
    strides = row_major(shape(type_)).strides
    return is_strided(type_) and DYNAMIC not in strides and layout(type_).strides == strides


def admits_row_major(type_: ir.Type) -> bool:
    """Whether a row-major buffer of its shape can be cast to this memref type."""
    (strides, offset), plain = layout(type_), row_major(shape(type_))
    pairs = zip([offset, *strides], [plain.offset, *plain.strides], strict=True)
    return all(wanted in (DYNAMIC, made) for wanted, made in pairs)


def has_identity_layout(type_: ir.Type) -> bool:
    assert isinstance(type_, ir.MemRefType)
    attribute = type_.layout
    return isinstance(attribute, ir.AffineMapAttr) and attribute.value == ir.AffineMap.get_identity(
        type_.rank
    )


def memref(
    extents: Sequence[int],
    element_type: ir.Type,
    strided: Layout | None = None,
    like: ir.Type | None = None,
) -> ir.Type:
    """Return a memref type, in the memory space of `like` if that is given."""
    attribute = ir.StridedLayoutAttr.get(strided.offset, strided.strides) if strided else None
    space = like.memory_space if isinstance(like, ir.MemRefType) else None
    return ir.MemRefType.get(list(extents), element_type, attribute, space)


def any_layout(type_: ir.Type) -> ir.Type:
    """Return the type to which a memref of this shape can be cast, whatever its strides."""
    extents = shape(type_)
    return memref(extents, element(type_), Layout([DYNAMIC] * len(extents), DYNAMIC), type_)


def with_contents(container: ir.Type, entry: ir.Type) -> ir.Type:
    """Return a stack or memref type like `container` that holds `entry`."""
    if isinstance(container, ir.MemRefType):
        return ir.MemRefType.get(container.shape, entry, container.layout, container.memory_space)
    return stack_of(entry)


def loosened(type_: ir.Type) -> ir.Type:
    """Return `type_` with any layout allowed for the buffer of numbers that it is or holds."""
    if holds_handles(type_):
        return with_contents(type_, loosened(contents(type_)))
    return any_layout(type_) if is_memref(type_) else type_


def with_lanes(type_: ir.Type, lanes: Sequence[int]) -> ir.Type:
    """Return the type of `lanes` values of `type_`, with the lanes as leading dimensions.

    A memref gets the identity layout. A stack or buffer of handles stays single, and its entries
    gain the lanes.
    """
    if is_stack(type_) or holds_handles(type_):
        entry = with_lanes(contents(type_), lanes)
        return with_contents(type_, loosened(entry))
    return with_shape(type_, [*lanes, *shape(type_)])
