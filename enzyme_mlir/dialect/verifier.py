"""Verifies the enzyme ops, which MLIR lets pass unchecked."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mlir import ir

from enzyme_mlir.dialect import generated_ops as ops
from enzyme_mlir.dialect.callees import Callees, callee_type
from enzyme_mlir.dialect.constraints import held_type
from enzyme_mlir.dialect.custom_rules import verify_rules
from enzyme_mlir.dialect.diagnostics import mlir_errors
from enzyme_mlir.dialect.reader import unknown_op
from enzyme_mlir.dialect.request_verifier import verify_batch, verify_derivative
from enzyme_mlir.dialect.view import View, invalid
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import types, walk

_REGION_OPS = (ops.FwddiffRegionOp.NAME, ops.AutodiffRegionOp.NAME)


def _expect(view: View, name: str, value: ir.Value, *allowed: ir.Type | None) -> None:
    if value.type not in allowed:
        raise invalid(view.op, f"'{name}' must be {allowed[0]}, not {value.type}")


def _with_lanes(view: View, type_: ir.Type, lanes: tuple[int, ...]) -> ir.Type:
    if types.DYNAMIC in lanes:
        raise invalid(view.op, "needs a static 'shape'")
    return types.with_lanes(type_, lanes)


def _broadcast(view: ops.BroadcastOp) -> None:
    _expect(view, "output", view.output, _with_lanes(view, view.input.type, view.shape))


def _concat(view: ops.ConcatOp) -> None:
    if not view.inputs:
        raise invalid(view.op, "takes at least 1 operand, but has 0")
    type_ = view.inputs[0].type
    for value in view.inputs:
        _expect(view, "inputs", value, type_)
    _expect(view, "output", view.output, types.with_lanes(type_, [len(view.inputs)]))


def _extract(view: ops.ExtractOp) -> None:
    shape, element = types.shape(view.input.type), types.element(view.input.type)
    if not shape or view.index < 0 or 0 <= shape[0] <= view.index:
        raise invalid(view.op, f"index {view.index} is out of range for {view.input.type}")
    scalar = [element] if len(shape) == 1 else []
    _expect(view, "output", view.output, *scalar, types.tensor(shape[1:], element))


def _leading_part(view: ops.ReadOp | ops.WriteOp) -> ir.Type:
    shape, element = types.shape(view.memref.type), types.element(view.memref.type)
    if len(view.indices) > len(shape):
        raise invalid(view.op, f"has more indices than {view.memref.type} has dimensions")
    return types.tensor(shape[: len(shape) - len(view.indices)], element)


def _atomic(view: ops.AtomicRmwOp | ops.AffineAtomicRmwOp) -> None:
    element, rank = types.element(view.memref.type), len(types.shape(view.memref.type))
    _expect(view, "value", view.value, element)
    _expect(view, "output", view.output, element)
    indices = rank
    if isinstance(view, ops.AffineAtomicRmwOp):
        indices = view.map.n_inputs
        if len(view.map.results) != rank:
            raise invalid(view.op, f"needs one map result for each dimension of {view.memref.type}")
    if len(view.indices) != indices:
        raise invalid(view.op, f"has {len(view.indices)} indices instead of {indices}")
    numbers = ir.FloatType if view.kind.name.endswith("F") else ir.IntegerType
    is_assignment = view.kind is ops.AtomicKind.ASSIGN
    if not isinstance(element, (ir.FloatType, ir.IntegerType) if is_assignment else numbers):
        raise invalid(view.op, f"cannot apply {view.kind.name.lower()} to {element}")


def _binomial_progress(view: ops.BinomialProgressOp) -> None:
    _expect(view, "budget", view.budget, view.steps.type)
    _expect(view, "output", view.output, view.steps.type)


def _yield(view: ops.YieldOp) -> None:
    parent = view.op.parent
    if parent is None or parent.name not in _REGION_OPS:
        raise invalid(view.op, f"must be directly inside {' or '.join(_REGION_OPS)}")
    if walk.ops(view.op.block)[-1] != view.op:
        raise invalid(view.op, "must be the last op of its block")


def region_type(op: ir.Operation) -> ir.FunctionType:
    """Return the type of the function that the body of a region request amounts to."""
    ends = [last for block in walk.blocks(op) for last in walk.ops(block)[-1:]]
    yielded = {tuple(x.type for x in end.operands) for end in ends if end.name == ops.YieldOp.NAME}
    if len(yielded) != 1:
        raise invalid(op, "must end in enzyme.yield, with the same types on every path")
    return ir.FunctionType.get(list(walk.body(op).arguments.types), list(yielded.pop()))


_CHECKS: dict[type[View], Callable[[Any], None]] = {
    ops.FwddiffRegionOp: lambda v: verify_derivative(v.op, region_type(v.op)),
    ops.AutodiffRegionOp: lambda v: verify_derivative(v.op, region_type(v.op)),
    ops.YieldOp: _yield,
    ops.IgnoreDerivativesOp: lambda v: _expect(v, "output", v.output, v.input.type),
    ops.BroadcastOp: _broadcast,
    ops.ConcatOp: _concat,
    ops.ExtractOp: _extract,
    ops.ReadOp: lambda v: _expect(v, "output", v.output, _leading_part(v)),
    ops.WriteOp: lambda v: _expect(v, "value", v.value, _leading_part(v)),
    ops.PushOp: lambda v: _expect(v, "value", v.value, held_type(v.cache.type, "Cache")),
    ops.PopOp: lambda v: _expect(v, "output", v.output, held_type(v.cache.type, "Cache")),
    ops.SetOp: lambda v: _expect(v, "value", v.value, held_type(v.gradient.type, "Gradient")),
    ops.GetOp: lambda v: _expect(v, "output", v.output, held_type(v.gradient.type, "Gradient")),
    ops.AtomicRmwOp: _atomic,
    ops.AffineAtomicRmwOp: _atomic,
    ops.BinomialProgressOp: _binomial_progress,
    ops.ShadowedOp: lambda v: _expect(v, "output", v.output, v.primal.type),
}


def _verify_op(op: ir.Operation, callees: Callees) -> None:
    if op.name not in ops.VIEWS:
        raise error_at(op, unknown_op(op.name))
    view = ops.VIEWS[op.name](op)
    view.verify()
    if isinstance(view, (ops.FwddiffOp, ops.AutodiffOp)):
        verify_derivative(op, callee_type(callees.find(op, view.fn)))
    elif isinstance(view, ops.BatchOp):
        verify_batch(op, callee_type(callees.find(op, view.fn)))
    elif isinstance(view, ops.JacobianOp):
        callees.find(op, view.fn)
    elif check := _CHECKS.get(type(view)):
        check(view)


def enzyme_ops(root: ir.Operation) -> list[ir.Operation]:
    """Return the enzyme ops in `root`, in the order in which they are printed."""
    return [op for op in walk.nested(root) if op.name.startswith("enzyme.")]


def verify_enzyme_ops(root: ir.Operation) -> None:
    callees = Callees()
    with root.context, mlir_errors():
        for op in walk.nested(root):
            if (name := op.name).startswith("enzyme."):
                with op.location:
                    _verify_op(op, callees)
            elif name == "func.func":
                verify_rules(op, callees)


def verify(root: ir.Operation) -> None:
    """Raise `Error` unless `root` is valid, both to MLIR and in its enzyme ops."""
    with mlir_errors():
        root.verify()
    verify_enzyme_ops(root)
