"""Buffers that a derivative needs apart, traced back to where they come from.

Two of them may be parts of one buffer, which is settled here, or arguments of a public function,
which the runtime settles on the rare call whose arrays overlap. Other code pays nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.dialect.callees import FUNCTIONS, callee_type
from enzyme_mlir.dialect.requests import Mode, Role, Slot, derivative_of, signature
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.ir import build, types, walk
from enzyme_mlir.transforms import checks

_REQUESTS = tuple(mode.value for mode in Mode)


class Objection(NamedTuple):
    error: Error
    holds: Callable[[], bool]
    """Whether the overlap would do harm, which takes an analysis to find out."""


Objections = dict[tuple[str, int, int], list[Objection]]
"""Those against an overlap of two arguments of a function, the earlier one first."""


class _Pair(NamedTuple):
    user: ir.Operation
    first: ir.Value
    second: ir.Value
    objection: Objection


def guard_shadows(module: ir.Operation) -> Objections:
    """Check that no shadow of a request overlaps a primal, and return what is left to callers."""
    aliasing = ModuleAliasing(Symbols(module))
    pairs = [pair for op in walk.named(module, *_REQUESTS) for pair in _shadow_pairs(op, aliasing)]
    related, left = _trace(aliasing.symbols, pairs)
    for pair in [pair for pair in related if pair.objection.holds()]:
        with build.before(pair.user):
            checks.disjoint(pair.first, pair.second, pair.objection.error.message)
    return left


def refuse_related_pointers(module: ir.Operation) -> Objections:
    """Complete those checks of an expanded module that compare only where two pointers start."""
    pairs = []
    for op in walk.named(module, "cf.assert"):
        steps = post_order([op], _inputs) if checks.STARTS_ONLY in op.attributes else []
        if pointers := [step.operands[0] for step in steps if step.name == "llvm.ptrtoint"]:
            error = error_at(op, walk.text(op, "msg").replace(" overlap", " may overlap", 1))
            pairs.append(_Pair(op, pointers[0], pointers[-1], Objection(error, lambda: True)))
    related, left = _trace(Symbols(module), pairs)
    for pair in related:
        if pair.first != pair.second:
            raise pair.objection.error
    return left


def _inputs(op: ir.Operation) -> list[ir.Operation]:
    return [] if op.name == "llvm.ptrtoint" else list(filter(None, map(walk.definer, op.operands)))


def _operands(request: ir.Operation, symbols: Symbols) -> list[tuple[Slot, ir.Value]]:
    derivative = derivative_of(request)
    slots = signature(derivative, callee_type(symbols[derivative.callee])).operands
    return list(zip(slots, request.operands, strict=True))


def _shadow_pairs(request: ir.Operation, aliasing: ModuleAliasing) -> Iterator[_Pair]:
    buffers = [
        (slot, value)
        for slot, value in _operands(request, aliasing.symbols)
        if (types.is_memref(value.type) or types.is_pointer(value.type))
        and types.is_differentiable(value.type)
    ]
    for (shadow, first), (primal, second) in product(buffers, repeat=2):
        if (shadow.role, primal.role) == (Role.SHADOW, Role.PRIMAL):
            i, j = shadow.position, primal.position
            error = error_at(request, f"the shadow of argument {i} overlaps argument {j}")
            holds = partial(_does_harm, request, aliasing, i, j)
            yield _Pair(request, first, second, Objection(error, holds))


def _does_harm(request: ir.Operation, aliasing: ModuleAliasing, shadow: int, primal: int) -> bool:
    """Forward mode writes a shadow only where the function writes its primal."""
    callee = aliasing.symbols[derivative_of(request).callee]
    if request.name == Mode.REVERSE.value or not walk.has_body(callee):
        return True
    memories = aliasing.summaries[callee].memories
    return any(x.written and (shadow in x.arguments or primal in x.arguments) for x in memories)


def _base(handle: ir.Value) -> ir.Value:
    """Return what `handle` is a view of."""
    while (op := walk.definer(handle)) and op.name in behaviour.VIEWS - {"arith.select"}:
        handle = op.operands[0]
    return handle


def _trace(symbols: Symbols, pairs: list[_Pair]) -> tuple[list[_Pair], Objections]:
    """Follow pairs up through calls. Return those within one buffer, and those of arguments."""
    related: list[_Pair] = []
    left: Objections = defaultdict(list)
    passed = _passed(symbols) if pairs else {}
    while pairs:
        pair = pairs.pop()
        bases = _base(pair.first), _base(pair.second)
        function = next((x for x in walk.ancestors(pair.user) if x.name in FUNCTIONS), None)
        arguments = [] if function is None else list(walk.body(function).arguments)
        if bases[0] == bases[1]:
            related.append(pair)
        elif function is not None and all(base in arguments for base in bases):
            name, (i, j) = walk.symbol_name(function), sorted(map(arguments.index, bases))
            if pair.objection not in left[name, i, j]:
                left[name, i, j].append(pair.objection)
                pairs += [_Pair(op, x[i], x[j], pair.objection) for op, x in passed.get(name, ())]
    return related, dict(left)


def _passed(symbols: Symbols) -> dict[str, list[tuple[ir.Operation, list[ir.Value]]]]:
    """Return the calls of each function and the requests on it, each with the arguments."""
    passed = defaultdict(list)
    for op in walk.named(symbols.module, *behaviour.CALLS, *_REQUESTS, "enzyme.batch"):
        given = list(op.operands)
        if op.name in _REQUESTS:
            given = [value for slot, value in _operands(op, symbols) if slot.role is Role.PRIMAL]
        if (key := "callee" if op.name in behaviour.CALLS else "fn") in op.attributes:
            passed[walk.text(op, key)].append((op, given))
    return passed
