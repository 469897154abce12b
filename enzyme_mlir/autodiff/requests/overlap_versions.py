"""Versions a request by whether its buffers overlap, where only the run can tell.

    func @diffef(%x, %dx, %y, %dy) {
      scf.if each buffer that is written is apart from all others { call @diffef.distinct(...) }
      else { call @diffef.overlapping(...) }

The first version tapes less, and its loops can be reordered.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache, partial
from itertools import combinations

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import Symbols, has_hidden_effects, post_order
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.autodiff.prepare.globals import get_global
from enzyme_mlir.autodiff.references import reachable
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.dialect.callees import FUNCTIONS
from enzyme_mlir.dialect.checkpoints import LOOPS
from enzyme_mlir.dialect.marks import version_test
from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.ir import build, footprints, types, walk
from enzyme_mlir.ir.addresses import Span

Buffer = int | ir.Operation
"""The position of an argument, or a global."""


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


def assumed_apart(
    workspace: Workspace, distinct: ir.Operation, known: Collection[int]
) -> list[tuple[Buffer, Buffer]]:
    """Return the pairs that `distinct` relies on, but for the arguments `known` to be distinct."""
    aliasing = workspace.aliasing.of(distinct)
    effects, is_written = aliasing.effects(distinct), dict[Buffer, bool]()
    changed = effects.writes | effects.frees
    for memory in (x for x in aliasing.memories() if x in changed or x in effects.reads):
        is_written.update((x, memory in changed) for x in memory.arguments if x not in known)
    writes_globals = effects.opaque or any(memory.foreign for memory in changed)
    for function in post_order([distinct], workspace.symbols.definitions):
        for op in walk.named(function, "memref.get_global"):
            if "constant" not in (variable := workspace.symbols[walk.text(op, "name")]).attributes:
                is_written[variable] = writes_globals
    pairs = combinations(is_written, 2)
    return [(a, b) for a, b in pairs if isinstance(a, int) and (is_written[a] or is_written[b])]


def dispatcher(
    workspace: Workspace,
    pairs: Sequence[tuple[Buffer, Buffer]],
    distinct: ir.Operation,
    general: ir.Operation,
) -> ir.Operation:
    """Make a function that calls `distinct` if the buffers of all `pairs` are apart."""

    def body(arguments: list[ir.Value]) -> Sequence[ir.Value]:
        @cache
        def span(buffer: Buffer) -> Span:
            return Span.of(arguments[buffer] if isinstance(buffer, int) else get_global(buffer))

        def call(version: ir.Operation) -> list[ir.Value]:
            return list(build.call(version, arguments).results)

        are_apart = build.all_of(span(a).is_apart_from(span(b)) for a, b in pairs)
        versions = partial(call, distinct), partial(call, general)
        return list(build.if_else(version_test(are_apart, False), *versions).results)

    return workspace.define(distinct, "versions", walk.function_type(distinct).inputs, body)
