"""Separates the ops that need only the known arguments of a function from those that need more.

Each op of its own block is then of one kind, so that `split` can cut it in two.

%y, %dy = custom_call @jvp(%x, %dx)    ==>    %y, %r = custom_call @known(%x)
                                              %dy = custom_call @rest(%r, %dx)
"""

from __future__ import annotations

import math
from collections.abc import Callable

from mlir import ir

from enzyme_mlir.analysis import flow
from enzyme_mlir.autodiff.prepare.inline import inline_calls
from enzyme_mlir.autodiff.prepare.normalize import normalize
from enzyme_mlir.autodiff.stablehlo import raise_functions
from enzyme_mlir.autodiff.stablehlo.hoisting import hoist_from
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.dialect.marks import BARRIER, RECOMPUTE
from enzyme_mlir.ir import build, hlo, rewrite, walk
from enzyme_mlir.jax.code import custom_calls
from enzyme_mlir.jax.equations import rules
from enzyme_mlir.jax.equations.call_table import Reply, current, load
from enzyme_mlir.jax.jaxprs.tracing import Positions, without
from enzyme_mlir.jax.transforms.fission import distribute, find_unknown
from enzyme_mlir.jax.transforms.splitting import split


def separated(
    workspace: Workspace, function: ir.Operation, arguments: Positions
) -> tuple[ir.Operation, Positions]:
    """Return such a copy of `function` for these unknown arguments, and its unknown results."""
    copy = normalize(workspace, function)
    _inline(workspace, copy, lambda call: RECOMPUTE in call.attributes)
    for loop in walk.named(copy, "scf.for"):
        hoist_from(loop)
    checkpoints = walk.named(copy, "func.call")
    opaque = [x for x in custom_calls(copy) if len(x.results) > 1 or hlo.has_effects(x)]

    def spread(op: ir.Operation, operands: Positions) -> Positions:
        if op.name == "func.call":
            return workspace.once(_known_part, _callee(workspace, op), operands)[1]
        return _stages(op, operands).positions

    unknown = find_unknown(copy, arguments, dict.fromkeys([*checkpoints, *opaque]), spread)
    reached = {op: flow.positions(op.operands, unknown) for op in [*checkpoints, *opaque]}
    kept = {op for op in checkpoints if op in unknown or reached[op]}
    for op, operands in [(op, x) for op, x in reached.items() if x and op not in unknown]:
        (_divide_checkpoint if op.name == "func.call" else _divide_opaque)(workspace, op, operands)
    _inline(workspace, copy, kept.__contains__)
    unknown = find_unknown(copy, arguments)
    found = flow.positions(walk.terminator(walk.body(copy)).operands, unknown)
    distribute(workspace, copy, unknown)
    raise_functions(workspace.symbols, copy, workspace.closure)
    return copy, found


def _callee(workspace: Workspace, call: ir.Operation) -> ir.Operation:
    return workspace.symbols[walk.text(call, "callee")]


def _inline(
    workspace: Workspace, function: ir.Operation, stays: Callable[[ir.Operation], bool]
) -> None:
    inline_calls(function, lambda x: None if stays(x) else _callee(workspace, x), math.inf)


def _stages(call: ir.Operation, operands: Positions) -> Reply:
    return current.get().ask(call, "linearize", rules.stages, operands)


def _divide_opaque(workspace: Workspace, call: ir.Operation, operands: Positions) -> None:
    """JAX's own partial evaluation gives the two parts."""
    if (reply := _stages(call, operands)).rules:
        first, second = (load(workspace, rule) for rule in reply.rules)
        known = without(range(len(call.results)), reply.positions)
        with build.before(call):
            early = list(build.call(first, without(list(call.operands), operands)).results)
            late = build.call(second, [*early[len(known) :], *(call.operands[i] for i in operands)])
        found = dict(zip([*reply.positions, *known], [*late.results, *early], strict=False))
        rewrite.replace(call, [found[i] for i in range(len(found))])


def _divide_checkpoint(workspace: Workspace, call: ir.Operation, operands: Positions) -> None:
    """The known results are computed apart. The call stays, and computes again what it needs."""
    first, found = workspace.once(_known_part, _callee(workspace, call), operands)
    with build.before(call):
        early = build.call(first, without(list(call.operands), operands)).results
    for old, new in zip(without(list(call.results), found), early, strict=False):
        old.replace_all_uses_with(new)
    call.attributes[BARRIER] = call.attributes[RECOMPUTE]


def _known_part(
    workspace: Workspace, function: ir.Operation, arguments: Positions
) -> tuple[ir.Operation, Positions]:
    whole, found = separated(workspace, function, arguments)
    early = without(range(len(walk.function_type(whole).results)), found)
    return normalize(workspace, split(workspace, whole, arguments, early).first), found
