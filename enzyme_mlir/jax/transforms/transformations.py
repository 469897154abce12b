"""Our transforms, from `Code` to `Code`. Each result is kept for as long as it holds."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.extend.core import unmapped_aval
from mlir import ir

from enzyme_mlir.autodiff.requests.expander import open_workspace
from enzyme_mlir.dialect import io
from enzyme_mlir.dialect.callees import symbols_of
from enzyme_mlir.errors import Error
from enzyme_mlir.ir import walk
from enzyme_mlir.jax.code import (
    Body,
    Code,
    Purpose,
    main_of,
)
from enzyme_mlir.jax.effects import counterparts
from enzyme_mlir.jax.equations.call_table import Table
from enzyme_mlir.jax.jaxprs.tracing import Aval, Positions, require_static, residual_aval, without
from enzyme_mlir.jax.transforms import on_modules
from enzyme_mlir.jax.transforms.on_modules import Made
from enzyme_mlir.passes.manager import prepare, run_steps
from enzyme_mlir.passes.syntax import parse_pipeline


class Derived(NamedTuple):
    code: Code
    captured: list[Any]
    """Its last operands: what the rules in it close over."""
    positions: Positions
    """The results that have a tangent, or lanes."""


class Halves(NamedTuple):
    first: Code
    """`(operands, captured) -> (results, residuals)`"""
    second: Code
    """`(passed, seeds) -> gradients`"""
    captured: list[Any]
    passed: Positions
    """Positions among the operands of the first, followed by its results."""
    seeded: Positions
    """The results that vary, and so take a seed."""
    reached: Positions
    """The operands that get a gradient."""


class Stages(NamedTuple):
    first: Code
    """`(known operands, captured) -> (known results, residuals)`"""
    second: Code
    """`(passed, unknown operands) -> unknown results`"""
    captured: list[Any]
    passed: Positions
    """Positions among the operands of the first, followed by its results."""
    unknown: Positions
    """The results that depend on an unknown operand."""


def forward(code: Code, varied: Positions, wanted: Positions) -> Derived:
    """Return `(operands, tangents) -> (results, tangents)`, for the `wanted` results that vary."""
    made, table = _made(code, on_modules.forward, varied, wanted)
    (part,), (found,), captured = made.parts, made.positions, made.values(table)
    inputs = [*code.inputs, *(code.inputs[i].to_tangent_aval() for i in varied)]
    outputs = [*code.outputs, *(code.outputs[i].to_tangent_aval() for i in found)]
    in_jax = made.closing(table, counterparts.forward(code, varied, found), len(inputs))
    return Derived(part.code(table, [*inputs, *_avals(captured)], outputs, in_jax), captured, found)


def reverse(
    code: Code, varied: Positions, wanted: Positions, purpose: Purpose = Purpose.ANY
) -> Halves:
    """Return the two sweeps of the gradient, for seeds of the `wanted` results that vary.

    Except in a `PULLBACK`, the second is passed all operands first, whether or not it needs them.
    """
    made, table = _made(code, on_modules.reverse, varied, wanted, purpose)
    (first, second), (passed, seeded, reached) = made.parts, made.positions
    inputs = [*code.inputs, *_avals(captured := made.values(table))]
    residuals = [residual_aval(*x) for x in first.results[len(code.outputs) :]]
    known = [*inputs, *code.outputs, *residuals]
    seeds = [code.outputs[i].to_ct_aval() for i in seeded]
    gradients = [code.inputs[i].to_ct_aval() for i in reached]
    sweeps = counterparts.reverse(code, varied, seeded, reached, residuals)
    one, two = (made.closing(table, x, len(code.inputs)) for x in sweeps)
    two = counterparts.missing if purpose is Purpose.PULLBACK else two
    return Halves(
        first.code(table, inputs, [*code.outputs, *residuals], one),
        second.code(table, [*(known[i] for i in passed), *seeds], gradients, two),
        captured,
        passed,
        seeded,
        reached,
    )


def partial_eval(code: Code, unknown: Positions) -> Stages:
    """Return what can run without the `unknown` operands, and what is left for when they come."""
    made, table = _made(code, on_modules.partial_eval, unknown)
    (first, second), (passed, found) = made.parts, made.positions
    inputs = [*without(code.inputs, unknown), *_avals(captured := made.values(table))]
    outputs = without(code.outputs, found)
    residuals = [residual_aval(*x) for x in first.results[len(outputs) :]]
    known = [*inputs, *outputs, *residuals]
    later = [*(known[i] for i in passed), *(code.inputs[i] for i in unknown)]
    in_jax = counterparts.known_part(code, unknown, found, residuals)
    return Stages(
        first.code(table, inputs, [*outputs, *residuals], in_jax),
        second.code(table, later, [code.outputs[i] for i in found], counterparts.missing),
        captured,
        passed,
        found,
    )


def batch(code: Code, axis: Any, mapped: Positions) -> Derived:
    """Return `code` with a leading axis on the operands at `mapped`."""
    require_static([axis.size])
    made, table = _made(code, on_modules.batch, axis.size, mapped, axis=axis)
    (part,), (found,), captured = made.parts, made.positions, made.values(table)
    inputs = [_with_lanes(x, axis) if i in mapped else x for i, x in enumerate(code.inputs)]
    outputs = [_with_lanes(x, axis) if i in found else x for i, x in enumerate(code.outputs)]
    in_jax = made.closing(table, counterparts.batch(code, axis, mapped, found), len(inputs))
    return Derived(part.code(table, [*inputs, *_avals(captured)], outputs, in_jax), captured, found)


def after_pipeline(code: Code, pipeline: str) -> Code:
    """Return `code` after a user's pipeline."""

    def signature(module: ir.Operation) -> str | None:
        return str(walk.function_type(main_of(module))) if "main" in symbols_of(module) else None

    def run() -> Body:
        with code.body.opened() as module, Table(code.calls).in_use():
            before, elements = signature(module), parse_pipeline(pipeline)
            run_steps(prepare(elements, module.context, "builtin.module", True), module)
            if signature(module) != before:
                raise Error(f"the pipeline must keep @main and its type, {before}")
            return Body(io.to_bytecode(module))

    return replace(code, body=code.body.once((after_pipeline, pipeline), run))


def _avals(values: Sequence[Any]) -> list[Aval]:
    return list(map(jax.typeof, values))


def _with_lanes(aval: Aval, axis: Any) -> Aval:
    return unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis)


def _made(
    code: Code, transform: Callable[..., Made], *arguments: Hashable, axis: Any = None
) -> tuple[Made, Table]:
    task = transform, axis, *arguments
    for made in code.body.earlier(task):
        if (table := Table(code.calls, axis)).confirms(made.replies):
            return made, table
    table = Table(code.calls, axis)
    with code.body.opened() as module, open_workspace(module) as workspace, table.in_use():
        made = transform(workspace, main_of(module), *arguments)._replace(replies=table.replies)
    code.body.results.appendleft((task, made))
    return made, table
