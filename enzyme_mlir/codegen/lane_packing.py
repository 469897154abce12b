"""Gives a derivative its shadows with their lanes adjacent, where its loops reach each many times.

                                %fast = %dx if its lanes are adjacent, else a copy in which they are
    call @derivative(%dx)  =>   call @derivative(%fast)
                                copy %fast back, if it is a copy

Lanes that lie apart move one by one at every access, and a stride that is not known keeps adjacent
ones from the kernels of contractions. Lanes that straddle two cache lines, as most do in NumPy's
arrays, are copied too if they fit the cache, where that is what they wait for. Only the
box that the loops reach is copied, which may be a small window of the buffer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from mlir import ir

from enzyme_mlir.analysis.dependences import Dependences, by_function
from enzyme_mlir.analysis.dependences.model import WRAPPED, Model
from enzyme_mlir.analysis.extrema import greatest, least, symbols_in
from enzyme_mlir.analysis.indices import Element
from enzyme_mlir.analysis.joins import Range, controls
from enzyme_mlir.analysis.polynomial_builder import PolynomialBuilder, leaf_of
from enzyme_mlir.analysis.polynomials import Polynomial
from enzyme_mlir.autodiff.iterations import slice_of
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.dialect.marks import generated_functions
from enzyme_mlir.ir import buffers, build, remarks, rewrite, symbols, types, walk
from enzyme_mlir.ir.addresses import Span, element_bytes, layout_of
from enzyme_mlir.ir.loops import mark_minor

_READERS = ("enzyme.read", "memref.dim")
_MIN_REPEATS = 8
_MIN_BYTES = 1 << 13
"""A smaller buffer is not worth aligning."""
_MAX_ARGUMENT = 1 << 31
"""The bounds of a box are trusted not to overflow if they are made of smaller numbers."""

_Box = list[tuple[Polynomial, Polynomial] | None]
"""For each axis but the lanes: the least and the greatest subscript, if they are known."""
_Range = tuple[ir.Value, ir.Value]


def pack_lanes(module: ir.Operation, target: Target) -> None:
    wide = [x for x in generated_functions(module) if walk.named(x, "enzyme.read", "enzyme.write")]
    uses = symbols.references(module) if wide else {}

    def runs_once(call: ir.Operation) -> bool:
        """Only then is it safe to spend as much time on a buffer as its caller has."""
        caller = walk.function_of(call)
        if call.name != "func.call" or caller is None or walk.symbol_name(caller) in uses:
            return False
        return all(x.name == "scf.if" for x in walk.around(call, caller))

    plans = []
    for facts, _ in by_function(walk.terminator(walk.body(x)) for x in wide):
        function = facts.aliasing.function
        if (calls := uses.get(walk.symbol_name(function), [])) and all(map(runs_once, calls)):
            found = (_plan(x, facts, target) for x in walk.body(function).arguments)
            plans += [(function, calls, k, x) for k, x in enumerate(found) if x is not None]
    for function, calls, position, packing in plans:
        remarks.remark(function, f"packed the lanes of argument {position}, if they lie badly")
        walk.body(function).arguments[position].set_type(packing.type)
        rewrite.refresh_signature(function)
        for call in calls:
            packing.install(call, position)


def _plan(shadow: ir.Value, facts: Dependences, target: Target) -> _Packing | None:
    type_, users = shadow.type, walk.users(shadow)
    if not types.is_strided(type_) or any(x.name not in (*_READERS, "enzyme.write") for x in users):
        return None
    extents, accesses = types.shape(type_), {x: y for x in users if (y := Element.of(x))}
    if (
        len(extents) < 2
        or ir.MemRefType(type_).memory_space is not None
        or not simd.is_packed(type_)
        or simd.register_type(extents[:1], types.element(type_)) is None
        or any(len(x.indices) != len(extents) - 1 for x in accesses.values())
        or not any(_repeats(op, element) for op, element in accesses.items())
    ):
        return None
    is_written = any(x.name not in _READERS for x in users)
    (access,) = facts.accesses_in(next(iter(accesses)))
    if access.memory.shared or (is_written and not access.base.is_injective):
        return None
    if (packed := _packed_type(type_, target)) is None:
        return None
    return _Packing(packed, _box(accesses, facts.model), is_written, target)


def _packed_type(given: ir.Type, target: Target) -> ir.Type | None:
    """Return a type for both a copy and a buffer with adjacent lanes, if a copy can be better."""
    extents, (strides, offset) = types.shape(given), types.layout(given)
    if strides[0] != 1:
        layout = types.Layout([1, *[types.DYNAMIC] * (len(extents) - 1)], types.DYNAMIC)
        return types.memref(extents, types.element(given), layout)
    *rows, _ = types.row_major([*extents[1:], extents[0]]).strides
    pairs = zip([offset, *strides[1:]], [0, *rows], strict=True)
    admits_copy = all(stated in (own, types.DYNAMIC) for stated, own in pairs)
    return given if admits_copy and _lane_bytes(given) % target.cache_line_bytes == 0 else None


def _box(accesses: Mapping[ir.Operation, Element], model: Model) -> _Box:
    """Bound the subscripts of `accesses`, in terms of the arguments of their function."""
    scopes = [model.scope(op.block) for op in accesses]

    def bound(indices: Sequence[ir.Value], is_least: bool) -> Polynomial | None:
        find, name = (least, "minsi") if is_least else (greatest, "maxsi")
        pairs = zip(indices, scopes, strict=True)
        found = dict.fromkeys(find(model, model.exact(model.of(x)), at, 0) for x, at in pairs)
        known = [x for x in found if x is not None and _is_of_arguments(x)]
        return reduce(partial(model.apply, name), known) if len(known) == len(found) else None

    axes = zip(*(x.indices for x in accesses.values()), strict=True)
    ends = ((bound(axis, is_least=True), bound(axis, is_least=False)) for axis in axes)
    return [None if low is None or high is None else (low, high) for low, high in ends]


def _is_of_arguments(value: Polynomial) -> bool:
    parts = symbols_in(value)
    return not any(x.operation == WRAPPED or (x.value and walk.definer(x.value)) for x in parts)


def _lane_bytes(type_: ir.Type) -> int:
    return types.shape(type_)[0] * element_bytes(types.element(type_))


def _repeats(access: ir.Operation, element: Element) -> bool:
    """Whether it lies in more loops than it has subscripts, and neither depend on memory."""
    loops = [x for x in walk.ancestors(access) if x.name == "scf.for"]
    count = sum(Range.of(x).static_count() not in range(_MIN_REPEATS) for x in loops)
    if count <= len(element.indices):
        return False
    sources = slice_of(
        [*element.indices, *(x for loop in loops for x in controls(loop))], loops[-1]
    )
    return all(x is None or x.name != "memref.load" for x in map(walk.definer, sources))


@dataclass(frozen=True)
class _Packing:
    type: ir.Type
    """What the derivative now takes."""
    box: _Box
    is_written: bool
    target: Target

    def install(self, call: ir.Operation, position: int) -> None:
        operands = list(call.operands)
        given = operands[position]

        def pack() -> list[ir.Value]:
            lanes, *extents = build.dims(given)
            packed = buffers.allocate_lanes([lanes], extents, types.element(self.type))
            _copy(given, packed, ranges)
            return [buffers.cast(packed, self.type)]

        def unpack() -> list[ir.Value]:
            if self.is_written:
                _copy(call.operands[position], given, ranges)
            buffers.free(call.operands[position])
            return []

        with ir.InsertionPoint(call), remarks.scaffolding(call):
            ranges = self._ranges(given, operands)
            if types.layout(given.type).strides[0] not in (1, types.DYNAMIC):
                is_copied, (call.operands[position],) = build.truth(True), pack()
            else:
                is_copied = self._is_slow(given)
                choice = build.if_else(is_copied, pack, lambda: [buffers.cast(given, self.type)])
                call.operands[position] = choice.result
        with ir.InsertionPoint.after(call), remarks.scaffolding(call):
            build.if_else(is_copied, unpack)

    def _ranges(self, given: ir.Value, operands: Sequence[ir.Value]) -> list[_Range]:
        """Build the part of each axis of `given` that a call with these operands may reach."""
        builder, sizes = PolynomialBuilder(), []
        for symbol in symbols_in(*(x for ends in self.box for x in ends or ())):
            if symbol.value is not None:
                operand = operands[ir.BlockArgument(symbol.value).arg_number]
                builder.learn(Polynomial.of(symbol), number := leaf_of(symbol, operand))
                sizes += [build.value("math.absi", [number])] * (number.type == types.index())
        is_exact = build.all_of(build.cmpi("ult", x, _MAX_ARGUMENT) for x in sizes)

        def within(extent: ir.Value, ends: tuple[Polynomial, Polynomial] | None) -> _Range:
            if ends is None:
                return build.index(0), extent
            low = build.arith("maxsi", builder.number(ends[0]), 0)
            end = build.arith("minsi", builder.number(ends[1] + 1), extent)
            return build.select(is_exact, low, build.index(0)), build.select(is_exact, end, extent)

        return list(map(within, map(build.index, build.dims(given)[1:]), self.box))

    def _is_slow(self, given: ir.Value) -> ir.Value:
        line, (offset, (stride, *_)) = self.target.cache_line_bytes, layout_of(given)
        is_apart = build.cmpi("ne", stride, 1)
        if _lane_bytes(self.type) % line:
            return is_apart
        size = build.product([_lane_bytes(self.type), *build.dims(given)[1:]])
        start = Span.between(given, build.index(offset), build.index(offset)).start
        tests = [
            build.cmpi("ne", build.arith("remui", start, line), 0),
            build.cmpi("sge", size, _MIN_BYTES),
            build.cmpi("sle", size, self.target.second_level_bytes),
        ]
        return build.any_of([is_apart, build.all_of(tests)])


def _copy(source: ir.Value, target: ir.Value, ranges: Sequence[_Range], *indices: ir.Value) -> None:
    """Copy the lanes of each element within `ranges` whose first subscripts are `indices`."""
    if len(indices) == len(ranges):
        buffers.write(buffers.read(source, indices), target, indices)
    else:
        inner = partial(_copy, source, target, ranges, *indices)
        mark_minor(build.each(*ranges[len(indices)], 1, inner))
