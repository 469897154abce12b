"""Lowers traced functions to StableHLO with enzyme ops, keeping what JAX's own lowering erases."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import mlir
from mlir import ir

from enzyme_mlir.backends import xla
from enzyme_mlir.dialect import custom_rules, io, jaxlib
from enzyme_mlir.dialect.jaxlib import JaxlibObject
from enzyme_mlir.errors import Error, position_of
from enzyme_mlir.ir import hlo, walk
from enzyme_mlir.jax import rules
from enzyme_mlir.jax.rewriting import Lowering, rewrite
from enzyme_mlir.jax.tracing import Aval, Traced, is_complex, is_inexact
from enzyme_mlir.passes.pipeline import prepare, run_steps
from enzyme_mlir.passes.syntax import parse_pipeline
from enzyme_mlir.transforms.requests.expand import expand_all_requests

_TIES = [f"stablehlo.{name}" for name in "abs clamp maximum minimum reduce scatter".split()]

_IN_STABLEHLO = "abs atan2 cbrt log logistic rsqrt sqrt tan tanh"
_IN_CHLO = """acos acosh asin asinh atan atanh bessel_i1e cosh digamma erf erf_inv erfc lgamma
    polygamma sinh square zeta"""
_OPS = {
    **{name: f"stablehlo.{name}" for name in _IN_STABLEHLO.split()},
    **{name: f"chlo.{name}" for name in _IN_CHLO.split()},
    "cos": "stablehlo.cosine",
    "exp": "stablehlo.exponential",
    "expm1": "stablehlo.exponential_minus_one",
    "log1p": "stablehlo.log_plus_one",
    "sin": "stablehlo.sine",
    "stop_gradient": "enzyme.ignore_derivatives",
}
"""JAX may lower these to nothing, or to approximations whose derivatives fail at some points."""
_SCANS = {"cummax": jax.lax.max, "cummin": jax.lax.min, "cumlogsumexp": jnp.logaddexp}
_LINEAR = ("custom_linear_solve", "pvary", "psum", "psum_invariant")
_RULED = {
    **dict.fromkeys(("custom_jvp_call", "random_gamma", "bessel_i0e"), (custom_rules.FORWARD,)),
    "custom_vjp_call": (custom_rules.REVERSE,),
    **dict.fromkeys(_LINEAR, (custom_rules.FORWARD, custom_rules.REVERSE)),
}
"""The primitives whose derivative is by definition their rule, not that of what they run."""

Values = Sequence[JaxlibObject]


@dataclass(frozen=True, eq=False)
class Request:
    """An enzyme op on `function`, or without a `name`, the function after a pipeline of passes."""

    function: Traced
    outputs: Sequence[Aval]
    name: str = ""
    attributes: dict[str, str] | None = None
    pipeline: str = ""


request_p = Primitive("enzyme")
request_p.multiple_results = True
request_p.def_abstract_eval(lambda *_, request: list(request.outputs))


def _run(*operands: Any, request: Request) -> Any:
    with jax.disable_jit(False):
        return jax.jit(partial(request_p.bind, request=request))(*operands)


def _type(aval: Aval) -> JaxlibObject:
    if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
        aval = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
    return jaxlib.tensor_type(aval.shape, aval.dtype)


def _inline(ctx: JaxlibObject, function: Traced, operands: Values, order: int) -> Values:
    """Lower `function` here. `order` says how many derivatives will be taken of it."""
    closed = jax.make_jaxpr(function.call)(*function.inputs)
    call = jaxpr_as_fun(rewrite(closed, partial(_own_lowering, order)))
    ctx = ctx.replace(avals_in=function.inputs, avals_out=function.outputs, tokens_out=None)
    return mlir.lower_fun(call)(ctx, *operands)


def _define(
    ctx: JaxlibObject,
    name: str,
    function: Traced,
    order: int,
    attributes: dict[str, str] | None = None,
) -> str:
    body = partial(_inline, ctx, function, order=order)
    return jaxlib.define(ctx, name, list(map(_type, function.inputs)), body, attributes)


def _emit(ctx: JaxlibObject, *operands: JaxlibObject, request: Request, order: int) -> Values:
    """Lower a request inside a module that our passes will see."""
    if not request.name:
        module = _module(ctx, lambda inner: _define(inner, "main", request.function, order))
        _run_pipeline(module, request.pipeline)
        return jaxlib.call_text(ctx, io.to_jaxlib(module.operation), position_of, operands)
    order = max(order, 0) + (request.name != "enzyme.batch")
    attributes = {**(request.attributes or {}), "fn": _define(ctx, "f", request.function, order)}
    return jaxlib.create(request.name, operands, list(map(_type, request.outputs)), attributes)


def _module(ctx: JaxlibObject, build: Callable[[JaxlibObject], object]) -> ir.Module:
    return io.parse(jaxlib.lower_apart(ctx, build), "<jax>", allow_unregistered=True)


def _run_pipeline(module: ir.Module, pipeline: str) -> None:
    def signature() -> str | None:
        table = ir.SymbolTable(module.operation)
        return str(walk.function_type(table["main"].operation)) if "main" in table else None

    before = signature()
    run_steps(
        prepare(parse_pipeline(pipeline), module.context, "builtin.module", True), module.operation
    )
    if signature() != before:
        raise Error(f"the pipeline must keep @main and its type, {before}")


def _lower(ctx: JaxlibObject, *operands: JaxlibObject, request: Request) -> Values:
    """Lower a request in a program of JAX's: expand it, with all those inside it, and call that."""

    def build(inner: JaxlibObject) -> None:
        kinds = [operand.type for operand in operands]
        jaxlib.define(inner, "main", kinds, lambda x: _emit(inner, *x, request=request, order=0))

    module = _module(ctx, build)
    with module.context:
        for op in walk.named(module.operation, *_TIES):
            if op.parent is not None and op.parent.name != "stablehlo.reduce_window":
                op.attributes[hlo.SHARED_TIES] = ir.UnitAttr.get()
    expand_all_requests(module.operation)
    return jaxlib.call_text(ctx, xla.lower(module.operation, "main"), position_of, operands)


request_p.def_impl(_run)
mlir.register_lowering(request_p, _lower)


def _elementwise(name: str, ctx: JaxlibObject, *operands: JaxlibObject) -> Values:
    """An operand may have extents of 1, or be a scalar, where the result has more."""
    (result,), spread = ctx.avals_out, []
    for operand, aval in zip(operands, ctx.avals_in, strict=True):
        if aval.shape != result.shape:
            axes = ", ".join(map(str, range(aval.ndim)))
            attributes = {"broadcast_dimensions": f"array<i64{': ' * bool(axes)}{axes}>"}
            wide = [jaxlib.tensor_type(result.shape, aval.dtype)]
            (operand,) = jaxlib.create("stablehlo.broadcast_in_dim", [operand], wide, attributes)
        spread.append(operand)
    return jaxlib.create(name, spread, [_type(result)], {})


def _cholesky(ctx: JaxlibObject, x: JaxlibObject) -> Values:
    return jaxlib.create("stablehlo.cholesky", [x], [x.type], {"lower": "true"})


def _triangular_solve(
    ctx: JaxlibObject, a: JaxlibObject, b: JaxlibObject, **options: bool
) -> Values:
    if options["conjugate_a"] and is_complex(ctx.avals_in[0]):
        (a,) = jaxlib.create("chlo.conj", [a], [a.type], {})
    attributes = {x: json.dumps(bool(options[x])) for x in ("left_side", "lower", "unit_diagonal")}
    how = "TRANSPOSE" if options["transpose_a"] else "NO_TRANSPOSE"
    attributes["transpose_a"] = f"#stablehlo<transpose {how}>"
    return jaxlib.create("stablehlo.triangular_solve", [a, b], [b.type], attributes)


def _scan(
    combine: Callable[..., Any], order: int, ctx: JaxlibObject, x: JaxlibObject, **options: Any
) -> Values:
    """JAX breaks the ties of a running extreme as this scan does."""

    def call(given: Any) -> list[Any]:
        return [jax.lax.associative_scan(combine, given, **options)]

    return _inline(ctx, Traced(call, ctx.avals_in, ctx.avals_out), [x], order)


def _with_rules(equation: JaxprEqn, order: int, ctx: JaxlibObject, *operands: Any) -> Values:
    """Call a function with the rules of an equation. They may use it again, to a lower order."""
    function, found = rules.applied(equation), {}
    if custom_rules.FORWARD in _RULED[equation.primitive.name]:
        found[custom_rules.FORWARD] = rules.forward(function)
    if custom_rules.REVERSE in _RULED[equation.primitive.name]:
        found[custom_rules.AUGMENTED], found[custom_rules.REVERSE] = rules.reverse(function)
    attributes = {name: _define(ctx, "rule", rule, order - 1) for name, rule in found.items()}
    if "call_jaxpr" in equation.params:
        body = replace(function, call=jaxpr_as_fun(equation.params["call_jaxpr"]))
        callee = _define(ctx, "ruled", body, order, attributes)
    else:
        callee = _define(ctx, "ruled", function, -1, attributes)
    results = list(map(_type, function.outputs))
    return jaxlib.create("func.call", operands, results, {"callee": callee})


def _own_lowering(order: int, equation: JaxprEqn) -> Lowering | None:
    """Return our lowering of an equation, where that of JAX would give another derivative."""
    name, params = equation.primitive.name, equation.params
    if equation.primitive is request_p:
        return partial(_emit, order=order, **params)
    # Reverse mode transposes a forward rule, and with it the linear equations in the rule.
    if name in _RULED and order >= (0 if name in _LINEAR else 1):
        return partial(_with_rules, equation, order)
    if order < 0:
        return None
    if name in _SCANS:
        return partial(_scan, _SCANS[name], order, **params)
    if name in _OPS and is_inexact(equation.outvars[0].aval) and params.get("accuracy") is None:
        return partial(_elementwise, _OPS[name])
    if name == "triangular_solve":
        return partial(_triangular_solve, **params)
    return _cholesky if name == "cholesky" else None
