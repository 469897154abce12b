"""Ops that move elements to places that are known only at run time.

A gather clamps a window that is out of bounds and a scatter drops it, so neither is the transpose
of the other until that is made up for, or the indices are promised to be in bounds.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.rows import filled_row_by_row
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.differentiator import Differentiator
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.autodiff.rules.stablehlo import common
from enzyme_mlir.autodiff.rules.stablehlo.common import lift, on_tensors, zeros
from enzyme_mlir.ir import build, hlo, rewrite, types, walk
from enzyme_mlir.ir.hlo_dimensions import Indexing

_WITH_RULES = ("add", "subtract", "maximum", "minimum", "second")
"""The bodies of a scatter that are differentiated as they stand."""
_DYNAMIC = ("stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice")

Forward.rules(*_DYNAMIC, "stablehlo.gather")(Forward.linear)


def positions(extents: Sequence[int]) -> ir.Value:
    """Number the elements of a tensor in row-major order."""
    count = prod(extents)
    return hlo.reshape(hlo.iota([count], 0, types.integer(32 if count < 2**31 else 64)), extents)


def take_along(table: ir.Value, indices: ir.Value, axis: int) -> ir.Value:
    """Pick elements along one axis of `table`. `indices` has the shape of the result."""
    rank = hlo.rank(table)
    rest = hlo.others(rank, [axis])
    return Indexing([], [axis], rest, rest, [axis], rank).gather(table, indices, [1] * rank)


def _clamped(how: Indexing, table: ir.Value, indices: ir.Value, sizes: Sequence[int]) -> ir.Value:
    """Return the starts that keep each window within the table."""
    if not how.indexed:
        return indices
    element, extents = ir.IntegerType(hlo.element_type(indices)), hlo.shape(indices)
    largest = 2 ** (element.width - (not element.is_unsigned)) - 1
    limits = [min(hlo.shape(table)[axis] - sizes[axis], largest) for axis in how.indexed]
    if len(set(limits)) == 1:
        return hlo.apply("clamp", 0, indices, limits[0])
    vector = hlo.concatenate([hlo.constant(x, types.tensor([1], element)) for x in limits], 0)
    return hlo.apply("clamp", 0, indices, hlo.broadcast(vector, extents, [how.vector_axis]))


@Reverse.rules("stablehlo.dynamic_slice")
def _dynamic_slice_reverse(r: Reverse, op: ir.Operation) -> None:
    """Add in place, so that a loop which reads one row in each iteration stays linear."""
    (table, *starts), seed = op.operands, r.take_dense(op.result)
    known = r.take(table)
    if known is not None:
        seed = hlo.apply("add", hlo.dynamic_slice(known, starts, hlo.shape(seed)), seed)
    r.add(table, hlo.dynamic_update(zeros(table) if known is None else known, seed, starts))


@Reverse.rules("stablehlo.dynamic_update_slice")
def _dynamic_update_reverse(r: Reverse, op: ir.Operation) -> None:
    """XLA copies all of an adjoint in order to clear a part, so clear only what is read again."""
    (table, update, *starts), seed = op.operands, r.take_dense(op.result)
    r.add(update, hlo.dynamic_slice(seed, starts, hlo.shape(update)))
    first = filled_row_by_row(op)
    is_read_again = first is None or r.is_active(first)
    r.add(table, hlo.dynamic_update(seed, zeros(update), starts) if is_read_again else seed)


@Batch.rules(*_DYNAMIC)
def _batch_dynamic(b: Batch, op: ir.Operation) -> None:
    """Starts with lanes make a gather or a scatter. One along a whole axis is clamped to 0."""
    is_read = op.name == "stablehlo.dynamic_slice"
    (table, *update), starts = list(op.operands)[: 2 - is_read], list(op.operands)[2 - is_read :]
    extents, sizes = (types.shape(b.single_type(x)) for x in (table, [op.result, *update][-1]))
    axes = [axis for axis, extent in enumerate(extents) if sizes[axis] < extent]
    zero = hlo.scalar(0, hlo.element_type(starts[0]) if starts else types.integer(32))
    if not any(b.has_lanes(starts[axis]) for axis in axes):
        starts = [zero, *(x if axis in axes else zero for axis, x in enumerate(starts))]
        if is_read:
            b.replace(op, [hlo.dynamic_slice(b.widen(table), starts, [b.size, *sizes])])
        else:
            b.replace(op, [hlo.dynamic_update(b.widen(table), b.widen(*update), starts)])
        return
    indices = hlo.concatenate([hlo.reshape(b.widen(starts[x]), [b.size, 1]) for x in axes], 1)
    is_shared = is_read and not b.has_lanes(table)
    how = _with_lanes(Indexing(list(range(len(sizes))), [], [], [], axes, 0), not is_shared, True)
    if is_read:
        b.replace(op, [how.gather(table, indices, sizes if is_shared else [1, *sizes])])
        return
    table = b.widen(table)
    indices = _clamped(how, table, indices, [1, *sizes])
    made = how.scatter(table, indices, b.widen(*update), "second")
    made.owner.attributes["unique_indices"] = ir.BoolAttr.get(True)
    b.replace(op, [made])


@Reverse.rules("stablehlo.gather")
def _gather_reverse(r: Reverse, op: ir.Operation) -> None:
    (table, indices), how, seed = op.operands, Indexing.of(op), r.take_dense(op.result)
    if hlo.PROMISED not in op.attributes:
        indices = _clamped(how, table, indices, walk.integers(op, "slice_sizes"))
    r.add(table, _promised_as(op, how.scatter(r.take_dense(table), indices, seed, "add")))


def _promised_as(op: ir.Operation, transpose: ir.Value) -> ir.Value:
    if hlo.PROMISED in op.attributes:
        transpose.owner.attributes[hlo.PROMISED] = ir.UnitAttr.get()
    return transpose


def _with_lanes(how: Indexing, in_table: bool, in_indices: bool) -> Indexing:
    """Lanes are part of a window, an axis of the indices, or a batching axis of both."""
    how = replace(how, window_axes=[0] * (not in_indices) + hlo.shifted(how.window_axes))
    both = [0] * (in_table and in_indices)
    if in_table:
        collapsed, indexed = hlo.shifted(how.collapsed), hlo.shifted(how.indexed)
        batch = both + hlo.shifted(how.table_batch)
        how = replace(how, collapsed=collapsed, indexed=indexed, table_batch=batch)
    if in_indices:
        batch = both + hlo.shifted(how.index_batch)
        how = replace(how, index_batch=batch, vector_axis=how.vector_axis + 1)
    return how


@Batch.rules("stablehlo.gather")
def _batch_gather(b: Batch, op: ir.Operation) -> None:
    in_table, in_indices = map(b.has_lanes, op.operands)
    if in_table:
        sizes = walk.integers(op, "slice_sizes")
        op.attributes["slice_sizes"] = build.i64s([1 if in_indices else b.size, *sizes])
    rewrite.discard(op, *["indices_are_sorted"] * in_indices)
    how = _with_lanes(Indexing.of(op), in_table, in_indices)
    lift(b, op, [0] * in_table + [1] * in_indices, dimension_numbers=how.attribute("gather"))


@Batch.rules("stablehlo.scatter")
def _batch_scatter(b: Batch, op: ir.Operation) -> None:
    count = len(op.results)
    in_indices = b.has_lanes(op.operands[count])
    rewrite.discard(op, *["indices_are_sorted"] * in_indices)
    numbers = _with_lanes(Indexing.of(op), True, in_indices).attribute("scatter")
    widened = hlo.others(len(op.operands), [] if in_indices else [count])
    lift(b, op, widened, scatter_dimension_numbers=numbers)


class _Scatter:
    """A scatter into one table. Each element of its result is a weighted sum of what met there."""

    def __init__(self, op: ir.Operation) -> None:
        self.op = op
        self.table, self.indices, self.updates = op.operands
        self.how = Indexing.of(op)
        self.combiner = hlo.combiner(op)
        self.is_unique = bool(hlo.integer(op, "unique_indices"))

    def put(self, table: ir.Value, updates: ir.Value, name: str) -> ir.Value:
        return self.how.scatter(table, self.indices, updates, name)

    def get(self, table: ir.Value, dropped: float = 0) -> ir.Value:
        """Return the element of `table` that each update goes to, or `dropped` if none."""
        how, indices, sizes = self.how, self.indices, self.how.sizes(table, self.updates)
        fits = hlo.compare("EQ", indices, _clamped(how, table, indices, sizes))
        if how.vector_axis < hlo.rank(indices):
            fits = hlo.reduce(fits, [how.vector_axis], "and", 1)
        extents = hlo.shape(self.updates)
        fits = hlo.broadcast(fits, extents, hlo.others(len(extents), how.window_axes))
        return hlo.select(fits, how.gather(table, indices, sizes), dropped)

    def transposed(self, seed: ir.Value) -> ir.Value:
        """Return the adjoint of the updates, if they are added or none meets another."""
        if hlo.PROMISED not in self.op.attributes:
            return self.get(seed)
        sizes = self.how.sizes(seed, self.updates)
        return _promised_as(self.op, self.how.gather(seed, self.indices, sizes))

    def winners(self) -> tuple[ir.Value, ir.Value]:
        """Return the elements of the table, and the updates, that are what the result holds."""
        result, order = self.op.result, positions(hlo.shape(self.updates))
        count = prod(hlo.shape(order))
        nobody = hlo.constant(count, types.with_element(result.type, hlo.element_type(order)))
        if self.combiner == "second":
            last = self.put(nobody, order, "second")
            return hlo.compare("EQ", last, count), hlo.compare("EQ", self.get(last, -1), order)
        stays = hlo.compare("EQ", self.table, result)
        arrives = hlo.compare("EQ", self.updates, self.get(result))
        if hlo.SHARED_TIES in self.op.attributes:
            return stays, arrives
        candidates = hlo.select(stays, -1, nobody), hlo.select(arrives, order, count)
        first = self.put(*candidates, "minimum")
        return stays, hlo.compare("EQ", self.get(first, -1), order)

    def shared(self, derivative: ir.Value, stays: ir.Value, arrives: ir.Value) -> ir.Value:
        """Divide by the number of winners in each element, where there can be several."""
        if self.combiner == "second" or hlo.SHARED_TIES not in self.op.attributes:
            return derivative
        own, others = (hlo.convert(x, types.integer(32)) for x in (stays, arrives))
        counts = self.put(own, others, "add")
        return hlo.apply("divide", derivative, hlo.convert(counts, hlo.element_type(derivative)))


def _scatter(driver: Differentiator, op: ir.Operation) -> _Scatter:
    if hlo.combiner(op) not in _WITH_RULES:
        known = "adds, subtracts, multiplies, overwrites or takes a minimum or maximum"
        raise driver.refusal(op, f"a scatter with repeated indices needs a body that {known}")
    return _Scatter(op)


@Forward.rules("stablehlo.scatter")
def _scatter_forward(f: Forward, op: ir.Operation) -> None:
    s = _scatter(f, op)
    if s.combiner in ("add", "subtract") or (s.combiner == "second" and s.is_unique):
        f.linear(op)
        return
    stays, arrives = s.winners()
    kept, added = hlo.select(stays, f.dense(s.table), 0), hlo.select(arrives, f.dense(s.updates), 0)
    f.set_shadow(op.result, s.shared(s.put(kept, added, "add"), stays, arrives))


@Reverse.rules("stablehlo.scatter")
def _scatter_reverse(r: Reverse, op: ir.Operation) -> None:
    s, seed = _scatter(r, op), r.take_dense(op.result)
    if 0 in hlo.shape(seed) + hlo.shape(s.updates):
        r.add(s.table, seed)
    elif s.combiner in ("add", "subtract"):
        found = s.transposed(seed)
        r.add(s.updates, found if s.combiner == "add" else hlo.apply("negate", found))
        r.add(s.table, seed)
    elif s.combiner == "second" and s.is_unique:
        r.add(s.updates, s.transposed(seed))
        r.add(s.table, s.put(seed, zeros(s.updates), "second"))
    else:
        stays, arrives = s.winners()
        seed = s.shared(seed, stays, arrives)
        r.add(s.updates, hlo.select(arrives, s.get(seed), 0))
        r.add(s.table, hlo.select(stays, seed, 0))


@registry.replacement("stablehlo.scatter")
def _scatter_by_overwriting(op: ir.Operation) -> list[ir.Value] | None:
    """Compute a product, or any body if no index repeats, outside the scatter."""
    if len(op.results) > 1 or not common.has_derivative(op):
        return None
    s = _Scatter(op)
    if s.combiner in _WITH_RULES:
        return None
    if s.is_unique:
        (combined,) = on_tensors(op, [s.get(s.table), s.updates])
        return [s.put(hlo.convert(s.table, hlo.element_type(combined)), combined, "second")]
    return [hlo.apply("multiply", s.table, _products(s))] if s.combiner == "multiply" else None


def _products(s: _Scatter) -> ir.Value:
    """Multiply the updates of each element without dividing, so that zeros need no care.

    Sorted by their element, they form runs. Doubling steps take each run's product to its start.
    """
    extents, count = hlo.shape(s.table), prod(hlo.shape(s.updates))
    elements = hlo.reshape(s.get(positions(extents), prod(extents)), [count])
    order = hlo.iota([count], 0, hlo.element_type(elements))
    attributes = {"dimension": build.i64(0)}
    sort = build.op("stablehlo.sort", [elements, order], [elements.type] * 2, attributes, 2)
    single = types.tensor([], hlo.element_type(elements))
    hlo.fill_region(sort, 0, [single] * 4, lambda x: [hlo.compare("LT", x[0], x[1])])
    elements, order = sort.results
    factors = take_along(hlo.reshape(s.updates, [count]), order, 0)
    for step in (1 << power for power in range((count - 1).bit_length())):
        same = hlo.compare("EQ", elements, hlo.pad(elements, -1, [(-step, step, 0)]))
        later = hlo.select(same, hlo.pad(factors, 1, [(-step, step, 0)]), 1)
        factors = hlo.apply("multiply", factors, later)
    is_first = hlo.compare("NE", elements, hlo.pad(elements, -1, [(1, -1, 0)]))
    ones = hlo.constant(1, types.tensor([prod(extents)], hlo.element_type(factors)))
    targets = hlo.select(is_first, elements, prod(extents))
    flat = Indexing([], [0], [], [], [0], 1).scatter(ones, targets, factors, "second")
    return hlo.reshape(flat, extents)


def _sorted_axis(op: ir.Operation) -> int:
    return hlo.integer(op, "dimension", -1) % hlo.rank(op.results[0])


@registry.expansion("stablehlo.sort")
def _sort_by_gathering(_: Symbols, op: ir.Operation) -> bool:
    """Sort the positions too, and fetch the numbers from there."""
    if not common.has_derivative(op):
        return False
    operands, axis = list(op.operands), _sorted_axis(op)
    order = hlo.iota(hlo.shape(operands[0]), axis)
    made = rewrite.rebuild(op, [*operands, order], [order.type])
    for _side in range(2):
        walk.body(made).add_argument(types.tensor([], hlo.element_type(order)), made.location)
    *results, places = made.results
    with build.after(made):
        for operand, result in zip(operands, results, strict=True):
            if types.is_differentiable(result.type):
                result.replace_all_uses_with(take_along(operand, places, axis))
    return True


@Batch.rules("stablehlo.sort")
def _batch_sort(b: Batch, op: ir.Operation) -> None:
    lift(b, op, dimension=build.i64(_sorted_axis(op) + 1))


@registry.expansion("chlo.top_k")
def _top_by_gathering(_: Symbols, op: ir.Operation) -> bool:
    if not common.has_derivative(op):
        return False
    (source,), (top, places) = op.operands, op.results
    with build.after(op):
        top.replace_all_uses_with(take_along(source, places, hlo.rank(source) - 1))
    return True
