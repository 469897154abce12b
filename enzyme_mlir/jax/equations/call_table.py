"""The opaque calls that one transformation meets, and the rules that it asks of them.

A Python rule may give something else the next time that a function is traced. So the table notes
each question with the code of its answer. An earlier result serves again if asking the same
questions of the new equations gives the same code.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from mlir import ir

from enzyme_mlir.autodiff.prepare.normalize import normalize
from enzyme_mlir.autodiff.stablehlo.raise_memory import UnboundedTape
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.errors import Error
from enzyme_mlir.ir import build, rewrite, walk
from enzyme_mlir.jax.code import Body, numbers_of
from enzyme_mlir.jax.effects import refs
from enzyme_mlir.jax.equations import closures
from enzyme_mlir.jax.equations.opaque import Opaque
from enzyme_mlir.jax.equations.rules import Answer
from enzyme_mlir.jax.jaxprs import eager
from enzyme_mlir.jax.jaxprs.tracing import Positions
from enzyme_mlir.jax.lowering import lower

_CAPTURED = "stablehlo.captured"
"""Stands for a value that a rule closes over. Like a constant, it is never worth saving."""


class Rule(NamedTuple):
    """A function of an answer, with the table's numbers for its calls and for what it captures."""

    body: Body
    calls: range
    captured: range


class Reply(NamedTuple):
    rules: tuple[Rule, ...]
    positions: Positions


class Question(NamedTuple):
    call: int
    what: str
    """What a refusal says that we cannot do."""
    rule: Callable[..., Answer] | None
    """None asks for the call itself, silenced."""
    arguments: tuple[Hashable, ...]


class Table:
    def __init__(self, calls: Sequence[Opaque], axis: Any = None) -> None:
        self.calls = list(calls)
        self.axis = axis
        """JAX's description of the axis that is being mapped, if any."""
        self.captured: list[Any] = []
        self.unrepeatable: list[Error] = []
        """Why calls could not be silenced. That matters only if their loop must be replayed."""
        self.replies: dict[Question, Reply] = {}

    def __getitem__(self, op: ir.Operation) -> Opaque:
        return self.calls[numbers_of(op)[0]]

    def ask(
        self, op: ir.Operation, what: str, rule: Callable[..., Answer], *arguments: Hashable
    ) -> Reply:
        return self._reply(Question(numbers_of(op)[0], what, rule, arguments))

    def confirms(self, replies: dict[Question, Reply]) -> bool:
        """Ask an earlier table's questions, until one gets another reply."""

        def renewed(question: Question) -> Question:
            """The axis of this vmap is equal to that of the earlier one, but has other tracers."""
            arguments = (self.axis if x == self.axis else x for x in question.arguments)
            return question._replace(arguments=tuple(arguments))

        return all(self._reply(renewed(question)) == x for question, x in replies.items())

    def values(self, numbers: Positions) -> list[Any]:
        """Return these captured values, for use under the current trace."""
        try:
            return closures.values_of([self.captured[i] for i in numbers])
        except closures.Unreachable as error:
            number = next(i for i in numbers if error.spoils(self.captured[i]))
            call, what, *_ = next(
                question
                for question, reply in self.replies.items()
                if any(number in rule.captured for rule in reply.rules)
            )
            raise self.calls[call].refusal(what, str(error)) from None

    def silenced(self, number: int) -> Positions:
        """Return the number of a silent copy of a call, unless there can be none."""
        return self._reply(Question(number, "repeat", None, ())).positions

    def _reply(self, question: Question) -> Reply:
        if question not in self.replies:
            number, what, rule, arguments = question
            call = self.calls[number]
            if rule is None:
                self.replies[question] = Reply((), self._add_silenced(call))
            else:
                with call.with_axes():
                    found, positions = call.ask(what, rule, *arguments)
                    rules = (self._add(x.closed, call, i == 0) for i, x in enumerate(found))
                    self.replies[question] = Reply(tuple(rules), positions)
        return self.replies[question]

    def _add(self, closed: Any, origin: Opaque, is_first: bool) -> Rule:
        """The first function of an answer gives the results of its `origin`."""
        code, constants = lower(eager.generalized(refs.with_accesses(closed, origin, is_first)))
        calls = [origin.descendant(origin.heir(x) if is_first else x) for x in code.calls]
        return Rule(code.body, _extend(self.calls, calls), _extend(self.captured, constants))

    def _add_silenced(self, call: Opaque) -> Positions:
        try:
            return tuple(_extend(self.calls, [call.silenced()]))
        except Error as error:
            self.unrepeatable.append(error)
            return ()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = current.set(self)
        try:
            yield
        except UnboundedTape as error:
            raise next(iter(self.unrepeatable), error) from None
        finally:
            current.reset(token)


current: ContextVar[Table] = ContextVar("opaque calls")


def _extend(known: list[Any], more: Sequence[Any]) -> range:
    known += more
    return range(len(known) - len(more), len(known))


def load(workspace: Workspace, rule: Rule) -> ir.Operation:
    """Return `rule` as a normalized function of the workspace."""
    linked = rule.body.link(workspace.symbols.module, rule.calls)
    *_, main = [workspace.adopt(x, walk.symbol_name(x)) for x in linked]
    entry = walk.body(function := normalize(workspace, main))
    with build.at_start(entry):
        for number in rule.captured:
            marks = {"number": build.i64(number)}
            stand_in = build.value(_CAPTURED, [], entry.arguments[0].type, marks)
            entry.arguments[0].replace_all_uses_with(stand_in)
            entry.erase_argument(0)
    rewrite.discard(function, "arg_attrs")
    rewrite.refresh_signature(function)
    return function


def pass_captured(workspace: Workspace, main: ir.Operation) -> Positions:
    """Give `main` a last argument for each captured value that it needs. Return their numbers."""
    functions, found = workspace.closure(main), dict[int, list[ir.Operation]]()
    for op in (op for function in functions for op in walk.named(function, _CAPTURED)):
        found.setdefault(ir.IntegerAttr(op.attributes["number"]).value, []).append(op)
    for ops in found.values():
        holders, type_ = set(map(walk.function_of, ops)), ops[0].result.type
        arguments: dict[ir.Operation, ir.Value] = {}
        for x in functions:
            if x in holders or not arguments.keys().isdisjoint(workspace.symbols.callees(x)):
                arguments[x] = walk.body(x).add_argument(type_, x.location)
                for op in set(ops).intersection(walk.named(x, _CAPTURED)):
                    op.result.replace_all_uses_with(arguments[x])
        workspace.share(arguments)
    for op in (op for ops in found.values() for op in ops):
        op.erase()
    return tuple(found)
