"""Ops that are short for others, which have the rules."""

from __future__ import annotations

from math import prod

from mlir import ir

from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.rules.stablehlo.common import ELEMENTWISE, on_tensors
from enzyme_mlir.autodiff.rules.stablehlo.hlo_elementwise import Algebra
from enzyme_mlir.ir import build, hlo, walk
from enzyme_mlir.ir.hlo_dimensions import Dot

_BROADCASTING = """
    add and atan2 compare complex divide maximum minimum multiply next_after or polygamma power
    remainder select shift_left shift_right_arithmetic shift_right_logical subtract xor zeta
"""


@registry.replacement("stablehlo.select", "stablehlo.clamp")
def _without_scalars(op: ir.Operation) -> list[ir.Value] | None:
    if len(set(map(hlo.rank, op.operands))) == 1:
        return None
    operands = [hlo.broadcast_trailing(x, hlo.shape(op.result)) for x in op.operands]
    return [build.value(op.name, operands, op.result.type, walk.attributes(op))]


@registry.replacement(*(f"chlo.broadcast_{name}" for name in _BROADCASTING.split()))
def _broadcasting(op: ir.Operation) -> list[ir.Value]:
    name, result = op.name.removeprefix("chlo.broadcast_"), op.result
    operands = [
        hlo.broadcast(x, hlo.shape(result), walk.integers(op, "broadcast_dimensions"))
        if "broadcast_dimensions" in op.attributes and hlo.rank(x) < hlo.rank(result)
        else hlo.broadcast_trailing(x, hlo.shape(result))
        for x in op.operands
    ]
    kinds = {"comparison_direction": "comparison_direction", "compare_type": "comparison_type"}
    attributes = {
        key: hlo.keyword_attribute(kind, hlo.keyword(op, key))
        for key, kind in kinds.items()
        if key in op.attributes
    }
    name = f"chlo.{name}" if f"chlo.{name}" in ELEMENTWISE else f"stablehlo.{name}"
    return [build.value(name, operands, result.type, attributes)]


@registry.replacement("stablehlo.broadcast")
def _broadcast(op: ir.Operation) -> list[ir.Value]:
    return [hlo.broadcast_trailing(op.operands[0], hlo.shape(op.result))]


@registry.replacement("stablehlo.sign")
def _complex_sign(op: ir.Operation) -> list[ir.Value] | None:
    """Only the sign of a real number is constant."""
    if not hlo.is_complex(op.result):
        return None
    return [Algebra(share_ties=True).direction(op.operands[0])]


@registry.replacement("stablehlo.dot")
def _dot(op: ir.Operation) -> list[ir.Value]:
    left, right = op.operands
    dot = Dot([], [], [hlo.rank(left) - 1], [0])
    return [dot.apply(left, right, hlo.element_type(op.result), walk.attributes(op))]


@registry.replacement("stablehlo.map")
def _map(op: ir.Operation) -> list[ir.Value]:
    return on_tensors(op, list(op.operands))


@registry.replacement("stablehlo.composite")
def _composite(op: ir.Operation) -> list[ir.Value]:
    callee = {"callee": op.attributes["decomposition"]}
    return list(build.op("func.call", list(op.operands), op.results.types, callee).results)


@registry.replacement("stablehlo.get_tuple_element")
def _member(op: ir.Operation) -> list[ir.Value] | None:
    source = walk.definer(op.operands[0])
    if source is None or source.name != "stablehlo.tuple":
        return None
    return [source.operands[hlo.integer(op, "index")]]


class _Features:
    """The arithmetic of batch normalization, which keeps one number for each feature."""

    def __init__(self, op: ir.Operation) -> None:
        self.source, self.scale, *_ = op.operands
        self.axis = hlo.integer(op, "feature_index")
        self.epsilon = ir.FloatAttr(op.attributes["epsilon"]).value
        self.rest = hlo.others(hlo.rank(self.source), [self.axis])

    def apply(self, name: str, x: ir.Value, per_feature: ir.Value) -> ir.Value:
        return hlo.apply(name, x, hlo.broadcast(per_feature, hlo.shape(x), [self.axis]))

    def mean(self, x: ir.Value) -> ir.Value:
        count = prod(hlo.shape(x)[axis] for axis in self.rest)
        return hlo.apply("divide", hlo.reduce(x, self.rest), count)

    def whitened(self, x: ir.Value, variance: ir.Value) -> ir.Value:
        scale = hlo.apply("rsqrt", hlo.apply("add", variance, self.epsilon))
        return self.apply("multiply", x, scale)

    def normalized(self, mean: ir.Value, variance: ir.Value, offset: ir.Value) -> ir.Value:
        unit = self.whitened(self.apply("subtract", self.source, mean), variance)
        return self.apply("add", self.apply("multiply", unit, self.scale), offset)


@registry.replacement("stablehlo.batch_norm_inference")
def _batch_norm_inference(op: ir.Operation) -> list[ir.Value]:
    *_, offset, mean, variance = op.operands
    return [_Features(op).normalized(mean, variance, offset)]


@registry.replacement("stablehlo.batch_norm_training")
def _batch_norm_training(op: ir.Operation) -> list[ir.Value]:
    features = _Features(op)
    mean = features.mean(features.source)
    centred = features.apply("subtract", features.source, mean)
    variance = features.mean(hlo.apply("multiply", centred, centred))
    return [features.normalized(mean, variance, op.operands[2]), mean, variance]


@registry.replacement("stablehlo.batch_norm_grad")
def _batch_norm_grad(op: ir.Operation) -> list[ir.Value]:
    features, (source, scale, mean, variance, seed) = _Features(op), op.operands
    unit = features.whitened(features.apply("subtract", source, mean), variance)
    along = hlo.apply("multiply", seed, unit)
    centred = features.apply("subtract", seed, features.mean(seed))
    across = hlo.apply("subtract", centred, features.apply("multiply", unit, features.mean(along)))
    gradient = features.apply("multiply", features.whitened(across, variance), scale)
    return [gradient, hlo.reduce(along, features.rest), hlo.reduce(seed, features.rest)]
