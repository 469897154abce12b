"""Turning elementwise ops on tensors into `linalg.generic`, which later stages fuse and bufferize.

%t = tensor.splat %a[%n]            %t = generic outs(empty(%n)) { %a }
%r = arith.mulf %t, %x       =>     %r = generic ins(%t, %x) { t * x }
"""

from __future__ import annotations

import math

from mlir import ir

from enzyme_mlir.codegen import simd
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import build, linalg, rewrite, types, walk

TENSORS = (ir.RankedTensorType, ir.UnrankedTensorType)

_SOURCES = "arith.constant func.func bufferization. builtin. enzyme. tensor. ub.".split()
"""The ops that can make a tensor without being given one."""


def has_tensors(module: ir.Operation) -> bool:
    for op in walk.prefixed(module, *_SOURCES):
        found = op.results.types
        if op.name == "func.func":
            found = [*walk.function_type(op).inputs, *walk.function_type(op).results]
        if any(isinstance(type_, TENSORS) for type_ in found):
            return True
    return False


def elementwise_to_linalg(module: ir.Operation) -> None:
    if has_tensors(module):
        run_passes(module, "canonicalize")
        rewrite.apply(module, {"arith.select": _choose_whole})
        run_passes(module, "convert-elementwise-to-linalg")
        rewrite.apply(module, {"arith.constant": _fill_constant, "tensor.splat": _fill_splat})


def _choose_whole(op: ir.Operation) -> list[ir.Value] | None:
    """Keep a choice between tensors from becoming a loop, since their shapes may differ."""
    condition, first, second = op.operands
    if types.is_tensor(condition.type) or not types.is_dynamic(first.type):
        return None
    return [build.if_else(condition, lambda: [first], lambda: [second]).result]


def _filled(type_: ir.Type, element: ir.Value, sizes: list[ir.Value]) -> list[ir.Value]:
    empty = build.empty(build.join_extents(types.shape(type_), sizes), element.type)
    return [linalg.elementwise([], empty, lambda _: element).result]


def _fill_splat(op: ir.Operation) -> list[ir.Value]:
    """Compute a splat in a loop, which can fuse."""
    element, *sizes = op.operands
    return _filled(op.result.type, element, sizes)


def _fill_constant(op: ir.Operation) -> list[ir.Value] | None:
    """Keep a large splat constant out of the program's data."""
    type_ = op.result.type
    is_small = math.prod(types.shape(type_)) <= simd.MAX_ELEMENTS
    if is_small or not simd.is_scalar(types.element(type_)):
        return None
    dense = op.attributes["value"]
    if not isinstance(dense, ir.DenseElementsAttr) or not dense.is_splat:
        return None
    attributes = {"value": dense.get_splat_value()}
    return _filled(type_, build.value("arith.constant", [], types.element(type_), attributes), [])
