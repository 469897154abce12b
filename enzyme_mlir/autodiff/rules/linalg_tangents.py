"""The tangent of a `linalg.generic`, and its batched form. Each is one more generic."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.ir import buffers, build, linalg, rewrite, types, walk
from enzyme_mlir.ir.linalg import Generic, Operand


def costly_results(primal: Generic) -> dict[int, Operand]:
    """Return, by position, the results that a derivative had better read than compute again."""
    return {
        position: output.holding(primal.op.results[position])
        for position, output in enumerate(primal.outputs)
        if output.is_visited_once
        and (op := walk.definer(primal.yields[position])) is not None
        and op.block == primal.body
        and behaviour.dialect(op.name) == "math"
    }


@Forward.rules(linalg.GENERIC)
def _forward(f: Forward, op: ir.Operation) -> None:
    """Offer the tangent every primal operand, and trim what it does not use.

    A reduction whose tangent depends on the running value keeps a scratch copy of that output.
    """
    primal = Generic(op)
    first, known = len(primal.inputs), costly_results(primal)
    carried = [i for i, x in enumerate(primal.outputs, first) if not x.is_visited_once]
    read = [i for i in range(len(primal.operands)) if i not in carried]
    shadows = {i: x for i in read if (x := f.shadow(primal.operands[i].value)) is not None}
    wanted = [
        i
        for i, result in enumerate(op.results, first)
        if f.has_shadow(result) or (i in carried and f.has_shadow(primal.arguments[i]))
    ]
    if not wanted:
        return
    inputs = [primal.operands[i] for i in read]
    inputs += [primal.operands[i].holding(shadow) for i, shadow in shadows.items()]
    inputs += known.values()
    outputs = [
        x.holding(f.dense(x.value)) if i in carried else x.blank()
        for i, x in enumerate(primal.operands)
        if i in wanted
    ]
    outputs += [primal.operands[i] for i in carried]

    def body(arguments: list[ir.Value]) -> list[ir.Value]:
        elements, tangents, results, sums, scratch = name_elements(
            arguments, read, list(shadows), list(known), wanted, carried
        )
        elements.update(scratch)
        tangents.update((i, sums[i]) for i in carried if i in sums)
        order = range(len(primal.operands))
        values, _ = f.inline(primal.body, [elements[i] for i in order], [*map(tangents.get, order)])
        yields = [f.dense(values[i - first]) for i in wanted]
        yields += [values[i - first] for i in carried]
        for position, result in results.items():
            values[position].replace_all_uses_with(result)
        return yields

    draft = linalg.create(inputs, outputs, body)
    f.forget(draft)
    for i, shadow in zip(wanted, linalg.trim(draft, len(wanted), primal.extent), strict=True):
        f.set_shadow(op.results[i - first], shadow)


def name_elements(
    elements: Sequence[ir.Value], *groups: Sequence[int]
) -> list[dict[int, ir.Value]]:
    """Deal the arguments of a body out to groups of keys, in order."""
    remaining = iter(elements)
    return [{key: next(remaining) for key in group} for group in groups]


def _under_lanes(operand: Operand, has_lanes: bool) -> Operand:
    """Return `operand` for loops that have a new first one, over the lanes."""
    count = operand.map.n_dims
    indices: list[ir.AffineExpr] = [ir.AffineExpr.get_dim(0)] * has_lanes
    indices += [index.shift_dims(count, 1) for index in operand.map.results]
    return Operand(operand.value, ir.AffineMap.get(count + 1, 0, indices))


@Batch.rules(linalg.GENERIC)
def _batch(b: Batch, op: ir.Operation) -> None:
    """Add a loop over the lanes. The body still sees one lane, whatever it does with it."""
    old = Generic(op)
    captured = [value for value in walk.captured(op) if b.has_lanes(value)]
    scalars = [value for value in captured if not types.is_tensor(b.single_type(value))]
    inputs = [Operand(value, linalg.projection(old.rank + 1, [0])) for value in scalars]
    inputs += [_under_lanes(x, b.has_lanes(x.value)) for x in old.inputs]
    outputs = [_under_lanes(x.holding(b.widen(x.value)), True) for x in old.outputs]
    for index, loop in linalg.ivs_read(old.body):
        index.attributes["dim"] = build.i64(loop + 1)

    slices: rewrite.ValueMap = {}

    def body(elements: list[ir.Value]) -> list[ir.Value]:
        for tensor in captured:
            if tensor not in scalars:
                slices[tensor] = buffers.lane(tensor, linalg.iv(0), b.single_type(tensor))
        values = slices | dict(zip(scalars, elements, strict=False))
        return rewrite.clone_block(old.body, elements[len(scalars) :], values)

    made = linalg.create(inputs, outputs, body)
    for lane in slices.values():
        _extract_directly(lane)
    b.replace(op, list(made.results))


def _extract_directly(lane: ir.Value) -> None:
    """Have what takes an element from one lane of a tensor take it from the tensor itself."""
    source, position = list(lane.owner.operands)[:2]
    for user in walk.users(lane):
        if user.name == "tensor.extract":
            rewrite.rebuild(user, [source, position, *list(user.operands)[1:]])
