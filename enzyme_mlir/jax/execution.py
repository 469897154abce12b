"""Runs `Code`: as part of a program that JAX lowers, or eagerly as a program of its own."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from mlir import ir

from enzyme_mlir.autodiff.rules.stablehlo.rematerialization import inline_recomputed
from enzyme_mlir.autodiff.stablehlo.absorbing import lower_absorbing, version_loops
from enzyme_mlir.autodiff.stablehlo.guard_chains import merge_guards
from enzyme_mlir.autodiff.stablehlo.hoisting import sink_constants
from enzyme_mlir.autodiff.stablehlo.shardings import ifs_to_cases
from enzyme_mlir.autodiff.stablehlo.while_unrolling import unroll_loops
from enzyme_mlir.dialect import jaxlib
from enzyme_mlir.dialect.jaxlib import JaxlibObject
from enzyme_mlir.dialect.marks import GENERATED
from enzyme_mlir.errors import Error, position_of
from enzyme_mlir.ir import walk
from enzyme_mlir.jax.code import Code, code_p, main_of
from enzyme_mlir.jax.devices import unreduced
from enzyme_mlir.jax.devices.placing import spans_devices
from enzyme_mlir.jax.effects import user_checks
from enzyme_mlir.jax.effects.carrying import carry
from enzyme_mlir.jax.effects.silencing import quietly
from enzyme_mlir.jax.equations import opaque
from enzyme_mlir.jax.internals import InternalFloatingPointError
from enzyme_mlir.jax.jaxprs.tracing import Positions, Traced, is_inexact, residual_aval, traced
from enzyme_mlir.passes.manager import run_pipeline
from enzyme_mlir.program.xla_jit import to_stablehlo

Values = Sequence[JaxlibObject]


def _is_local(code: Code) -> bool:
    """Whether one device can run any part of it again, with nobody the wiser."""
    return not code.effects and not any(spans_devices(call.equation) for call in code.calls)


def _finished(code: Code, ordered: Positions, tokens: int) -> str:
    """Return the text for jaxlib, in a form that nothing will differentiate."""
    with code.body.opened() as module:
        inline_recomputed(module, main_of(module))
        unreduced.mark_sums(module, code)
        for function in walk.named(module, "func.func"):
            unroll_loops(function)
            sink_constants(function)
            function.attributes[GENERATED] = ir.UnitAttr.get()
            if _is_local(code):
                version_loops(function)
            lower_absorbing(function)
            ifs_to_cases(function)
            merge_guards(function, is_final=True)
        run_pipeline(module, ["enzyme-shorten-guards", "enzyme-drop-generated-marks"])
        if tokens:
            carry(module, ordered, ["!stablehlo.token"] * tokens)
        return to_stablehlo(module, "main")


def _lower(ctx: JaxlibObject, *operands: JaxlibObject, code: Code, **_: Any) -> Values:
    effects = [x for x, _ in ctx.tokens_in.items() if x in code.effects]
    ordered = tuple(i for i, x in enumerate(code.calls) if not x.effects.isdisjoint(effects))
    task = _finished, ordered, len(effects), _is_local(code), unreduced.shapes(code)
    text = code.body.once(task, partial(_finished, code, ordered, len(effects)))
    targets = {opaque.TARGET: partial(_lower_opaque, ctx, code, effects)}
    targets[unreduced.TARGET] = partial(_lower_sum, ctx, code)
    if "cpu" in (ctx.platforms or ctx.module_context.platforms):
        targets["stablehlo.triangular_solve"] = partial(_lower_solve, ctx)
    tokens = map(ctx.tokens_in.get, effects)
    results = jaxlib.call_text(ctx, text, position_of, [*operands, *tokens], targets)
    count = len(code.outputs)
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(_tokens(effects, results[count:])))
    return results[:count]


def _tokens(effects: Sequence[Any], values: Values) -> JaxlibObject:
    return mlir.TokenSet(dict(zip(effects, values, strict=False)))


def _lower_opaque(ctx: JaxlibObject, code: Code, effects: list[Any], op: JaxlibObject) -> Values:
    return _call(ctx, code.calls[_number(op)].function, effects, op)


def _lower_sum(ctx: JaxlibObject, code: Code, op: JaxlibObject) -> Values:
    return _call(ctx, unreduced.addition(code, _number(op)), [], op)


def _number(op: JaxlibObject) -> int:
    return int(op.attributes["backend_config"].value)


def _lower_solve(ctx: JaxlibObject, op: JaxlibObject) -> Values:
    """JAX calls LAPACK, where XLA would invert blocks of the matrix in a loop."""
    options = {x: op.attributes[x].value for x in ("left_side", "lower", "unit_diagonal")}
    how = str(op.attributes["transpose_a"])
    options |= {"transpose_a": "NO_TRANSPOSE" not in how, "conjugate_a": "ADJOINT" in how}
    inputs = [residual_aval(x.type.shape, str(x.type.element_type)) for x in op.operands]
    solve = traced(lambda a, b: [jax.lax.linalg.triangular_solve(a, b, **options)], inputs)
    return _call(ctx, solve, [], op)


def _call(ctx: JaxlibObject, function: Traced, effects: list[Any], op: JaxlibObject) -> Values:
    """Build a call of JAX's own lowering of `function` in place of `op`, with any tokens last."""
    operands, count = list(op.operands), len(function.inputs)
    function = unreduced.on_stacks(function)

    def body(given: Values) -> Values:
        inner = ctx.replace(
            avals_in=function.inputs,
            avals_out=function.outputs,
            tokens_in=_tokens(effects, given[count:]),
            tokens_out=None,
            const_lowering={},
            # Those of an export. No shape here depends on them, and the platform is settled.
            dim_var_values=[
                mlir.ir_constant(np.dtype(f"int{x.type.element_type.width}").type(0))
                for x in ctx.dim_var_values
            ],
        )
        results = mlir.lower_fun(function.call)(inner, *given[:count])
        return [*results, *map(inner.tokens_out.get, effects[: len(given) - count])]

    name = jaxlib.define(ctx, "opaque", [x.type for x in operands], body)
    return jaxlib.create("func.call", operands, [x.type for x in op.results], {"callee": name})


def _run(*operands: Any, code: Code, **_: Any) -> Any:
    def enzyme(*given: Any) -> list[Any]:
        return code(*given)

    if jax.config.jax_debug_nans or jax.config.jax_debug_infs:
        return _run_debugging(code, operands)
    with jax.disable_jit(False):
        if user_checks.failures(code):
            return user_checks.run_eagerly(code, operands)
        return code.body.once(code.behaviour, lambda: jax.jit(enzyme))(*operands)


def _run_debugging(code: Code, operands: Sequence[Any]) -> list[Any]:
    """JAX finds the first NaN by running its own equations one by one, so give it those."""
    with jax.debug_nans(False), jax.debug_infs(False):
        results = code(*operands)
    try:
        with suppress(NotImplementedError, ValueError, Error):
            quietly(code.counterpart)(*operands)
        return [x * 1 if is_inexact(jax.typeof(x)) else x for x in results]
    except InternalFloatingPointError as error:
        message = f"invalid value ({error.ty}) encountered in {error.name}"
        raise FloatingPointError(message) from None


def _run_on_stacks(*operands: Any, code: Code, **params: Any) -> Any:
    call = partial(unreduced.stacked_p.bind, code=code, **params)
    with jax.disable_jit(False):
        return code.body.once((_run_on_stacks, code.behaviour), lambda: jax.jit(call))(*operands)


code_p.def_impl(_run)
unreduced.stacked_p.def_impl(_run_on_stacks)
mlir.register_lowering(unreduced.stacked_p, _lower)
for _platform in (None, "cpu", "cuda", "rocm", "tpu"):  # An export for several lowers each apart.
    mlir.register_lowering(code_p, _lower, _platform)
