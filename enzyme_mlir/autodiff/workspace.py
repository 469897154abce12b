"""The temporary functions that the transforms make inside a module."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Generic, TypeVar, TypeVarTuple, cast

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.activity import Activity, ActivityGraph
from enzyme_mlir.analysis.aliasing import ModuleAliasing
from enzyme_mlir.analysis.calls import Summaries, Symbols, post_order
from enzyme_mlir.analysis.choices import Choices
from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.analysis.joins import serialize_around
from enzyme_mlir.analysis.lanes import LaneGraph, Lanes
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.references import first_unused
from enzyme_mlir.ir import build, rewrite, walk

Made = TypeVar("Made")
Arguments = TypeVarTuple("Arguments")


class Workspace:
    """Makes and analyses functions in a module. `close` erases all but those that were kept."""

    def __init__(self, module: ir.Operation, as_jax: bool = False) -> None:
        self.as_jax = as_jax
        """Whether derivatives have JAX's plain formulas, and so no more cost or range than its."""
        self.symbols = Symbols(module)
        self.aliasing = ModuleAliasing(self.symbols)
        self.chooses = Choices(self.symbols, as_jax)
        self._activity = ActivityGraph.summaries(self.aliasing)
        self._lanes = LaneGraph.summaries(self.aliasing)
        callees = self.symbols.callees
        self._is_finite: Summaries[bool] = Summaries(
            self.symbols, False, lambda f: all(self._is_finite[x] for x in callees(f))
        )
        self._holds_lane_rule: Summaries[bool] = Summaries(
            self.symbols,
            False,
            lambda f: (
                bool(walk.named(f, *registry.lanes))
                or any(self._holds_lane_rule[x] for x in callees(f))
            ),
        )
        self._temporaries: dict[ir.Operation, None] = {}
        self._made: dict[Hashable, object] = {}
        self.batched_rules: dict[tuple[ir.Operation, int], ir.Operation] = {}
        """The functions that were batched with their rules, by the original and the size."""
        self.has_transients = False
        """Whether to look for `rule_functions.transient` ops, which few programs have."""
        self.expand_requests: Callable[[ir.Operation], None] = lambda function: None
        """Replaces the requests in a function that is being normalized, if it may hold any."""

    def once(self, make: Callable[[Workspace, *Arguments], Made], *arguments: *Arguments) -> Made:
        """Return `make(self, *arguments)`, which runs only the first time."""
        if (key := (make, *arguments)) not in self._made:
            self._made[key] = make(self, *arguments)
        return cast("Made", self._made[key])

    def activity(self, function: ir.Operation, marks: Marks) -> Activity:
        return Activity(self.activity_graph(function), marks)

    def activity_graph(self, function: ir.Operation) -> ActivityGraph:
        return ActivityGraph(self.aliasing.of(function), self._activity)

    def lanes(self, function: ir.Operation, marks: Marks, size: int | None = None) -> Lanes:
        """Given the `size` of the batch, rules may say which of their results have lanes."""
        aliasing = self.aliasing.of(function)
        ruled = filter(self._has_lane_rule, aliasing.ops)
        spreads = {} if size is None else {op: partial(self._spread, op, size) for op in ruled}
        return Lanes(LaneGraph(aliasing, self._lanes), marks, spreads)

    def _has_lane_rule(self, op: ir.Operation) -> bool:
        """A call has one if its callee holds an op that does, and passes nothing but values."""
        if op.name != "func.call":
            return op.name in registry.lanes
        callee = self.symbols.callee(op)
        if callee is None or behaviour.handles([*op.operands, *op.results]):
            return False
        return self._holds_lane_rule[callee] and not self.is_recursive(callee)

    def _spread(self, op: ir.Operation, size: int, mapped: tuple[int, ...]) -> Sequence[int]:
        if not mapped and not self.is_collective(op):
            return ()
        if op.name != "func.call":
            return registry.lanes[op.name](op, size, mapped)
        return self.once(_results_with_lanes, self.symbols[walk.text(op, "callee")], mapped, size)

    def is_collective(self, op: ir.Operation) -> bool:
        """Whether `op` is, holds or calls an op that is `registry.collective`."""
        rules, callee = registry.collective, self.symbols.callee(op)
        if not len(op.regions) and (callee is None or not self._holds_lane_rule[callee]):
            return op.name in rules and rules[op.name](op)
        return any(x.name in rules and rules[x.name](x) for x in self.symbols.within(op))

    def is_recursive(self, function: ir.Operation) -> bool:
        """Whether a call of `function` may lead to a recursion."""
        return not self._is_finite[function]

    def function(
        self,
        like: ir.Operation,
        role: str,
        arguments: Sequence[ir.Type],
        results: Sequence[ir.Type],
    ) -> ir.Operation:
        """Make an empty function, named after the function `like` and its `role`."""
        with ir.InsertionPoint(walk.body(self.symbols.module)), like.location:
            return self.adopt(build.function("", arguments, results), _derived_name(like, role))

    def define(
        self,
        like: ir.Operation,
        role: str,
        arguments: Sequence[ir.Type],
        body: Callable[[list[ir.Value]], Sequence[ir.Value]],
    ) -> ir.Operation:
        """Make a function that returns what `body` builds from its arguments."""
        function = self.function(like, role, arguments, [])
        with ir.InsertionPoint(entry := walk.body(function)):
            build.op("func.return", body(list(entry.arguments)))
        rewrite.refresh_signature(function)
        return function

    def caller(self, function: ir.Operation, role: str) -> ir.Operation:
        """Make a function that only calls `function`."""
        inputs = walk.function_type(function).inputs
        return self.define(function, role, inputs, lambda x: list(build.call(function, x).results))

    def copier(self, role: str) -> Callable[..., ir.Operation]:
        """Return a `declare` for `Variants` that copies the function with which a key starts."""
        return lambda function, *_: self.copy(function, role)

    def copy(self, function: ir.Operation, role: str) -> ir.Operation:
        with ir.InsertionPoint(walk.body(self.symbols.module)):
            return self.adopt(function.clone().operation, _derived_name(function, role))

    def adopt(self, function: ir.Operation, name: str) -> ir.Operation:
        """Make a new function of the module a private temporary, under `name` or one like it."""
        function.attributes["sym_name"] = ir.StringAttr.get(name)
        function.attributes["sym_visibility"] = ir.StringAttr.get("private")
        self.symbols.table.insert(function)
        self._temporaries[function] = None
        return function

    def unused_name(self, name: str) -> str:
        return first_unused(name, self.symbols.table.__contains__)

    def closure(self, *roots: ir.Operation) -> list[ir.Operation]:
        """Return `roots` and the temporaries that they reach, callees first."""
        return post_order(
            roots, lambda f: [x for x in self.symbols.callees(f) if x in self._temporaries]
        )

    def share(self, buffers: Mapping[ir.Operation, ir.Value]) -> None:
        """Have these functions pass their buffer as a last operand when they call one another."""
        for function, buffer in buffers.items():
            rewrite.refresh_signature(function)
            for call in walk.named(function, "func.call"):
                if self.symbols.callee(call) in buffers:
                    serialize_around(rewrite.rebuild(call, [*call.operands, buffer]))

    def keep(self, function: ir.Operation) -> list[ir.Operation]:
        """Keep `function` and the temporaries that it reaches, and return them."""
        kept = self.closure(function)
        for reached in kept:
            self._temporaries.pop(reached, None)
        return kept

    def close(self) -> None:
        for function in self._temporaries:
            self.symbols.table.erase(function)
        self._temporaries.clear()


def _results_with_lanes(
    workspace: Workspace, function: ir.Operation, mapped: tuple[int, ...], size: int
) -> tuple[int, ...]:
    return workspace.lanes(function, Marks(mapped, ()), size).results


def _derived_name(function: ir.Operation, role: str) -> str:
    """Return `f.role` for `f` or `f.earlier_role`. The symbol table makes it unique."""
    name = walk.symbol_name(function)
    return f"{name.rpartition('.')[0] or name}.{role}"


class Variants(Generic[Made, *Arguments]):
    """Specializations of functions, one for each key that this is called with.

    `declare` makes enough of one that calls can refer to it, and `finish` has `define` complete it.
    So recursion ends, and a long chain of calls does not deepen Python's stack.
    """

    def __init__(
        self, declare: Callable[[*Arguments], Made], define: Callable[[Made, *Arguments], None]
    ) -> None:
        self._declare = declare
        self._define = define
        self.made: dict[tuple[*Arguments], Made] = {}
        self._pending: list[tuple[*Arguments]] = []

    def __call__(self, *key: *Arguments) -> Made:
        if key not in self.made:
            self.made[key] = self._declare(*key)
            self._pending.append(key)
        return self.made[key]

    def finish(self) -> None:
        while self._pending:
            key = self._pending.pop()
            self._define(self.made[key], *key)


def retarget(call: ir.Operation, callee: ir.Operation) -> None:
    call.attributes["callee"] = ir.FlatSymbolRefAttr.get(walk.symbol_name(callee))
    rewrite.discard(call, "arg_attrs", "res_attrs")
