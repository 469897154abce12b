"""`reduce_window` and `select_and_scatter`. Plain sums and poolings have rules of their own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import product

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.differentiator import Differentiator
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.autodiff.rules.stablehlo import common
from enzyme_mlir.autodiff.rules.stablehlo.reduce import (
    IDENTITIES,
    is_sequential,
    starts_at_identity,
    sum_from_zero,
)
from enzyme_mlir.ir import build, hlo, rewrite, types
from enzyme_mlir.ir.hlo_dimensions import Slide, slide_attributes, slides_of

_REDUCE, _SCATTER = "stablehlo.reduce_window", "stablehlo.select_and_scatter"
_KEEPS_FIRST = {"maximum": "GE", "minimum": "LE"}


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


@registry.expansion(_REDUCE)
def _as_slices(_: Symbols, op: ir.Operation) -> bool:
    """The initial value counts once. Padding and the holes of a dilation don't, as in XLA."""
    name, slides, count = hlo.combiner(op), slides_of(op), len(op.results)
    is_dilated = any(x.dilation > 1 or x.input_dilation > 1 for x in slides)
    is_pooling = name in _KEEPS_FIRST and not is_dilated
    if ((name == "add" or is_pooling) and starts_at_identity(op)) or not common.has_derivative(op):
        return False
    if name == "add":
        sum_from_zero(op)
        return True
    wide = [
        hlo.convert(x, hlo.element_type(op.results[i % count])) for i, x in enumerate(op.operands)
    ]
    inputs, fillers = wide[:count], wide[count:]
    starts = [hlo.broadcast(start, hlo.shape(op.results[0])) for start in fillers]
    combine = partial(common.on_tensors, op)
    if is_sequential(op, math.prod(x.size for x in slides)):
        results = _fold_in_turn(inputs, fillers, slides, combine, starts)
    elif name in _KEEPS_FIRST:
        results = combine(_fold(inputs, fillers, slides, combine) + starts)
    elif name in IDENTITIES or not _has_padding(slides):
        neutral = [IDENTITIES[name]] if name in IDENTITIES else fillers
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


@Forward.rules(_REDUCE)
def _reduce_forward(f: Forward, op: ir.Operation) -> None:
    if hlo.combiner(op) == "add":
        f.linear(op)
    else:
        f.set_shadow(op.result, _pick(op, f.dense(op.operands[0])))


@Reverse.rules(_REDUCE)
def _reduce_reverse(r: Reverse, op: ir.Operation) -> None:
    source, seed, name = op.operands[0], r.take_dense(op.result), hlo.combiner(op) or ""
    if 0 in hlo.shape(seed):
        return
    zero, slides = hlo.scalar(0, hlo.element_type(seed)), slides_of(op)
    if name == "add":
        back = [x.transposed(n) for x, n in zip(slides, hlo.shape(source), strict=True)]
        if any(x.input_dilation > 1 or min(x.low, x.high) < 0 for x in back):
            seed = hlo.pad(seed, zero, [(x.low, x.high, x.input_dilation - 1) for x in back])
            back = [x._replace(low=0, high=0, input_dilation=1) for x in back]
        made = build.op(_REDUCE, [seed, zero], [source.type], slide_attributes(_REDUCE, back), 2)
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


@Batch.rules(_REDUCE, _SCATTER)
def _batch(b: Batch, op: ir.Operation) -> None:
    count = len(op.results) if op.name == _REDUCE else 2
    if common.shares_body(b, op, list(op.operands)[count:]):
        common.lift(b, op, range(count), **slide_attributes(op.name, [Slide(1), *slides_of(op)]))
    else:
        b.lane_by_lane(op)
