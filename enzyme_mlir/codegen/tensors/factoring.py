"""Taking a factor out of a sum that may be reordered, if the sum of its terms is known already.

    %s, %e = generic { e = f(x); s += e }         %s, %e = generic { e = f(x); s += e }
    %t = generic ins(%e) { t += c * e }      =>   %t = generic ins(%s) { t + c * s }

The adjoint of a value that all the terms of a sum use often has this form.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.codegen import folds, generics
from enzyme_mlir.ir import build, linalg, rewrite, types, walk
from enzyme_mlir.ir.generic import Generic, Operand

_SCALINGS = ("arith.mulf", "arith.negf")


def factor_sums(op: ir.Operation) -> list[ir.Value] | None:
    view = Generic(op)
    if len(op.results) != 1 or not any(view.reductions) or (at := _scaled_input(view)) is None:
        return None
    terms, (output,) = view.inputs[at], view.outputs
    if (total := _known_sum(terms, output.map)) is None:
        return None
    is_empty = build.constant(0, types.integer(1))
    for extent in build.dims(terms.value):
        is_empty = build.arith(
            "ori", is_empty, build.cmpi("eq", build.index(extent), build.index(0))
        )
    kept = [k for k, x in enumerate(view.inputs) if x.map == output.map]

    def body(elements: list[ir.Value]) -> list[ir.Value]:
        *factors, summed, previous = elements
        given = [
            dict(zip(kept, factors, strict=True)).get(k, summed) for k in range(len(view.inputs))
        ]
        (new,) = rewrite.clone_block(view.body, [*given, previous])
        return [build.select(is_empty, previous, new)]  # The factor may be infinite.

    inputs, rank = [*(view.inputs[k].value for k in kept), total], len(types.shape(total.type))
    maps = [ir.AffineMap.get_identity(rank)] * (len(inputs) + 1)
    return list(linalg.generic(inputs, [output.value], maps, [False] * rank, body).results)


def _addend(op: Generic, output: int) -> ir.Value | None:
    """Return what each point of the loops adds to an output."""
    add, previous = walk.definer(op.yields[output]), op.previous[output]
    if add is None or add.name != "arith.addf" or walk.users(previous) != [add]:
        return None
    return add.operands[int(add.operands[0] == previous)]


def _scaled_input(op: Generic) -> int | None:
    """Return the input whose elements are summed, if the body only scales them by an invariant."""
    if (term := _addend(op, 0)) is None or not generics.is_scalar_arithmetic(op.body):
        return None
    *steps, add = walk.ops(op.body)[:-1]
    if list(add.results) != op.yields or not all(map(folds.is_order_free, [*steps, add])):
        return None
    fixed = {x for x, y in zip(op.arguments, op.inputs, strict=False) if y.map == op.outputs[0].map}
    for step in reversed(steps):
        varying = [x for x in step.operands if walk.block_of(x) == op.body and x not in fixed]
        if step.name not in _SCALINGS or step.result != term or len(varying) != 1:
            return None
        term = varying[0]
    elements = op.arguments[: len(op.inputs)]
    return elements.index(term) if term in elements and term not in fixed else None


def _known_sum(terms: Operand, map_: ir.AffineMap) -> ir.Value | None:
    """Return the sum of `terms` into elements at `map_`, if the generic that made them has it."""
    source = walk.definer(terms.value)
    if source is None or source.name != generics.NAME or not terms.is_visited_once:
        return None
    maker, position = Generic(source), list(source.results).index(terms.value)
    for k, output in enumerate(maker.outputs if maker.outputs[position].map == terms.map else ()):
        is_alike = output.map == map_ and map_.is_projected_permutation and _is_zero(output.value)
        if (
            is_alike
            and (addend := _addend(maker, k)) is not None
            and addend == maker.yields[position]
        ):
            return source.results[k]
    return None


def _is_zero(value: ir.Value) -> bool:
    op = walk.definer(value)
    if op is not None and op.name == generics.NAME and len(op.results) == 1:
        fill = Generic(op)
        return fill.outputs[0].is_visited_once and _is_zero(fill.yields[0])
    number = op.attributes["value"] if op is not None and op.name == "arith.constant" else None
    if isinstance(number, ir.DenseElementsAttr) and number.is_splat:
        number = number.get_splat_value()
    return isinstance(number, ir.FloatAttr) and number.value == 0
