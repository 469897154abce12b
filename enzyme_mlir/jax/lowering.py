"""Lowers traced functions to StableHLO with enzyme ops, keeping what JAX's own lowering erases."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, primitives
from jax.interpreters import mlir
from mlir import ir

from enzyme_mlir.backends import xla
from enzyme_mlir.dialect import custom_rules, io, jaxlib
from enzyme_mlir.dialect.jaxlib import JaxlibObject
from enzyme_mlir.errors import Error, position_of
from enzyme_mlir.ir import hlo, walk
from enzyme_mlir.jax import rules
from enzyme_mlir.jax.tracing import Aval, Traced
from enzyme_mlir.passes.pipeline import prepare, run_steps
from enzyme_mlir.passes.syntax import parse_pipeline
from enzyme_mlir.transforms.expand import expand_all_requests

_TIES = [f"stablehlo.{name}" for name in "abs clamp maximum minimum reduce scatter".split()]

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


@request_p.def_impl
def _run(*operands: Any, request: Request) -> Any:
    with jax.disable_jit(False):
        return jax.jit(partial(request_p.bind, request=request))(*operands)


def _type(aval: Aval) -> JaxlibObject:
    if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
        aval = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
    return jaxlib.tensor_type(aval.shape, aval.dtype)


def _inline(ctx: JaxlibObject, function: Traced, operands: Values, order: int) -> Values:
    """Lower `function` here. `order` says how many derivatives will be taken of it."""
    outer = ctx.module_context
    parameters = replace(outer.lowering_parameters, override_lowering_rules=_overrides(order))
    inner = outer.replace(
        lowering_parameters=parameters, lowering_cache={}, cached_primitive_lowerings={}
    )
    ctx = ctx.replace(
        module_context=inner, avals_in=function.inputs, avals_out=function.outputs, tokens_out=None
    )
    return mlir.lower_fun(function.call)(ctx, *operands)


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


mlir.register_lowering(request_p, _lower)


def _same(name: str, ctx: JaxlibObject, x: JaxlibObject, **_: object) -> Values:
    return jaxlib.create(name, [x], [x.type], {})


def _cholesky(ctx: JaxlibObject, x: JaxlibObject) -> Values:
    return jaxlib.create("stablehlo.cholesky", [x], [x.type], {"lower": "true"})


def _triangular_solve(
    ctx: JaxlibObject, a: JaxlibObject, b: JaxlibObject, **options: bool
) -> Values:
    if options["conjugate_a"] and jnp.issubdtype(ctx.avals_in[0].dtype, jnp.complexfloating):
        (a,) = _same("chlo.conj", ctx, a)
    attributes = {x: json.dumps(bool(options[x])) for x in ("left_side", "lower", "unit_diagonal")}
    how = "TRANSPOSE" if options["transpose_a"] else "NO_TRANSPOSE"
    attributes["transpose_a"] = f"#stablehlo<transpose {how}>"
    return jaxlib.create("stablehlo.triangular_solve", [a, b], [b.type], attributes)


def _scan(
    combine: Callable[[Any, Any], Any], ctx: JaxlibObject, x: JaxlibObject, **options: Any
) -> Values:
    """JAX breaks the ties of a running extreme as this scan does."""
    scan = partial(jax.lax.associative_scan, combine, **options)
    return mlir.lower_fun(scan, multiple_results=False)(ctx, x)


def _with_rules(
    primitive: Primitive,
    kinds: Sequence[str],
    order: int,
    ctx: JaxlibObject,
    *operands: JaxlibObject,
    **params: Any,
) -> Values:
    """Call a function that has the primitive's own rules. They may use it again, to a lower order."""
    function = rules.applied(primitive, params, ctx.avals_in, ctx.avals_out)
    found = {}
    if custom_rules.FORWARD in kinds:
        found[custom_rules.FORWARD] = rules.forward(function)
    if custom_rules.REVERSE in kinds:
        found[custom_rules.AUGMENTED], found[custom_rules.REVERSE] = rules.reverse(function)
    attributes = {name: _define(ctx, "rule", rule, order - 1) for name, rule in found.items()}
    results = list(map(_type, function.outputs))
    if "call_jaxpr" in params:
        body = replace(function, call=jax.extend.core.jaxpr_as_fun(params["call_jaxpr"]))
        callee = _define(ctx, "ruled", body, order, attributes)
    else:
        callee = _define(ctx, "ruled", function, -1, attributes)
    return jaxlib.create("func.call", operands, results, {"callee": callee})


def _overrides(order: int) -> tuple[tuple[Primitive, Callable[..., Values]], ...]:
    """Return the lowerings that differ from JAX's, for a function differentiated `order` times."""
    found: dict[Primitive, Callable[..., Values]] = {
        request_p: partial(_emit, order=order),
        primitives.stop_gradient_p: partial(_same, "enzyme.ignore_derivatives"),
        primitives.logistic_p: partial(_same, "stablehlo.logistic"),
        primitives.cholesky_p: _cholesky,
        primitives.triangular_solve_p: _triangular_solve,
        primitives.cummax_p: partial(_scan, jax.lax.max),
        primitives.cummin_p: partial(_scan, jax.lax.min),
        primitives.cumlogsumexp_p: partial(_scan, jnp.logaddexp),
    }
    ruled = {
        primitives.custom_jvp_call_p: [custom_rules.FORWARD],
        primitives.custom_vjp_call_p: [custom_rules.REVERSE],
        primitives.random_gamma_p: [custom_rules.FORWARD],
        primitives.bessel_i0e_p: [custom_rules.FORWARD],
    }
    # Reverse mode transposes a forward rule, and with it the solves that the rule makes.
    linear = {primitives.linear_solve_p: [custom_rules.FORWARD, custom_rules.REVERSE]}
    for primitive, kinds in {
        **(ruled if order > 0 else {}),
        **(linear if order >= 0 else {}),
    }.items():
        found[primitive] = partial(_with_rules, primitive, kinds, order)
    return tuple(found.items())
