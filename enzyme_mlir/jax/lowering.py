"""Lowers traced functions to StableHLO with enzyme ops, keeping what JAX's own lowering erases."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir
from mlir import ir

from enzyme_mlir.dialect import io, jaxlib
from enzyme_mlir.dialect.jaxlib import JaxlibObject
from enzyme_mlir.errors import Error, position_of
from enzyme_mlir.ir import hlo, walk
from enzyme_mlir.jax import opaque, primitives, rules
from enzyme_mlir.jax.internals import RematTraced
from enzyme_mlir.jax.rewriting import Lowering, replaced_p, rewrite
from enzyme_mlir.jax.tracing import Aval, Traced, is_complex, is_inexact, of_jaxpr, tensor_type
from enzyme_mlir.passes.manager import prepare, run_pipeline, run_steps
from enzyme_mlir.passes.pipelines import EXPAND_FOR_XLA
from enzyme_mlir.passes.syntax import parse_pipeline
from enzyme_mlir.program.xla_jit import to_stablehlo

_TIES = [f"stablehlo.{name}" for name in "abs clamp maximum minimum reduce scatter".split()]

Values = Sequence[JaxlibObject]


class Counterpart(NamedTuple):
    """What JAX itself would compute from the operands of a request."""

    whole: Callable[..., Any]
    primal: Callable[..., Any]
    """The same without the derivative."""
    mapped: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function
    """In a batch those are for one element, and this maps a function over all."""


@dataclass(frozen=True, eq=False)
class Request:
    """An enzyme op on `function`, or without a `name`, the function after a pipeline of passes."""

    function: Traced
    outputs: Sequence[Aval]
    counterpart: Counterpart
    name: str = ""
    attributes: dict[str, str] | None = None
    pipeline: str = ""
    is_vmap: bool = False
    """Whether it is a batch that the user asked for, and so needs batching rules that work."""


request_p = Primitive("enzyme")
request_p.multiple_results = True
request_p.def_abstract_eval(lambda *_, request: list(request.outputs))


def _run(*operands: Any, request: Request) -> Any:
    with jax.disable_jit(False):
        return jax.jit(partial(request_p.bind, request=request))(*operands)


def _inline(ctx: JaxlibObject, function: Traced, operands: Values, in_batch: bool) -> Values:
    """Lower `function` here. `in_batch` says whether a `vmap` is around it."""
    ours = replace(function, closed=rewrite(function.closed, partial(_own_lowering, in_batch)))
    ctx = ctx.replace(avals_in=function.inputs, avals_out=function.outputs, tokens_out=None)
    return mlir.lower_fun(ours.call)(ctx, *operands)


def _define(ctx: JaxlibObject, name: str, function: Traced, in_batch: bool) -> str:
    body = partial(_inline, ctx, function, in_batch=in_batch)
    return jaxlib.define(ctx, name, list(map(tensor_type, function.inputs)), body)


def _emit(ctx: JaxlibObject, *operands: JaxlibObject, request: Request, in_batch: bool) -> Values:
    """Lower a request inside a module that our passes will see."""
    if not request.name:
        module = _module(ctx, lambda inner: _define(inner, "main", request.function, in_batch))
        _run_pipeline(module, request.pipeline)
        return jaxlib.call_text(ctx, io.to_jaxlib(module.operation), position_of, operands)
    callee = _define(ctx, "f", request.function, in_batch or request.is_vmap)
    attributes = {**(request.attributes or {}), "fn": callee}
    results = list(map(tensor_type, request.outputs))
    return jaxlib.create(request.name, operands, results, attributes)


def _module(
    ctx: JaxlibObject, build: Callable[[JaxlibObject], object], context: ir.Context | None = None
) -> ir.Module:
    text = jaxlib.lower_apart(ctx, build)
    return io.parse(text, "<jax>", context=context, allow_unregistered=True)


def _sharing_ties(module: ir.Module) -> ir.Module:
    with module.context:
        for op in walk.named(module.operation, *_TIES):
            if op.parent is not None and op.parent.name != "stablehlo.reduce_window":
                op.attributes[hlo.SHARED_TIES] = ir.UnitAttr.get()
    return module


def as_module(
    ctx: JaxlibObject, function: Traced, in_batch: bool, context: ir.Context
) -> ir.Module:
    """Return a module, ready for our passes, whose `@main` is `function`."""
    return _sharing_ties(_module(ctx, lambda x: _define(x, "main", function, in_batch), context))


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
        emit = partial(_emit, inner, request=request, in_batch=False)
        jaxlib.define(inner, "main", kinds, lambda given: emit(*given))

    with opaque.new_table(ctx) as table:
        module = _sharing_ties(_module(ctx, build))
        run_pipeline(module.operation, EXPAND_FOR_XLA)
    text = to_stablehlo(module.operation, "main")
    return jaxlib.call_text(ctx, text, position_of, operands, {opaque.TARGET: table.lower})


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
    return jaxlib.create(name, spread, [tensor_type(result)], {})


def _triangular_solve(
    ctx: JaxlibObject, a: JaxlibObject, b: JaxlibObject, **options: bool
) -> Values:
    if options["conjugate_a"] and is_complex(ctx.avals_in[0]):
        (a,) = jaxlib.create("chlo.conj", [a], [a.type], {})
    attributes = {x: json.dumps(bool(options[x])) for x in ("left_side", "lower", "unit_diagonal")}
    how = "TRANSPOSE" if options["transpose_a"] else "NO_TRANSPOSE"
    attributes["transpose_a"] = f"#stablehlo<transpose {how}>"
    return jaxlib.create("stablehlo.triangular_solve", [a, b], [b.type], attributes)


def _passes(test: Callable[[JaxprEqn], bool], equation: JaxprEqn) -> bool:
    if equation.primitive is request_p:
        return reaches(equation.params["request"].function, test)
    return test(equation)


def reaches(function: Traced, test: Callable[[JaxprEqn], bool]) -> bool:
    """Whether an equation of `function`, or of a request inside it, passes `test`."""
    return rules.holds(function, partial(_passes, test))


def _needs_batching_rule(equation: JaxprEqn) -> bool:
    """Whether our batch of its lowering would give the batching rules inside it other lanes."""
    name, params = primitives.name_in_jax(equation.primitive), equation.params
    # Lanes that take different paths would run one by one. In an unrolled loop, a carry would
    # have no lanes until it got some.
    is_unrolled = name == "scan" and (params["unroll"] != 1 or params["length"] <= 1)
    return (
        (is_unrolled or name in ("cond", "while"))
        and opaque.is_on_arrays(equation)
        and any(_passes(rules.may_mix_lanes, x) for x in primitives.nested(equation))
    )


def _unvaried(closed: Any) -> Any:
    """JAX does not differentiate the condition of a loop, so no rule gives a result there."""
    condition = Traced(closed, closed.in_avals)
    if not reaches(condition, rules.has_own_primal):
        return closed

    def stopped(x: Any) -> Any:
        return jax.lax.stop_gradient(x) if isinstance(x.aval, jax.core.ShapedArray) else x

    return jax.make_jaxpr(lambda *given: condition.call(*map(stopped, given)))(*condition.inputs)


def _own_lowering(in_batch: bool, equation: JaxprEqn) -> Lowering | JaxprEqn:
    """Return our lowering of an equation, or an equation whose lowering by JAX has its meaning."""
    name, params = primitives.name_in_jax(equation.primitive), equation.params
    if equation.primitive is replaced_p:
        return equation
    if equation.primitive is request_p:
        return partial(_emit, in_batch=in_batch, **params)
    if name == "call_hi_primitive" and isinstance(params["_prim"], RematTraced):
        body = of_jaxpr(params["_prim"].jaxpr)
        return lambda ctx, *operands: _inline(ctx, body, operands, in_batch)
    if not primitives.is_transparent(equation) or (in_batch and _needs_batching_rule(equation)):
        return opaque.lowering(equation, in_batch)
    if name in primitives.OPS and is_inexact(equation.outvars[0].aval):
        return partial(_elementwise, primitives.OPS[name])
    if name == "while":
        return equation.replace(params={**params, "cond_jaxpr": _unvaried(params["cond_jaxpr"])})
    return partial(_triangular_solve, **params) if name == "triangular_solve" else equation
