"""Between the enzyme ops that derivatives are made of and the ops that stock MLIR knows.

Here is what each op that stands alone means. No expansion grows with the width.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from mlir import ir

from enzyme_mlir.autodiff.lower import stack_buffers
from enzyme_mlir.autodiff.lower.raising import raise_lane_ops
from enzyme_mlir.ir import buffers, build, rewrite, types, walk

__all__ = ["LOWERED", "lower_to_stock", "raise_lane_ops"]


def _read(op: ir.Operation) -> list[ir.Value]:
    # Not a tensor.generate: canonicalize would sink its load to each extract, past any store.
    buffer, *indices = op.operands
    type_ = op.result.type
    extents = [build.dim(buffer, axis) for axis in range(len(types.shape(type_)))]

    def copy(ivs: list[ir.Value], carries: list[ir.Value]) -> list[ir.Value]:
        return buffers.store(buffers.load(buffer, [*ivs, *indices]), carries[0], ivs)

    (copied,) = build.loop_nest(extents, [build.empty(extents, types.element(type_))], copy)
    return [buffers.cast(copied, type_)]


def _write(op: ir.Operation) -> list[ir.Value]:
    tensor, buffer, *indices = op.operands

    def copy(ivs: list[ir.Value], _: list[ir.Value]) -> list[ir.Value]:
        return buffers.store(buffers.load(tensor, ivs), buffer, [*ivs, *indices])

    return build.loop_nest(build.dims(tensor), [], copy)


def _broadcast(op: ir.Operation) -> list[ir.Value]:
    single, lanes = op.operands[0], walk.integers(op, "shape")
    if not types.is_tensor(single.type):
        return [build.splat(single, lanes)]
    element = types.element(single.type)
    init = build.empty([*lanes, *build.dims(single)], element)
    dimensions = {"dimensions": build.i64s(range(len(lanes)))}
    made = build.op("linalg.broadcast", [single, init], [init.type], dimensions, regions=1)
    body = build.block(made, [element, element])
    with ir.InsertionPoint(body):
        build.op("linalg.yield", [body.arguments[0]])
    return [buffers.cast(made.result, op.result.type)]


def _concat(op: ir.Operation) -> list[ir.Value]:
    first = op.operands[0]
    if not types.is_tensor(first.type):
        return [build.value("tensor.from_elements", list(op.operands), op.result.type)]
    stacked = build.empty([len(op.operands), *build.dims(first)], types.element(first.type))
    for position, single in enumerate(op.operands):
        stacked = buffers.with_lane(stacked, position, single)
    return [buffers.cast(stacked, op.result.type)]


def _extract(op: ir.Operation) -> list[ir.Value]:
    position = ir.IntegerAttr(op.attributes["index"]).value
    return [buffers.lane(op.operands[0], position, op.result.type)]


def _fill_zero(op: ir.Operation) -> list[ir.Value]:
    buffers.clear(op.operands[0])
    return []


def _atomic(op: ir.Operation) -> list[ir.Value]:
    operand, buffer, *indices = op.operands
    if "map" in op.attributes:
        whole = ir.AffineMapAttr(op.attributes["map"]).value
        parts = [ir.AffineMapAttr.get(whole.get_submap([k])) for k in range(len(whole.results))]
        indices = [build.value("affine.apply", indices, types.index(), {"map": p}) for p in parts]
    kind = {"kind": op.attributes["kind"]}
    return [build.value("memref.atomic_rmw", [operand, buffer, *indices], operand.type, kind)]


def _binomial_progress(op: ir.Operation) -> list[ir.Value]:
    """How many of `steps` steps to take before the next checkpoint, with `budget` of them left.

    With s checkpoints and r replays of each step, C(s + r, r) steps can be reversed. For the
    least r that covers all steps, advancing by C(s + r - 1, r - 1) leaves the rest in reach.
    """
    steps, budget = op.operands
    zero, one = (build.constant(number, steps.type) for number in (0, 1))
    budget = build.arith("maxsi", budget, one)

    def falls_short(state: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        return build.cmpi("slt", state[1], steps), state

    def replay_again(state: list[ir.Value]) -> list[ir.Value]:
        replays, reach = build.arith("addi", state[0], one), state[1]
        product = build.arith("muli", reach, build.arith("addi", budget, replays))
        return [replays, build.arith("divsi", product, replays), reach]

    advance = build.while_loop([zero, one, one], falls_short, replay_again).results[2]
    return [build.arith("minsi", advance, steps)]


_EXPANSIONS: dict[str, Callable[[ir.Operation], list[ir.Value]]] = {
    "enzyme.affine_atomic_rmw": _atomic,
    "enzyme.atomic_rmw": _atomic,
    "enzyme.binomial_progress": _binomial_progress,
    "enzyme.broadcast": _broadcast,
    "enzyme.concat": _concat,
    "enzyme.extract": _extract,
    "enzyme.fill_zero": _fill_zero,
    "enzyme.ignore_derivatives": lambda op: [buffers.cast(op.operands[0], op.result.type)],
    "enzyme.read": _read,
    "enzyme.write": _write,
}

LOWERED = frozenset({*stack_buffers.NAMES, *_EXPANSIONS})
"""The ops that `lower_to_stock` can lower."""


def lower_to_stock(module: ir.Operation, names: Collection[str] | None = None) -> None:
    """Replace the enzyme ops in `LOWERED`, or only those in `names`, by stock ops.

    The ops on stacks and slots go together: naming one lowers them all, and their tensors then
    move through `enzyme.read` and `enzyme.write`.
    """
    wanted = LOWERED if names is None else LOWERED.intersection(names)
    with module.context, module.location:
        if wanted & stack_buffers.NAMES:
            stack_buffers.lower_stacks(module)
        rewrite.apply(module, {x: _EXPANSIONS[x] for x in wanted - stack_buffers.NAMES})
