"""`reduce_window` and `select_and_scatter`. Plain sums and poolings have rules of their own."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.ir import build, hlo, rewrite, types
from enzyme_mlir.ir.hlo_dimensions import Slide, slide_attributes, slides_of
from enzyme_mlir.rules.stablehlo import common
from enzyme_mlir.transforms import registry
from enzyme_mlir.transforms.batch.mode import Batch
from enzyme_mlir.transforms.driver import Differentiator
from enzyme_mlir.transforms.forward import Forward
from enzyme_mlir.transforms.reverse.mode import Reverse

_REDUCE, _SCATTER = "stablehlo.reduce_window", "stablehlo.select_and_scatter"
_IDENTITIES = {"add": 0, "maximum": -math.inf, "minimum": math.inf}
_KEEPS_FIRST = {"maximum": "GE", "minimum": "LE"}


def _fold(
    inputs: Sequence[ir.Value],
    fillers: Sequence[hlo.Operand],
    slides: Sequence[Slide],
    combine: hlo.Body,
) -> list[ir.Value]:
    """Combine the cells of each window in order, in steps that are logarithmic in its size."""
    widths = [(x.low, x.high, x.input_dilation - 1) for x in slides]
    runs = [hlo.pad(x, filler, widths) for x, filler in zip(inputs, fillers, strict=True)]
    for axis, slide in reversed(list(enumerate(slides))):

        def cut(group: list[ir.Value], part: slice, axis: int = axis) -> list[ir.Value]:
            return [hlo.along(x, axis, part) for x in group]

        stop = hlo.dilated(slide.places(hlo.shape(inputs[0])[axis]), slide.stride)
        folded: list[ir.Value] = []
        start = 0
        # In each round, `runs` has the combination of the `length` cells from each place on.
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


@registry.expansion(_REDUCE)
def _as_slices(_: Symbols, op: ir.Operation) -> bool:
    name, slides, count = hlo.combiner(op), slides_of(op), len(op.results)
    operands = list(op.operands)
    is_plain = name in _IDENTITIES and hlo.number_in(operands[1]) == _IDENTITIES[name]
    is_dilated = any(x.dilation > 1 or x.input_dilation > 1 for x in slides)
    if (is_plain and (name == "add" or not is_dilated)) or not common.has_derivative(op):
        return False
    wide = [hlo.convert(x, hlo.cell(op.results[i % count])) for i, x in enumerate(operands)]
    folded = _fold(wide[:count], wide[count:], slides, lambda cells: common.on_tensors(op, cells))
    starts = [hlo.broadcast(start, hlo.shape(folded[0])) for start in wide[count:]]
    rewrite.replace(op, common.on_tensors(op, folded + starts))
    return True


def _pick(op: ir.Operation, derivative: ir.Value) -> ir.Value:
    """Return, for each window, the cell of `derivative` where `op` selects from its operand."""

    def combine(cells: list[ir.Value]) -> list[ir.Value]:
        a, _, has_a, b, _, has_b = cells
        if op.name == _SCATTER:
            (prefers,) = common.on_tensors(op, [a, b])
        else:
            prefers = hlo.compare(_KEEPS_FIRST[hlo.combiner(op) or ""], a, b)
        keeps = hlo.apply("and", has_a, hlo.apply("or", prefers, hlo.apply("not", has_b)))
        return [hlo.select(keeps, x, y) for x, y in zip(cells[:3], cells[3:], strict=True)]

    source = op.operands[0]
    inside = hlo.constant(1, types.with_element(source.type, types.integer(1)))
    return _fold([source, derivative, inside], [0, 0, 0], slides_of(op), combine)[1]


@registry.forward(_REDUCE)
def _reduce_forward(f: Forward, op: ir.Operation) -> None:
    if hlo.combiner(op) == "add":
        common.repeat(f, op)
    else:
        f.set_shadow(op.result, _pick(op, f.dense(op.operands[0])))


@registry.reverse(_REDUCE)
def _reduce_reverse(r: Reverse, op: ir.Operation) -> None:
    source, seed, name = op.operands[0], r.take_dense(op.result), hlo.combiner(op) or ""
    if 0 in hlo.shape(seed):
        return
    zero, slides = hlo.scalar(0, hlo.cell(seed)), slides_of(op)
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


@registry.forward(_SCATTER)
def _scatter_forward(f: Forward, op: ir.Operation) -> None:
    _require_sum(f, op)
    if any(f.shadow(op.operands[position]) is not None for position in (1, 2)):
        f.repeat(op, [1, 2])


@registry.reverse(_SCATTER)
def _scatter_reverse(r: Reverse, op: ir.Operation) -> None:
    _require_sum(r, op)
    (_, source, start), seed = op.operands, r.take_dense(op.result)
    r.add(source, _pick(op, seed))
    r.add(start, hlo.reduce(seed, range(hlo.rank(seed))))


@registry.batch(_REDUCE, _SCATTER)
def _batch(b: Batch, op: ir.Operation) -> None:
    count = len(op.results) if op.name == _REDUCE else 2
    if common.shares_body(b, op, list(op.operands)[count:]):
        common.lift(b, op, range(count), **slide_attributes(op.name, [Slide(1), *slides_of(op)]))
    else:
        b.lane_by_lane(op)
