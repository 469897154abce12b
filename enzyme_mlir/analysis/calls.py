"""The call graph, and facts about callees that recursion makes depend on each other."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from mlir import ir

from enzyme_mlir.analysis.behaviour import CALLS, access
from enzyme_mlir.dialect.custom_rules import has_rule
from enzyme_mlir.dialect.requests import REQUESTS
from enzyme_mlir.ir import walk

T = TypeVar("T")

INACTIVE_MARK = "enzyme_inactive"
_UNKNOWN_POINTERS = ("llvm.inttoptr", "llvm.mlir.addressof")


class Symbols:
    """Looks up the symbols of a module, and follows calls."""

    def __init__(self, module: ir.Operation) -> None:
        self.module = module
        self.table = ir.SymbolTable(module)

    def __getitem__(self, name: str) -> ir.Operation:
        if name not in self.table:
            # A rule may have declared a library function since the table was made.
            self.table = ir.SymbolTable(self.module)
        return self.table[name].operation

    def __contains__(self, name: str) -> bool:
        return name in self.table

    def called_by(self, op: ir.Operation) -> ir.Operation | None:
        """Return the function that `op` names, if it is a direct call."""
        is_direct = op.name in CALLS and "callee" in op.attributes
        return self[walk.text(op, "callee")] if is_direct else None

    def definition(self, op: ir.Operation) -> ir.Operation | None:
        """Return the function that a `func.call` calls, if it has a body."""
        function = self.called_by(op) if op.name == "func.call" else None
        return function if function is not None and walk.has_body(function) else None

    def callee(self, op: ir.Operation) -> ir.Operation | None:
        """The same, unless a custom rule stands for the body."""
        function = self.definition(op)
        return None if function is None or has_rule(function) else function

    def ruled_callee(self, op: ir.Operation) -> ir.Operation | None:
        """Return the function that `op` calls, if it has a custom rule."""
        function = self.called_by(op)
        return function if function is not None and has_rule(function) else None

    def definitions(self, function: ir.Operation) -> list[ir.Operation]:
        found = map(self.definition, walk.named(function, "func.call"))
        return list(dict.fromkeys(x for x in found if x is not None))

    def callees(self, function: ir.Operation) -> list[ir.Operation]:
        return [x for x in self.definitions(function) if not has_rule(x)]

    def within(self, op: ir.Operation) -> list[ir.Operation]:
        """Return `op`, the ops inside it, and those of all the callees that it reaches."""
        functions = post_order(self.callees(op), self.callees)
        return [*walk.nested(op), *(x for function in functions for x in walk.nested(function)[1:])]

    def is_inactive_call(self, op: ir.Operation) -> bool:
        marked = (op, self.called_by(op) or op) if op.name in CALLS else ()
        return any(INACTIVE_MARK in x.attributes for x in marked)


def has_hidden_effects(symbols: Symbols, functions: Iterable[ir.Operation]) -> bool:
    """Whether an op of these functions may do more than use the handles and globals that it names.

    The bodies of their callees are not looked into.
    """

    def is_hidden(op: ir.Operation) -> bool:
        if (callee := symbols.called_by(op)) is not None:
            return not (walk.has_body(callee) or has_rule(callee))
        return op.name in _UNKNOWN_POINTERS or (op.name not in REQUESTS and access(op).opaque)

    return any(is_hidden(op) for function in functions for op in walk.nested(function)[1:])


def post_order(roots: Iterable[T], successors: Callable[[T], Iterable[T]]) -> list[T]:
    """Return what `roots` reach, each after its successors unless they form a cycle."""
    order: list[T] = []
    seen: set[T] = set()
    path: list[T] = []
    pending = [iter(roots)]
    while pending:
        node = next((node for node in pending[-1] if node not in seen), None)
        if node is not None:
            seen.add(node)
            path.append(node)
            pending.append(iter(successors(node)))
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def recursive_among(callees: Mapping[T, Sequence[T]]) -> list[T]:
    """Return the functions on a cycle of calls, or on a path from one cycle to another."""
    order = {f: k for k, f in enumerate(post_order(callees, callees.__getitem__))}
    callers: dict[T, list[T]] = {function: [] for function in callees}
    heads = []
    for function in callees:
        for callee in callees[function]:
            callers[callee].append(function)
            heads += [callee] * (order[callee] >= order[function])
    above = set(post_order(heads, callers.__getitem__))
    return [x for x in post_order(heads, callees.__getitem__) if x in above]


class Summaries(Generic[T]):
    """One fact per function, computed from the facts of its callees.

    `summarize` must be monotone: facts start at `nothing` and grow until none changes. A function
    must not be edited once its fact has been asked for.
    """

    def __init__(
        self,
        symbols: Symbols,
        nothing: T,
        summarize: Callable[[ir.Operation], T],
        through_rules: bool = False,
    ):
        self._callees = symbols.definitions if through_rules else symbols.callees
        self._nothing = nothing
        self._summarize = summarize
        self._facts: dict[str, T] = {}

    def __getitem__(self, function: ir.Operation) -> T:
        name = walk.symbol_name(function)
        if name not in self._facts:
            self._solve(function)
        return self._facts[name]

    def _solve(self, root: ir.Operation) -> None:
        callers: dict[ir.Operation, list[ir.Operation]] = {}

        def unsolved(function: ir.Operation) -> list[ir.Operation]:
            callees = self._callees(function)
            callees = [x for x in callees if walk.symbol_name(x) not in self._facts]
            for callee in callees:
                callers.setdefault(callee, []).append(function)
            return callees

        order = post_order([root], unsolved)
        self._facts.update((walk.symbol_name(function), self._nothing) for function in order)
        work = dict.fromkeys(reversed(order))
        while work:
            function, _ = work.popitem()
            name, fact = walk.symbol_name(function), self._summarize(function)
            if fact != self._facts[name]:
                self._facts[name] = fact
                work.update(dict.fromkeys(callers.get(function, ())))
