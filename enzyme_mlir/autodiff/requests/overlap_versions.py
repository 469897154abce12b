"""Versions a request by whether its buffers overlap, for callers that make no such test.

    func @diffef(%x, %dx, %y, %dy) {
      cf.assert %x is apart from %dx and %dy, and so is %y
      scf.if %x is apart from %y, and %dx from %dy { call @diffef.distinct(...) }
      else { call @diffef.overlapping(...) }

Only pairs of which one is written count. The first version tapes less, and its loops can be
reordered. The second is made only if some pair may overlap without that being an error.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache, partial
from itertools import combinations
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import Symbols, has_hidden_effects, post_order
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.autodiff.prepare.globals import get_global
from enzyme_mlir.autodiff.references import reachable
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.dialect.callees import FUNCTIONS, callee_type
from enzyme_mlir.dialect.checkpoints import LOOPS
from enzyme_mlir.dialect.generated_ops import BatchOp
from enzyme_mlir.dialect.requests import Mode, Role, derivative_of, signature
from enzyme_mlir.ir import build, footprints, types, walk
from enzyme_mlir.ir.addresses import Span


class _Buffer(NamedTuple):
    name: str
    source: int | ir.Operation
    """The position of an operand, or a global."""
    is_written: bool
    is_shadow: bool | None
    """None for the shadow of integers, which may be anything."""


def gains_from_distinct(symbols: Symbols, request: ir.Operation, is_final: bool) -> bool:
    """Whether a test can tell that the buffers of `request` are distinct, and would pay.

    That takes a loop. Unless our own back end follows, it also takes reverse mode.
    """
    kinds = [x.type for x in behaviour.handles(request.operands)]
    if not all(types.is_memref(x) and footprints.has_footprint(x) for x in kinds):
        return False
    if any(map(types.holds_handles, kinds)):
        return False
    reached = reachable(symbols.module, [symbols[walk.text(request, "fn")]])
    functions = [x for x in reached if x.name in FUNCTIONS]
    is_reverse = any(walk.named(x, Mode.REVERSE.value) for x in (request, *functions))
    return (
        (is_final or is_reverse)
        and any(_is_long_loop(op) for function in functions for op in walk.nested(function))
        and not has_hidden_effects(symbols, functions)
    )


def _is_long_loop(op: ir.Operation) -> bool:
    if op.name == "scf.for":
        return not Range.of(op).is_short()
    if behaviour.dialect(op.name) == "linalg":
        return bool(behaviour.handles(op.operands))
    return op.name in LOOPS or len(op.successors) > 1


class OverlapTest:
    """The pairs of buffers that the version `distinct` of a request takes to be apart."""

    def __init__(
        self,
        workspace: Workspace,
        request: ir.Operation,
        distinct: ir.Operation,
        known: Collection[int],
    ) -> None:
        """The operands at the `known` positions overlap nothing."""
        self._workspace, self._distinct = workspace, distinct
        aliasing = workspace.aliasing.of(distinct)
        effects, given = aliasing.effects(distinct), list(walk.body(distinct).arguments)
        changed, buffers = effects.writes | effects.frees, list[_Buffer]()
        for position, (name, is_shadow) in enumerate(_roles(workspace.symbols, request)):
            memory = aliasing.memory(given[position])
            if position not in known and (memory in changed or memory in effects.reads):
                buffers.append(_Buffer(name, position, memory in changed, is_shadow))
        writes_globals = effects.opaque or any(memory.foreign for memory in changed)
        functions = post_order([distinct], workspace.symbols.definitions)
        uses = (op for function in functions for op in walk.named(function, "memref.get_global"))
        for name in dict.fromkeys(walk.text(op, "name") for op in uses):
            if "constant" not in (variable := workspace.symbols[name]).attributes:
                buffers.append(_Buffer(f"the global '{name}'", variable, writes_globals, False))
        pairs = [
            (a, b)
            for a, b in combinations(buffers, 2)
            if (a.is_written or b.is_written) and isinstance(a.source, int)
        ]
        self.errors = [x for x in pairs if _is_error(*x)]
        """The pairs of a shadow and a primal."""
        self.doubtful = [x for x in pairs if not _is_error(*x)]
        """The pairs that may overlap."""

    def dispatcher(self, general: ir.Operation | None) -> ir.Operation:
        """Make a function that calls a version, or fails if a shadow overlaps a primal."""
        distinct = self._distinct

        def body(arguments: list[ir.Value]) -> Sequence[ir.Value]:
            @cache
            def handle(x: _Buffer) -> ir.Value:
                return arguments[x.source] if isinstance(x.source, int) else get_global(x.source)

            span = cache(lambda x: Span.of(handle(x)))

            def are_apart(pairs: Sequence[tuple[_Buffer, _Buffer]]) -> ir.Value:
                return build.all_of(span(a).is_apart_from(span(b)) for a, b in pairs)

            def look_closer() -> list[ir.Value]:
                footprint = cache(lambda x: footprints.Footprint.of(handle(x)))
                for pair in self.errors:
                    primal, shadow = sorted(pair, key=lambda x: bool(x.is_shadow))
                    is_apart = footprint(shadow).is_apart_from(footprint(primal))
                    build.require(is_apart, f"{shadow.name} overlaps {primal.name}")
                return []

            def call(version: ir.Operation) -> list[ir.Value]:
                return list(build.call(version, arguments).results)

            build.if_else(are_apart(self.errors), list, look_closer)
            if general is None:
                return call(distinct)
            versions = partial(call, distinct), partial(call, general)
            return list(build.if_else(are_apart(self.doubtful), *versions).results)

        inputs = walk.function_type(distinct).inputs
        return self._workspace.define(distinct, "versions", inputs, body)


def _is_error(a: _Buffer, b: _Buffer) -> bool:
    return {a.is_shadow, b.is_shadow} == {True, False}


def _roles(symbols: Symbols, request: ir.Operation) -> list[tuple[str, bool | None]]:
    if request.name == BatchOp.NAME:
        return [(f"argument {position}", False) for position in range(len(request.operands))]
    callee = symbols[walk.text(request, "fn")]
    return [
        (f"argument {position}", False)
        if role is Role.PRIMAL
        else (f"the shadow of argument {position}", types.is_differentiable(type_) or None)
        for role, position, type_ in signature(derivative_of(request), callee_type(callee)).operands
    ]
