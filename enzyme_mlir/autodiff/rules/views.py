"""Views of buffers, and the questions and reshapes that buffers and tensors have in common."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.autodiff import assertions, registry
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.ir import buffers, build, types, walk
from enzyme_mlir.ir.buffers import Slice

_EXPANDED = {"memref.assume_alignment", "memref.reinterpret_cast"}
_VIEWS = [*sorted(behaviour.VIEWS - {"arith.select", *_EXPANDED}), "llvm.mlir.zero", "ub.poison"]


@Forward.rules(*_VIEWS)
def _view_forward(f: Forward, op: ir.Operation) -> None:
    if types.is_handle(op.result.type):
        f.repeat(op, [0][: len(op.operands)])


@Reverse.rules(*_VIEWS, "memref.dealloc")
def _view_reverse(r: Reverse, op: ir.Operation) -> None:
    """The shadow of a view is the same view of the shadow, and is freed at its allocation."""


def _groups_attribute(groups: Sequence[Sequence[int]]) -> ir.Attribute:
    return ir.ArrayAttr.get([ir.ArrayAttr.get(list(map(build.i64, group))) for group in groups])


def regroup(
    source: ir.Value, groups: Sequence[Sequence[int]], extents: Sequence[build.Extent]
) -> ir.Value:
    """Collapse or expand a tensor or row-major buffer. `groups` has the axes of the higher rank."""
    static, dynamic = build.split_extents(extents)
    type_, rank = types.with_shape(source.type, static), len(types.shape(source.type))
    if rank == len(extents):
        return buffers.cast(source, type_)
    dialect = "memref" if types.is_memref(type_) else "tensor"
    attributes = {"reassociation": _groups_attribute(groups)}
    if rank > len(extents):
        return build.value(f"{dialect}.collapse_shape", [source], type_, attributes)
    attributes["static_output_shape"] = build.i64s(static)
    return build.value(f"{dialect}.expand_shape", [source, *dynamic], type_, attributes)


@registry.replacement("memref.reshape", "tensor.reshape")
def _reshape(op: ir.Operation) -> list[ir.Value] | None:
    """Flatten, then expand: unlike `memref.reshape`, both work on any strides."""
    source, sizes = op.operands
    if types.is_unranked(source.type) or types.is_unranked(op.result.type):
        return None
    old, new = types.shape(source.type), types.shape(op.result.type)
    flat_old, flat_new = ([types.DYNAMIC if types.DYNAMIC in x else prod(x)] for x in (old, new))

    def size(axis: int) -> ir.Value:
        return build.cast_integer(buffers.load(sizes, [build.index(axis)]), types.index())

    extents = [size(axis) if x == types.DYNAMIC else x for axis, x in enumerate(new)]
    line = regroup(source, [range(len(old))] if old else [], flat_old)
    line = buffers.cast(line, types.with_shape(source.type, flat_new))
    return [buffers.cast(regroup(line, [range(len(new))] if new else [], extents), op.result.type)]


def _is_container(op: ir.Operation) -> bool:
    """A buffer of handles keeps its shape when batched: the lanes are in what it holds."""
    return types.holds_handles(op.operands[0].type)


@Batch.rules("memref.cast", "memref.dealloc", "memref.memory_space_cast", behaviour.REINTERPRET)
@Batch.rules("tensor.bitcast", "tensor.cast", "enzyme.ignore_derivatives", "ub.poison")
def _batch_as_it_stands(b: Batch, op: ir.Operation) -> None:
    b.retype(op.results)


@Batch.rules("memref.dim", "tensor.dim")
def _batch_dim(b: Batch, op: ir.Operation) -> None:
    if b.has_lanes(op.operands[1]):
        b.lane_by_lane(op)
    elif not _is_container(op):
        op.operands[1] = build.arith("addi", op.operands[1], 1)


@Batch.rules("memref.subview", "memref.transpose")
def _batch_view(b: Batch, op: ir.Operation) -> None:
    if _is_container(op):
        b.retype(op.results)
    elif op.name == "memref.subview":
        part = Slice.of(op).under(0, b.size)
        b.replace(op, [part.apply(op.name, [op.operands[0]], b.batched_type(op.result.type))])
    else:
        order = [1 + axis for axis in buffers.permutation_of(op)]
        b.replace(op, [buffers.transpose(op.operands[0], [0, *order])])


@Batch.rules(*(f"{x}.{y}_shape" for x in ("memref", "tensor") for y in ("collapse", "expand")))
def _batch_reshape(b: Batch, op: ir.Operation) -> None:
    source, *sizes = op.operands
    if any(map(b.has_lanes, sizes)):
        b.lane_by_lane(op)
        return
    b.retype(op.results)
    if _is_container(op):
        return
    groups = [[0], *([axis + 1 for axis in group] for group in buffers.groups_of(op))]
    if len(groups) == 1:
        # One side had rank 0, so the other's dimensions are all 1, and join the lanes.
        groups = [list(range(max(len(types.shape(x.type)) for x in (source, op.result))))]
    op.attributes["reassociation"] = _groups_attribute(groups)
    if "static_output_shape" in op.attributes:
        extents = [b.size, *walk.integers(op, "static_output_shape")]
        op.attributes["static_output_shape"] = build.i64s(extents)
    elif types.is_memref(source.type):
        message = "a buffer with lanes is reshaped, but its other dimensions are not contiguous"
        assertions.can_collapse(source, groups, message)
