"""`stablehlo.reduce`. Sums and extremes have rules, and any other body is written out in ops.

StableHLO leaves open in what order the elements are combined, and how often the initial value
counts. XLA takes it once, thrice or never, by the length. Here it comes first and once, in
`reduce_window` too, and the XLA back end holds a function to the same schedule as its derivatives.
"""

from __future__ import annotations

from math import inf, prod

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.autodiff.rules.stablehlo import common
from enzyme_mlir.autodiff.rules.stablehlo.gather_scatter import positions
from enzyme_mlir.ir import build, hlo, rewrite, walk

_NAME = "stablehlo.reduce"

IDENTITIES = {"add": 0, "multiply": 1, "maximum": -inf, "minimum": inf}
"""The bodies that are known to be associative."""
_SHORT = 32


def starts_at_identity(op: ir.Operation) -> bool:
    name, start = hlo.combiner(op), op.operands[1]
    if (parts := walk.definer(start)) is not None and parts.name == "stablehlo.complex":
        return name in IDENTITIES and list(map(hlo.number_in, parts.operands)) == [
            IDENTITIES[name],
            0,
        ]
    return name in IDENTITIES and hlo.number_in(start) == IDENTITIES[name]


def depends_on_schedule(op: ir.Operation) -> bool:
    """Whether more than the rounding of a `reduce` or `reduce_window` may be left open."""
    return hlo.combiner(op) not in ("maximum", "minimum") and not starts_at_identity(op)


def is_sequential(op: ir.Operation, length: int) -> bool:
    """Whether to combine so many elements one by one, as XLA does, in case their order matters."""
    return length <= _SHORT and hlo.combiner(op) not in IDENTITIES


def sum_from_zero(op: ir.Operation) -> None:
    """Have a sum add its initial value afterwards."""
    start, uses = op.operands[1], rewrite.uses_of(op)
    op.operands[1] = common.zeros(start)
    with build.after(op):
        total = hlo.apply("add", hlo.broadcast(start, hlo.shape(op.result)), op.result)
    rewrite.redirect(uses, [total])


@registry.expansion(_NAME)
def _as_ops(_: Symbols, op: ir.Operation) -> bool:
    """Combine neighbours until one is left. Nothing divides, so a product may hold zeros."""
    has_rules = hlo.combiner(op) in ("add", "maximum", "minimum")
    if (has_rules and not depends_on_schedule(op)) or not common.has_derivative(op):
        return False
    if has_rules:
        sum_from_zero(op)
        return True
    operands, count, extents = list(op.operands), len(op.results), hlo.shape(op.results[0])
    axes = sorted(walk.integers(op, "dimensions"))
    order = axes + hlo.others(hlo.rank(operands[0]), axes)
    length = prod(hlo.shape(operands[0])[axis] for axis in axes)
    wide = [hlo.convert(x, hlo.element_type(op.results[i % count])) for i, x in enumerate(operands)]
    rows = [hlo.reshape(hlo.transpose(x, order), [length, *extents]) for x in wide[:count]]
    in_turn = is_sequential(op, length)
    while length > 1 and not in_turn:
        even = length - length % 2
        pairs = [hlo.along(x, 0, slice(side, even, 2)) for side in (0, 1) for x in rows]
        combined = common.on_tensors(op, pairs)
        if length % 2:
            rest = [hlo.along(x, 0, slice(even, None)) for x in rows]
            combined = [hlo.concatenate(x, 0) for x in zip(combined, rest, strict=True)]
        rows, length = combined, (length + 1) // 2
    results = [hlo.broadcast(start, extents) for start in wide[count:]]
    for row in range(length):
        elements = [hlo.reshape(hlo.along(x, 0, slice(row, row + 1)), extents) for x in rows]
        results = common.on_tensors(op, results + elements)
    rewrite.replace(op, results)
    return True


class _Reduction:
    def __init__(self, op: ir.Operation) -> None:
        self.op = op
        self.source, self.start = op.operands
        self.axes = sorted(walk.integers(op, "dimensions"))
        self.is_sum = hlo.combiner(op) == "add"
        self.shares = hlo.SHARED_TIES in op.attributes

    def spread(self, reduced: ir.Value) -> ir.Value:
        extents = hlo.shape(self.source)
        return hlo.broadcast(reduced, extents, hlo.others(len(extents), self.axes))

    def winners(self) -> tuple[ir.Value, ir.Value]:
        """Return which elements give the extreme, and how many do for each result."""
        wins = hlo.compare("EQ", self.source, self.spread(self.op.result))
        if not self.shares:
            extents = hlo.shape(wins)
            order = hlo.broadcast(positions([extents[x] for x in self.axes]), extents, self.axes)
            none = prod(extents[axis] for axis in self.axes)
            first = hlo.reduce(hlo.select(wins, order, none), self.axes, "minimum", none)
            wins = hlo.compare("EQ", order, self.spread(first))
        return wins, hlo.reduce(hlo.convert(wins, ir.F32Type.get()), self.axes)

    def share(self, derivative: ir.Value, counts: ir.Value) -> ir.Value:
        if not self.shares:
            return derivative
        counts = hlo.convert(hlo.apply("maximum", counts, 1), hlo.element_type(derivative))
        return hlo.apply("divide", derivative, counts)


@Forward.rules(_NAME)
def _forward(f: Forward, op: ir.Operation) -> None:
    reduction = _Reduction(op)
    if reduction.is_sum:
        f.linear(op)
        return
    wins, counts = reduction.winners()
    picked = hlo.reduce(hlo.select(wins, f.dense(reduction.source), 0), reduction.axes)
    shadow, start = reduction.share(picked, counts), f.shadow(reduction.start)
    if start is not None:
        start = hlo.broadcast(start, hlo.shape(shadow))
        shadow = hlo.select(hlo.compare("EQ", counts, 0), start, shadow)
    f.set_shadow(op.result, shadow)


@Reverse.rules(_NAME)
def _reverse(r: Reverse, op: ir.Operation) -> None:
    reduction, seed = _Reduction(op), r.take_dense(op.result)
    if reduction.is_sum:
        r.add(reduction.source, reduction.spread(seed))
    else:
        wins, counts = reduction.winners()
        r.add(
            reduction.source, hlo.select(wins, reduction.spread(reduction.share(seed, counts)), 0)
        )
        seed = hlo.select(hlo.compare("EQ", counts, 0), seed, 0)
    if r.is_active(reduction.start):
        r.add(reduction.start, hlo.reduce(seed, range(hlo.rank(seed))))


@Batch.rules(_NAME)
def _batch(b: Batch, op: ir.Operation) -> None:
    count = len(op.results)
    if common.shares_body(b, op, list(op.operands)[count:]):
        common.lift(b, op, range(count), dimensions=common.shifted(op, "dimensions"))
    else:
        b.lane_by_lane(op)
