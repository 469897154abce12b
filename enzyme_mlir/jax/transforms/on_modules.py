"""What each transformation does to the module of a piece of code, apart from JAX's types."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mlir import ir

from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.autodiff.batch.batch_mode import BatchMode
from enzyme_mlir.autodiff.batch.stacking import stack_by_iteration
from enzyme_mlir.autodiff.prepare.inline import inline_calls
from enzyme_mlir.autodiff.prepare.normalize import normalize
from enzyme_mlir.autodiff.references import reachable, rename
from enzyme_mlir.autodiff.rules.stablehlo.custom_calls import TARGETS, Target
from enzyme_mlir.autodiff.stablehlo import raise_functions
from enzyme_mlir.autodiff.stablehlo.guard_chains import merge_guards
from enzyme_mlir.autodiff.tidy.prune import simplify_and_prune
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.dialect import io
from enzyme_mlir.dialect.attributes import activity_array
from enzyme_mlir.dialect.callees import symbols_of
from enzyme_mlir.dialect.requests import Activity, Mode
from enzyme_mlir.ir import build, hlo, rewrite, types, walk
from enzyme_mlir.ir.symbols import copy_of
from enzyme_mlir.jax.code import (
    Body,
    Code,
    Purpose,
    custom_calls,
    numbers_of,
    renumber,
    set_numbers,
)
from enzyme_mlir.jax.effects import counterparts
from enzyme_mlir.jax.effects.counterparts import Function
from enzyme_mlir.jax.effects.refs import Stateful
from enzyme_mlir.jax.equations.call_table import Question, Reply, Table, pass_captured
from enzyme_mlir.jax.equations.opaque_rules import use_primal_rules
from enzyme_mlir.jax.jaxprs.tracing import Aval, Positions, without
from enzyme_mlir.jax.transforms.partial_evaluation import separated
from enzyme_mlir.jax.transforms.splitting import split

_END = "enzyme.end"
"""A custom call that takes the results of a function. It ends the forward sweep, and is told which
of them vary."""
TARGETS[_END] = Target(
    has_own_primal=lambda _: True, vary=lambda op, varied: set_numbers(op, *varied)
)


_SWEEPING = frozenset(
    {"func.call"}
    | {f"stablehlo.{x}" for x in "case custom_call if optimization_barrier while".split()}
)
"""The ops that stay in the reverse sweep even if they need no seed, as a replay or a print does."""


class Part(NamedTuple):
    """One function that a transform made."""

    body: Body
    calls: Positions
    """The table's numbers for its opaque calls."""
    results: Sequence[tuple[list[int], str]]
    """The shape and the element type of each result."""

    @staticmethod
    def of(workspace: Workspace, function: ir.Operation) -> Part:
        functions = reachable(workspace.symbols.module, [function])
        module, numbers = copy_of(functions, function.location), dict[int, int]()
        rename(main := symbols_of(module.operation)[walk.symbol_name(function)], "main")
        rewrite.discard(main, "sym_visibility")
        renumber(module.operation, lambda old: numbers.setdefault(old, len(numbers)))
        results = [
            (types.shape(x), str(types.element(x))) for x in walk.function_type(main).results
        ]
        return Part(Body(io.to_bytecode(module)), tuple(numbers), results)

    def code(self, table: Table, inputs: list[Aval], outputs: list[Aval], in_jax: Function) -> Code:
        return Stateful(self.body, [table.calls[i] for i in self.calls], inputs, outputs, in_jax)


class Made(NamedTuple):
    parts: Sequence[Part]
    captured: Positions
    positions: Sequence[Positions]
    replies: dict[Question, Reply] = {}  # noqa: RUF012
    """What it rests on."""

    def values(self, table: Table) -> list[Any]:
        return table.values(self.captured)

    def closing(self, table: Table, in_jax: Function, start: int) -> Function:
        return counterparts.closing(in_jax, [table.captured[i] for i in self.captured], start)


def forward(
    workspace: Workspace, function: ir.Operation, varied: Positions, wanted: Positions
) -> Made:
    type_ = walk.function_type(function)
    count = len(type_.inputs)

    def body(arguments: list[ir.Value]) -> list[ir.Value]:
        tangents = dict(zip(varied, arguments[count:], strict=True))
        operands = [y for i in range(count) for y in [arguments[i], tangents.get(i)] if y]
        kinds = [y for i, x in enumerate(type_.results) for y in [x] * (1 + (i in wanted))]
        values = iter(_request(Mode.FORWARD, function, varied, wanted, operands, kinds))
        pairs = [(next(values), i in wanted and next(values)) for i in range(len(type_.results))]
        return [*(x for x, _ in pairs), *(x for _, x in pairs if x)]

    kinds = [*type_.inputs, *(type_.inputs[i] for i in varied)]
    main, end = _expanded(workspace, function, kinds, body)
    found = tuple(i for i in wanted if i in numbers_of(end))
    end.erase()
    _keep_results(main, [True] * len(type_.results) + [i in found for i in wanted])
    captured = pass_captured(workspace, main)
    return Made([Part.of(workspace, main)], captured, [found])


def reverse(
    workspace: Workspace,
    function: ir.Operation,
    varied: Positions,
    wanted: Positions,
    purpose: Purpose,
) -> Made:
    type_ = walk.function_type(function)
    count, outputs = len(type_.inputs), len(type_.results)

    def body(arguments: list[ir.Value]) -> list[ir.Value]:
        kinds = [*type_.results, *(type_.inputs[i] for i in varied)]
        values = _request(Mode.REVERSE, function, varied, wanted, arguments, kinds)
        # An outer derivative that got no seeds for them would run the forward sweep again.
        for position in wanted if purpose is Purpose.GRADIENT else ():
            values[position] = build.value("enzyme.ignore_derivatives", [values[position]])
        return values

    kinds = [*type_.inputs, *(type_.results[i] for i in wanted)]
    main, end = _expanded(workspace, function, kinds, body)
    entry, seeded = walk.body(main), tuple(i for i in wanted if i in numbers_of(end))
    for position, result in reversed(list(enumerate(wanted, count))):
        if result not in seeded:
            with build.at_start(entry):
                seed = entry.arguments[position]
                seed.replace_all_uses_with(hlo.constant(0, seed.type))
            entry.erase_argument(position)
    gradients = zip(varied, list(walk.terminator(entry).operands)[outputs:], strict=True)
    reached = tuple(i for i, gradient in gradients if hlo.number_in(gradient) != 0)
    _keep_results(main, [True] * outputs + [i in reached for i in varied])
    captured = pass_captured(workspace, main)
    late = {op for op in walk.following(end) if op.name in _SWEEPING}
    end.erase()
    seeds = range(count, count + len(seeded))
    *halves, passed = split(
        workspace, main, seeds, range(outputs), late, purpose is not Purpose.PULLBACK
    )
    return Made([Part.of(workspace, x) for x in halves], captured, [passed, seeded, reached])


def partial_eval(workspace: Workspace, function: ir.Operation, unknown: Positions) -> Made:
    main, found = separated(workspace, function, unknown)
    captured = pass_captured(workspace, main)
    early = without(range(len(walk.function_type(main).results)), found)
    *halves, passed = split(workspace, main, unknown, early)
    return Made([Part.of(workspace, x) for x in halves], captured, [passed, found])


def batch(workspace: Workspace, function: ir.Operation, size: int, mapped: Positions) -> Made:
    _inline_all(workspace, function)
    function = normalize(workspace, function)
    found = workspace.lanes(function, Marks(mapped, ()), size).results
    main = BatchMode(workspace, size).run(function, Marks(mapped, found))
    simplify_and_prune(workspace, workspace.closure(main))
    for part in workspace.closure(main):
        stack_by_iteration(part)
    raise_functions(workspace.symbols, main, workspace.closure)
    captured = pass_captured(workspace, main)
    return Made([Part.of(workspace, main)], captured, [found])


def _request(
    mode: Mode,
    function: ir.Operation,
    varied: Positions,
    wanted: Positions,
    operands: Sequence[ir.Value],
    results: Sequence[ir.Type],
) -> list[ir.Value]:
    type_, active = walk.function_type(function), Activity.DUP
    if mode is Mode.REVERSE:
        active = Activity.ACTIVE

    def activities(count: int, positions: Positions) -> ir.Attribute:
        found = (active if i in positions else Activity.CONST for i in range(count))
        return activity_array(found, function.context)

    attributes = {
        "fn": ir.FlatSymbolRefAttr.get(walk.symbol_name(function)),
        "activity": activities(len(type_.inputs), varied),
        "ret_activity": activities(len(type_.results), wanted),
    }
    return list(build.op(mode.value, operands, results, attributes).results)


def _expanded(
    workspace: Workspace,
    function: ir.Operation,
    arguments: Sequence[ir.Type],
    body: Callable[[list[ir.Value]], Sequence[ir.Value]],
) -> tuple[ir.Operation, ir.Operation]:
    """Return a function whose `body` is a request for `function`, expanded, and its `_END`."""
    with build.before(last := walk.terminator(walk.body(function))):
        marks = {
            "call_target_name": ir.StringAttr.get(_END),
            "has_side_effect": ir.BoolAttr.get(True),
        }
        set_numbers(build.op("stablehlo.custom_call", list(last.operands), [], marks))
    main = workspace.define(function, "derived", arguments, body)
    workspace.expand_requests(main)
    use_primal_rules(workspace, main)
    _inline_all(workspace, main)
    raise_functions(workspace.symbols, main, workspace.closure)
    for derived in workspace.closure(main):
        merge_guards(derived, is_final=False)
    return main, custom_calls(main, _END)[0]


def _inline_all(workspace: Workspace, function: ir.Operation) -> None:
    def target(call: ir.Operation) -> ir.Operation | None:
        return None if "no_inline" in call.attributes else workspace.symbols.callee(call)

    inline_calls(function, target, math.inf)


def _keep_results(function: ir.Operation, kept: Sequence[bool]) -> None:
    end = walk.terminator(walk.body(function))
    rewrite.rebuild(end, [x for x, is_kept in zip(end.operands, kept, strict=True) if is_kept])
    rewrite.refresh_signature(function)
