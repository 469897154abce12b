"""Reductions, over axes and over windows. Sums and extremes have rules, and other bodies expand.

StableHLO leaves open in what order the elements are combined, and how often the initial value
counts. XLA takes it once, thrice or never, by the length. Here it comes first and once, and the
XLA back end holds a function to the same schedule as its derivatives.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import inf, prod

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.differentiator import Differentiator
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.autodiff.rules.stablehlo import common
from enzyme_mlir.autodiff.rules.stablehlo.gather_scatter import positions
from enzyme_mlir.ir import build, hlo, rewrite, types, walk
from enzyme_mlir.ir.hlo_dimensions import Slide, slide_attributes, slides_of

_REDUCE, _WINDOW = "stablehlo.reduce", "stablehlo.reduce_window"
_SCATTER = "stablehlo.select_and_scatter"
_KEEPS_FIRST = {"maximum": "GE", "minimum": "LE"}
_IDENTITIES = {"add": 0, "multiply": 1, "maximum": -inf, "minimum": inf}
"""The bodies that are known to be associative."""
_SHORT = 32


def _starts_at_identity(op: ir.Operation) -> bool:
    name, start = hlo.combiner(op), op.operands[1]
    parts = walk.definer(start)
    if parts and parts.name == "stablehlo.complex" and hlo.number_in(parts.operands[1]) == 0:
        start = parts.operands[0]
    return name in _IDENTITIES and hlo.number_in(start) == _IDENTITIES[name]


def _operands(op: ir.Operation) -> tuple[list[ir.Value], list[ir.Value]]:
    """Build the inputs and the initial values, in the types that the body takes."""
    count = len(op.results)
    wide = [
        hlo.convert(x, hlo.element_type(op.results[i % count])) for i, x in enumerate(op.operands)
    ]
    return wide[:count], wide[count:]


def depends_on_schedule(op: ir.Operation) -> bool:
    """Whether more than the rounding of a `reduce` or `reduce_window` may be left open."""
    return hlo.combiner(op) not in ("maximum", "minimum") and not _starts_at_identity(op)


def _is_sequential(op: ir.Operation, length: int) -> bool:
    """Whether to combine so many elements one by one, as XLA does, in case their order matters."""
    return length <= _SHORT and hlo.combiner(op) not in _IDENTITIES


def _sum_from_zero(op: ir.Operation) -> None:
    """Have a sum add its initial value afterwards."""
    start, uses = op.operands[1], rewrite.uses_of(op)
    op.operands[1] = common.zeros(start)
    with build.after(op):
        total = hlo.apply("add", hlo.broadcast(start, hlo.shape(op.result)), op.result)
    rewrite.redirect(uses, [total])


@registry.expansion(_REDUCE)
def _as_ops(_: Symbols, op: ir.Operation) -> bool:
    """Combine neighbours until one is left. Nothing divides, so a product may hold zeros."""
    has_rules = hlo.combiner(op) in ("add", "maximum", "minimum")
    if (has_rules and not depends_on_schedule(op)) or not common.has_derivative(op):
        return False
    if has_rules:
        _sum_from_zero(op)
        return True
    (inputs, starts), extents = _operands(op), hlo.shape(op.results[0])
    axes = sorted(walk.integers(op, "dimensions"))
    order = axes + hlo.others(hlo.rank(inputs[0]), axes)
    length = prod(hlo.shape(inputs[0])[axis] for axis in axes)
    rows = [hlo.reshape(hlo.transpose(x, order), [length, *extents]) for x in inputs]
    in_turn = _is_sequential(op, length)
    while length > 1 and not in_turn:
        even = length - length % 2
        pairs = [hlo.along(x, 0, slice(side, even, 2)) for side in (0, 1) for x in rows]
        combined = common.on_tensors(op, pairs)
        if length % 2:
            rest = [hlo.along(x, 0, slice(even, None)) for x in rows]
            combined = [hlo.concatenate(x, 0) for x in zip(combined, rest, strict=True)]
        rows, length = combined, (length + 1) // 2
    results = [hlo.broadcast(start, extents) for start in starts]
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
        return hlo.apply("divide", derivative, hlo.convert(counts, hlo.element_type(derivative)))


@Forward.rules(_REDUCE)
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


@Reverse.rules(_REDUCE)
def _reverse(r: Reverse, op: ir.Operation) -> None:
    reduction, seed = _Reduction(op), r.take_dense(op.result)
    if reduction.is_sum:
        r.add(reduction.source, reduction.spread(seed))
    else:
        wins, counts = reduction.winners()
        shares = reduction.spread(reduction.share(seed, counts))
        r.add(reduction.source, hlo.select(wins, shares, 0))
        seed = hlo.select(hlo.compare("EQ", counts, 0), seed, 0)
    if r.is_active(reduction.start):
        r.add(reduction.start, hlo.reduce(seed, range(hlo.rank(seed))))


def _padded(x: ir.Value, filler: hlo.Operand, slides: Sequence[Slide]) -> ir.Value:
    return hlo.pad(x, filler, [(each.low, each.high, each.input_dilation - 1) for each in slides])


def _has_padding(slides: Sequence[Slide]) -> bool:
    return any(max(x.low, x.high, x.input_dilation - 1) > 0 for x in slides)


def _fold_in_turn(
    inputs: Sequence[ir.Value],
    fillers: Sequence[ir.Value],
    slides: Sequence[Slide],
    combine: hlo.Body,
    totals: list[ir.Value],
) -> list[ir.Value]:
    """Combine `totals` with one element of each window after another."""
    padded = [_padded(x, filler, slides) for x, filler in zip(inputs, fillers, strict=True)]
    inside = _padded(_inside(inputs[0]), 0, slides) if _has_padding(slides) else None
    for element in product(*(range(0, x.span, x.dilation) for x in slides)):
        axes = zip(element, slides, hlo.shape(totals[0]), strict=True)
        places = [range(start, start + count * x.stride, x.stride) for start, x, count in axes]
        more = list(combine(totals + [hlo.window(x, places) for x in padded]))
        totals = more if inside is None else _select(hlo.window(inside, places), more, totals)
    return totals


def _fold(
    inputs: Sequence[ir.Value],
    fillers: Sequence[hlo.Operand],
    slides: Sequence[Slide],
    combine: hlo.Body,
) -> list[ir.Value]:
    """Combine the elements of each window in order, in steps that are logarithmic in its size."""
    runs = [_padded(x, filler, slides) for x, filler in zip(inputs, fillers, strict=True)]
    for axis, slide in reversed(list(enumerate(slides))):

        def cut(group: list[ir.Value], part: slice, axis: int = axis) -> list[ir.Value]:
            return [hlo.along(x, axis, part) for x in group]

        stop = hlo.dilated(slide.places(hlo.shape(inputs[0])[axis]), slide.stride)
        folded: list[ir.Value] = []
        start = 0
        # In each round, `runs` has the combination of the `length` elements from each place on.
        for length in (1 << power for power in range(slide.size.bit_length())):
            reach = length * slide.dilation
            if slide.size & length:
                part = cut(runs, slice(start, start + stop, slide.stride))
                folded = list(combine(folded + part)) if folded else part
                start += reach
            if 2 * length <= slide.size:
                runs = list(combine(cut(runs, slice(-reach)) + cut(runs, slice(reach, None))))
        runs = folded
    return runs


def _inside(source: ir.Value) -> ir.Value:
    """Return a mask which, padded as `source` is, tells its elements from the padding."""
    return hlo.constant(1, types.with_element(source.type, types.integer(1)))


def _select(condition: ir.Value, a: Sequence[ir.Value], b: Sequence[ir.Value]) -> list[ir.Value]:
    return [hlo.select(condition, x, y) for x, y in zip(a, b, strict=True)]


@registry.expansion(_WINDOW)
def _as_slices(_: Symbols, op: ir.Operation) -> bool:
    """The initial value counts once. Padding and the holes of a dilation don't, as in XLA."""
    name, slides, count = hlo.combiner(op), slides_of(op), len(op.results)
    is_dilated = any(x.dilation > 1 or x.input_dilation > 1 for x in slides)
    is_pooling = name in _KEEPS_FIRST and not is_dilated
    if ((name == "add" or is_pooling) and _starts_at_identity(op)) or not common.has_derivative(op):
        return False
    if name == "add":
        _sum_from_zero(op)
        return True
    inputs, fillers = _operands(op)
    starts = [hlo.broadcast(start, hlo.shape(op.results[0])) for start in fillers]
    combine = partial(common.on_tensors, op)
    if _is_sequential(op, prod(x.size for x in slides)):
        results = _fold_in_turn(inputs, fillers, slides, combine, starts)
    elif name in _KEEPS_FIRST:
        results = combine(_fold(inputs, fillers, slides, combine) + starts)
    elif name in _IDENTITIES or not _has_padding(slides):
        neutral = [_IDENTITIES[name]] if name in _IDENTITIES else fillers
        results = combine(starts + _fold(inputs, neutral, slides, combine))
    else:

        def combine_present(elements: list[ir.Value]) -> list[ir.Value]:
            (*a, has_a), (*b, has_b) = elements[: count + 1], elements[count + 1 :]
            either = _select(has_a, _select(has_b, combine(a + b), a), b)
            return [*either, hlo.apply("or", has_a, has_b)]

        masked = [*inputs, _inside(inputs[0])]
        *folded, has_any = _fold(masked, [*fillers, 0], slides, combine_present)
        results = _select(has_any, combine(starts + folded), starts)
    rewrite.replace(op, results)
    return True


def _pick(op: ir.Operation, derivative: ir.Value) -> ir.Value:
    """Return, for each window, the element of `derivative` where `op` selects from its operand."""

    def combine(elements: list[ir.Value]) -> list[ir.Value]:
        a, _, has_a, b, _, has_b = elements
        if op.name == _SCATTER:
            (prefers,) = common.on_tensors(op, [a, b])
        else:
            prefers = hlo.compare(_KEEPS_FIRST[hlo.combiner(op) or ""], a, b)
        keeps = hlo.apply("and", has_a, hlo.apply("or", prefers, hlo.apply("not", has_b)))
        return _select(keeps, elements[:3], elements[3:])

    source = op.operands[0]
    return _fold([source, derivative, _inside(source)], [0, 0, 0], slides_of(op), combine)[1]


@Forward.rules(_WINDOW)
def _window_forward(f: Forward, op: ir.Operation) -> None:
    if hlo.combiner(op) == "add":
        f.linear(op)
    else:
        f.set_shadow(op.result, _pick(op, f.dense(op.operands[0])))


@Reverse.rules(_WINDOW)
def _window_reverse(r: Reverse, op: ir.Operation) -> None:
    source, seed, name = op.operands[0], r.take_dense(op.result), hlo.combiner(op) or ""
    if 0 in hlo.shape(seed):
        return
    zero, slides = hlo.scalar(0, hlo.element_type(seed)), slides_of(op)
    if name == "add":
        back = [x.transposed(n) for x, n in zip(slides, hlo.shape(source), strict=True)]
        if any(x.input_dilation > 1 or min(x.low, x.high) < 0 for x in back):
            seed = _padded(seed, zero, back)
            back = [x._replace(low=0, high=0, input_dilation=1) for x in back]
        made = build.op(_WINDOW, [seed, zero], [source.type], slide_attributes(_WINDOW, back), 2)
        r.add(source, hlo.combining(made, 0, "add"))
        return
    attributes = slide_attributes(_SCATTER, slides)
    made = build.op(_SCATTER, [source, seed, zero], [source.type], attributes, 2)
    hlo.fill_region(made, 0, [zero.type] * 2, lambda x: [hlo.compare(_KEEPS_FIRST[name], *x)])
    r.add(source, hlo.combining(made, 1, "add"))


def _require_sum(driver: Differentiator, op: ir.Operation) -> None:
    if hlo.combiner(op, 1) != "add":
        raise driver.refusal(op, f"cannot differentiate a '{_SCATTER}' that does not add")


@Forward.rules(_SCATTER)
def _scatter_forward(f: Forward, op: ir.Operation) -> None:
    _require_sum(f, op)
    f.linear(op, [1, 2])


@Reverse.rules(_SCATTER)
def _scatter_reverse(r: Reverse, op: ir.Operation) -> None:
    _require_sum(r, op)
    (_, source, start), seed = op.operands, r.take_dense(op.result)
    r.add(source, _pick(op, seed))
    r.add(start, hlo.reduce(seed, range(hlo.rank(seed))))


@Batch.rules(_REDUCE, _WINDOW, _SCATTER)
def _batch(b: Batch, op: ir.Operation) -> None:
    windows = {} if op.name == _REDUCE else slide_attributes(op.name, [Slide(1), *slides_of(op)])
    common.lift(b, op, range(2 if op.name == _SCATTER else len(op.results)), **windows)
