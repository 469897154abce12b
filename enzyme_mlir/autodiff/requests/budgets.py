"""Gives the requests for reverse mode a memory budget, which `time_loops` then keeps.

    enzyme.autodiff @f(...)   ==>   enzyme.autodiff @f(...) {enzyme.memory_budget = 1000000}

One that may run beside others gets none: a replay puts back whole buffers, which they may share.
"""

from __future__ import annotations

from functools import cache, cached_property
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Memory, ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols, has_hidden_effects, post_order
from enzyme_mlir.dialect.callees import FUNCTIONS
from enzyme_mlir.dialect.checkpoints import LOOPS, MEMORY_BUDGET, NESTS, UNLIMITED
from enzyme_mlir.dialect.generated_ops import BatchOp
from enzyme_mlir.dialect.marks import IDEMPOTENT, IN_ENTRY, RESTARTS
from enzyme_mlir.dialect.requests import Mode, derivative_of
from enzyme_mlir.ir import build, hlo, rewrite, symbols, walk


class Budget(NamedTuple):
    bytes: int
    can_restart: bool
    """Whether the whole call may fail with `OVER_BUDGET`, to be made again with other code."""
    in_entries: tuple[ir.Operation, ...]
    """The requests, if each lies in an entry, which may fail in that way as it starts."""

    @staticmethod
    def of(*requests: ir.Operation) -> Budget | None:
        """Return one that suits all of these requests."""
        given = [op.attributes.get(MEMORY_BUDGET) for op in requests]
        sizes = [x.value for x in given if isinstance(x, ir.IntegerAttr)]
        if len(sizes) < len(requests):
            return None
        can_restart = all(RESTARTS in op.attributes for op in requests)
        in_entries = all(IN_ENTRY in op.attributes for op in requests)
        return Budget(min(sizes), can_restart, requests if in_entries else ())


def assign_budgets(module: ir.Operation, budget: int, restarts: bool) -> None:
    """With `restarts`, mark the requests before which a call has done nothing that would show."""
    for scope in walk.named(module, "builtin.module"):
        members = [op for op in walk.ops(walk.body(scope)) if op.name in FUNCTIONS]
        requests = [x for op in members for x in walk.named(op, Mode.REVERSE.value)]
        may_loop = requests and walk.named(scope, *LOOPS, "cf.cond_br", "llvm.cond_br")
        if may_loop and budget < UNLIMITED and not hlo.holds_hlo(scope):
            callers = _Callers(scope)
            for op in filter(callers.runs_alone, requests):
                op.attributes[MEMORY_BUDGET] = build.i64(budget)
                if restarts and callers.can_restart(op):
                    op.attributes[RESTARTS] = ir.UnitAttr.get()
                if restarts and callers.is_entry(_function_of(op)):
                    op.attributes[IN_ENTRY] = ir.UnitAttr.get()
        for function in members:
            rewrite.discard(function, IDEMPOTENT)


def _function_of(op: ir.Operation) -> ir.Operation:
    return next(x for x in walk.ancestors(op) if x.name in (*FUNCTIONS, "builtin.module"))


class _Callers:
    def __init__(self, module: ir.Operation) -> None:
        self._symbols, self._users = Symbols(module), symbols.references(module)
        self._aliasing = cache(ModuleAliasing(self._symbols).of)
        self._repeatable = cache(self._count_repeatable)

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

    def is_entry(self, function: ir.Operation) -> bool:
        """Whether `function` is called from outside, and from nowhere else."""
        is_public = function.name == "func.func" and symbols.is_public(function)
        return is_public and walk.symbol_name(function) not in self._users

    def can_restart(self, request: ir.Operation) -> bool:
        chain = self._leading_to(request)
        if any(_function_of(op).name != "func.func" or op.name == "func.constant" for op in chain):
            return False
        entries = list(filter(symbols.is_public, map(_function_of, chain)))
        return bool(entries) and (
            all(map(self._comes_first, chain))
            or (all(map(_is_idempotent, entries)) and self._has_no_hidden_effects)
        )

    def _comes_first(self, op: ir.Operation) -> bool:
        aliasing = self._aliasing(function := _function_of(op))
        is_once = len(walk.blocks(function)) == 1
        is_once = is_once and all(x.name == "scf.if" for x in walk.around(op, function))
        return (aliasing.position(op) if is_once else len(aliasing.ops)) <= self._repeatable(
            function
        )

    def _count_repeatable(self, function: ir.Operation) -> int:
        """Return how many of its first ops a call can run twice.

        An entry may overwrite what it does not read, as in clearing a shadow.
        """
        aliasing, is_entry = self._aliasing(function), self.is_entry(function)
        reads, writes = set[Memory](), set[Memory]()
        for count, effects in enumerate(map(aliasing.own_effects, aliasing.ops)):
            reads.update(x for x in effects.reads if not x.is_local)
            writes.update(x for x in effects.writes if not x.is_local)
            if (
                (writes and not is_entry)
                or any(x.may_alias(y) for x in writes for y in reads)
                or not all(x.is_local for x in effects.frees)
                or (effects.opaque and not self._has_no_hidden_effects)
            ):
                return count
        return len(aliasing.ops)

    @cached_property
    def _has_no_hidden_effects(self) -> bool:
        members = walk.ops(walk.body(self._symbols.module))
        return not has_hidden_effects(self._symbols, [x for x in members if x.name in FUNCTIONS])


def _is_idempotent(entry: ir.Operation) -> bool:
    return IDEMPOTENT in entry.attributes or not behaviour.handles(walk.body(entry).arguments)
