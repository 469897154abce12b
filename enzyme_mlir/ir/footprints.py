"""Building tests of whether, and how, the elements of two buffers overlap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.ir import build, llvm, types
from enzyme_mlir.ir.addresses import Metadata, element_bytes, offset_range

OBJECT_START, OBJECT_END = "enzyme.object_start", "enzyme.object_end"
"""Mark an `llvm.ptrtoint` that stands for a bound of the object that the pointer leads into.

Only code that Python calls knows those. In any other, both are the pointer's own address.
"""


def has_footprint(type_: ir.Type) -> bool:
    if not isinstance(type_, ir.MemRefType):
        return types.is_pointer(type_)
    return types.has_identity_layout(type_) or isinstance(type_.layout, ir.StridedLayoutAttr)


def either(likely: ir.Value, otherwise: Callable[[], ir.Value]) -> ir.Value:
    """Build a disjunction that computes its second operand only if it has to."""
    return build.if_else(likely, lambda: [likely], lambda: [otherwise()]).result


def _address(pointer: ir.Value, mark: str | None = None) -> ir.Value:
    address = llvm.address(pointer)
    if mark is not None:
        address.owner.attributes[mark] = ir.UnitAttr.get()
    return build.cast_integer(address, types.index())


def object_bytes(pointer: ir.Value) -> ir.Value:
    return build.arith("subi", _address(pointer, OBJECT_END), _address(pointer, OBJECT_START))


class Footprint(NamedTuple):
    """The bytes that a handle gives access to. A pointer may reach its whole object."""

    handle: ir.Value
    start: ir.Value
    """The address of the first element."""
    sizes: Sequence[ir.Value]
    strides: Sequence[ir.Value]
    """In bytes."""
    has_gaps: bool
    """Whether other bytes may lie between its elements."""
    reach: range | None = None
    """The bytes from `start` that are accessed through a pointer, if those are known."""

    @staticmethod
    def of(handle: ir.Value) -> Footprint:
        type_ = handle.type
        if types.is_pointer(type_):
            return Footprint(handle, _address(handle), [], [], False)
        offset, sizes, strides = Metadata.of(handle)
        size = element_bytes(types.element(type_))
        offset, *strides = (build.arith("muli", x, size) for x in (offset, *strides))
        base = build.value("memref.extract_aligned_pointer_as_index", [handle], types.index())
        plain = types.row_major(types.shape(type_)).strides
        is_plain = types.layout(type_).strides == plain and types.DYNAMIC not in plain
        has_gaps = not (is_plain or types.has_identity_layout(type_))
        return Footprint(handle, build.arith("addi", base, offset), sizes, strides, has_gaps)

    def is_apart_from(self, other: Footprint) -> ir.Value:
        """Build whether no byte is in both. It is exact for two boxes within one array."""
        (start, end), (other_start, other_end) = self._span(), other._span()
        first, last = build.arith("maxui", start, other_start), build.arith("minui", end, other_end)
        is_apart = build.cmpi("ule", last, first)
        if self._is_pointer and other._is_pointer and None in (self.reach, other.reach):
            differ = build.cmpi("ne", self.start, other.start)
            return build.all_of(
                [is_apart, build.arith("ori", differ, build.cmpi("eq", self.start, 0))]
            )
        if self._is_pointer or other._is_pointer or not (self.has_gaps or other.has_gaps):
            return is_apart
        return either(is_apart, lambda: self._interleaves_with(other))

    def lanes_are_apart_from(self, other: Footprint, lanes: int) -> ir.Value:
        """Build whether the two meet only where their first `lanes` indices agree."""
        found = []
        for axis in range(lanes):
            sides = [(self, other)] if other is self else [(self, other), (other, self)]
            found += [a._first(axis).is_apart_from(b._rest(axis)) for a, b in sides]
            found.append(build.cmpi("eq", self._step(axis), other._step(axis)))
        return build.all_of(found)

    def has_distinct_elements(self) -> ir.Value:
        return self.lanes_are_apart_from(self, len(self.sizes))

    @property
    def _is_pointer(self) -> bool:
        return types.is_pointer(self.handle.type)

    def _step(self, axis: int) -> ir.Value:
        """Return a stride, or 0 if no element is reached by it."""
        is_used = build.cmpi("sgt", self.sizes[axis], 1)
        return build.select(is_used, self.strides[axis], build.index(0))

    def _first(self, axis: int) -> Footprint:
        """Return the part whose indices up to `axis` are 0."""
        leading = [build.arith("minsi", size, 1) for size in self.sizes[: axis + 1]]
        return self._replace(sizes=[*leading, *self.sizes[axis + 1 :]])

    def _rest(self, axis: int) -> Footprint:
        """Return the part whose indices before `axis` are 0, and whose index there is not."""
        sizes = list(self._first(axis).sizes)
        sizes[axis] = build.arith("subi", self.sizes[axis], sizes[axis])
        return self._replace(start=build.arith("addi", self.start, self.strides[axis]), sizes=sizes)

    def _hull(self, strides: Sequence[ir.Value]) -> tuple[ir.Value, ir.Value]:
        first, last = offset_range(self.start, self.sizes, strides)
        return first, build.arith("addi", last, element_bytes(types.element(self.handle.type)))

    def _span(self) -> tuple[ir.Value, ir.Value]:
        if self.reach is not None:
            start, end = self.reach.start, self.reach.stop
            return build.arith("addi", self.start, start), build.arith("addi", self.start, end)
        if self._is_pointer:
            return _address(self.handle, OBJECT_START), _address(self.handle, OBJECT_END)
        start, end = self._hull(self.strides)
        has_elements = build.all_of(build.cmpi("ne", size, 0) for size in self.sizes)
        return start, build.select(has_elements, end, start)

    def _interleaves_with(self, other: Footprint) -> ir.Value:
        """Build whether, modulo one of the strides, the two lie in ranges that do not meet."""
        candidates = [*self.strides, *other.strides]

        def attempt(position: ir.Value, found: list[ir.Value]) -> list[ir.Value]:
            stride = candidates[0]
            for k, candidate in enumerate(candidates[1:], 1):
                stride = build.select(build.cmpi("eq", position, k), candidate, stride)
            size = build.arith("maxsi", stride, build.arith("subi", 0, stride))
            period = build.arith("maxui", size, 1)
            (start, end), (other_start, other_end) = (
                each._hull([build.arith("remsi", x, period) for x in each.strides])
                for each in (self, other)
            )
            lead = build.arith("remsi", build.arith("subi", other_start, start), period)
            lead = build.arith("remui", build.arith("addi", lead, period), period)
            reach = build.arith("addi", lead, build.arith("subi", other_end, other_start))
            follows = build.cmpi("sle", build.arith("subi", end, start), lead)
            is_apart = build.arith("andi", follows, build.cmpi("sle", reach, period))
            return [build.arith("ori", found[0], is_apart)]

        none = build.truth(False)
        return build.for_loop(0, len(candidates), [none], attempt).result if candidates else none


def correspond(primals: Sequence[Footprint], shadows: Sequence[Footprint]) -> ir.Value:
    """Build whether one or two shadows are known to overlap just where their primals do.

    They are if all distances among the shadows, in their first lane, are the same multiple of those
    among the primals, or if each pair is one view given twice.
    """
    first, last = primals[0], primals[-1]
    if types.element(first.handle.type) != types.element(last.handle.type):
        return build.truth(False)
    steps, shadow_steps = (
        [[x._step(k) for k in range(-len(y.sizes), 0)] for x, y in zip(side, primals, strict=True)]
        for side in (primals, shadows)
    )
    shift, shadow_shift = (build.arith("subi", x[-1].start, x[0].start) for x in (primals, shadows))
    if first._is_pointer:
        return build.cmpi("eq", shift, shadow_shift)
    found = _are_proportional(sum(steps, [shift]), sum(shadow_steps, [shadow_shift]))
    if len(primals) == 1 or len(first.sizes) != len(last.sizes):
        return found
    pairs = [zip(*side, strict=True) for side in (steps, shadow_steps)]
    same = [build.cmpi("eq", a, b) for side in pairs for a, b in side]
    return build.arith(
        "ori",
        found,
        build.all_of([*same, build.cmpi("eq", shift, 0), build.cmpi("eq", shadow_shift, 0)]),
    )


def _are_proportional(these: Sequence[ir.Value], those: Sequence[ir.Value]) -> ir.Value:
    """Build whether one factor, which is not 0, turns `these` into `those`."""
    unit = scaled = build.index(1)
    for this, that in zip(these, those, strict=True):
        is_zero = build.cmpi("eq", this, 0)
        unit, scaled = build.select(is_zero, unit, this), build.select(is_zero, scaled, that)
    found = [
        build.cmpi("eq", build.arith("muli", this, scaled), build.arith("muli", that, unit))
        for this, that in zip(these, those, strict=True)
    ]
    return build.all_of([*found, build.cmpi("ne", scaled, 0)])
