"""Runs `Code`: as part of a program that JAX lowers, or eagerly as a program of its own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.interpreters import mlir
from mlir import ir

from enzyme_mlir.autodiff.stablehlo.absorbing import lower_absorbing
from enzyme_mlir.dialect import jaxlib
from enzyme_mlir.dialect.jaxlib import JaxlibObject
from enzyme_mlir.dialect.marks import GENERATED
from enzyme_mlir.errors import position_of
from enzyme_mlir.ir import walk
from enzyme_mlir.jax import opaque
from enzyme_mlir.jax.code import Body, Code, code_p
from enzyme_mlir.passes.manager import run_pipeline
from enzyme_mlir.program.xla_jit import to_stablehlo

Values = Sequence[JaxlibObject]


def _finished(body: Body) -> str:
    """Return the text for jaxlib, in a form that nothing will differentiate."""
    with body.opened() as module:
        for function in walk.named(module, "func.func"):
            function.attributes[GENERATED] = ir.UnitAttr.get()
            lower_absorbing(function)
        run_pipeline(module, ["enzyme-shorten-guards", "enzyme-drop-generated-marks"])
        return to_stablehlo(module, "main")


def _lower(ctx: JaxlibObject, *operands: JaxlibObject, code: Code, **_: Any) -> Values:
    text = code.body.once(_finished, partial(_finished, code.body))
    targets = {opaque.TARGET: partial(_lower_opaque, ctx, code)}
    return jaxlib.call_text(ctx, text, position_of, operands, targets)


def _lower_opaque(ctx: JaxlibObject, code: Code, op: JaxlibObject) -> Values:
    """Build a call of JAX's own lowering of one of our custom calls."""
    function = code.calls[int(op.attributes["backend_config"].value)].function
    ctx = ctx.replace(
        avals_in=function.inputs, avals_out=function.outputs, tokens_out=None, const_lowering={}
    )
    operands, body = list(op.operands), mlir.lower_fun(function.call)
    name = jaxlib.define(ctx, "opaque", [x.type for x in operands], lambda x: body(ctx, *x))
    return jaxlib.create("func.call", operands, [x.type for x in op.results], {"callee": name})


def _run(*operands: Any, code: Code, **_: Any) -> Any:
    def enzyme(*given: Any) -> list[Any]:
        return code(*given)

    with jax.disable_jit(False):
        return code.body.once(code.behaviour, lambda: jax.jit(enzyme))(*operands)


code_p.def_impl(_run)
mlir.register_lowering(code_p, _lower)
