"""Gives the requests for reverse mode a memory budget, which `time_loops` then keeps.

    enzyme.autodiff @f(...)   ==>   enzyme.autodiff @f(...) {enzyme.memory_budget = 1000000}

One that may run beside others gets none: a replay puts back whole buffers, which they may share.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols, has_hidden_effects, post_order
from enzyme_mlir.dialect.callees import FUNCTIONS
from enzyme_mlir.dialect.checkpoints import MEMORY_BUDGET, NESTS
from enzyme_mlir.dialect.generated_ops import BatchOp
from enzyme_mlir.dialect.marks import IDEMPOTENT, RESTARTS
from enzyme_mlir.dialect.requests import Mode, derivative_of
from enzyme_mlir.ir import build, hlo, rewrite, symbols, walk

UNLIMITED = 1 << 62


class Budget(NamedTuple):
    bytes: int
    can_restart: bool
    """Whether the whole call may fail with `OVER_BUDGET`, to be made again with other code."""

    @staticmethod
    def of(request: ir.Operation) -> Budget | None:
        given = request.attributes.get(MEMORY_BUDGET)
        if not isinstance(given, ir.IntegerAttr):
            return None
        return Budget(given.value, RESTARTS in request.attributes)

    @staticmethod
    def common_to(requests: Sequence[ir.Operation]) -> Budget | None:
        budgets = [x for x in map(Budget.of, requests) if x is not None]
        return min(budgets) if len(budgets) == len(requests) else None


def assign_budgets(module: ir.Operation, budget: int, restarts: bool) -> None:
    """With `restarts`, mark the requests before which a call has done nothing that would show."""
    for scope in walk.named(module, "builtin.module"):
        members = [op for op in walk.ops(walk.body(scope)) if op.name in FUNCTIONS]
        requests = [x for op in members for x in walk.named(op, Mode.REVERSE.value)]
        if requests and budget < UNLIMITED and not hlo.holds_hlo(scope):
            callers = _Callers(scope)
            for op in filter(callers.runs_alone, requests):
                op.attributes[MEMORY_BUDGET] = build.i64(budget)
                if restarts and callers.can_restart(op):
                    op.attributes[RESTARTS] = ir.UnitAttr.get()
        for function in members:
            rewrite.discard(function, IDEMPOTENT)


def _function_of(op: ir.Operation) -> ir.Operation:
    return next(x for x in walk.ancestors(op) if x.name in (*FUNCTIONS, "builtin.module"))


class _Callers:
    def __init__(self, module: ir.Operation) -> None:
        self._symbols, self._users = Symbols(module), symbols.references(module)
        self._aliasing = cache(ModuleAliasing(self._symbols).of)

    def _leading_to(self, request: ir.Operation) -> list[ir.Operation]:
        """Return `request`, and the calls and requests within which it may run."""

        def users(op: ir.Operation) -> list[ir.Operation]:
            name = _function_of(op).attributes.get("sym_name")
            return self._users.get(name.value, []) if isinstance(name, ir.StringAttr) else []

        return post_order([request], users)

    def runs_alone(self, request: ir.Operation) -> bool:
        around = (x.name for op in self._leading_to(request) for x in (op, *walk.ancestors(op)))
        is_parallel = any(
            x in (*NESTS, BatchOp.NAME) or x.startswith(("gpu.", "omp.", "async.")) for x in around
        )
        return not (is_parallel or derivative_of(request).atomic_add)

    def can_restart(self, request: ir.Operation) -> bool:
        chain = self._leading_to(request)
        if any(_function_of(op).name != "func.func" or op.name == "func.constant" for op in chain):
            return False
        if all(map(self._comes_first, chain)):
            return True
        entries = filter(symbols.is_public, map(_function_of, chain))
        return all(map(_is_idempotent, entries)) and self._has_no_hidden_effects

    def _comes_first(self, op: ir.Operation) -> bool:
        """Before `op`, an entry may overwrite what it does not read, as in clearing a shadow."""
        aliasing = self._aliasing(function := _function_of(op))
        is_once = len(walk.blocks(function)) == 1
        is_once = is_once and all(x.name == "scf.if" for x in walk.around(op, function))
        earlier = aliasing.ops[: aliasing.position(op)] if is_once else aliasing.ops
        effects = list(map(aliasing.own_effects, earlier))
        reads = {x for each in effects for x in each.reads}
        writes = {x for each in effects for x in each.writes if not x.is_local}
        return not (
            (writes and walk.symbol_name(function) in self._users)
            or any(x.may_alias(y) for x in writes for y in reads)
            or not all(x.is_local for each in effects for x in each.frees)
            or (any(each.opaque for each in effects) and not self._has_no_hidden_effects)
        )

    @cached_property
    def _has_no_hidden_effects(self) -> bool:
        members = walk.ops(walk.body(self._symbols.module))
        return not has_hidden_effects(self._symbols, [x for x in members if x.name in FUNCTIONS])


def _is_idempotent(entry: ir.Operation) -> bool:
    return IDEMPOTENT in entry.attributes or not behaviour.handles(walk.body(entry).arguments)
