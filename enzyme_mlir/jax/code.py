"""`Code` is a StableHLO function that JAX sees as one primitive, whose rules are our transforms."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import jax
from jax.extend.core import Jaxpr, Primitive
from mlir import ir

from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.choices import Choices
from enzyme_mlir.caching import cached_property
from enzyme_mlir.compiling import compiling
from enzyme_mlir.dialect import io
from enzyme_mlir.dialect.callees import symbols_of
from enzyme_mlir.dialect.diagnostics import mlir_errors
from enzyme_mlir.errors import Error, OpError
from enzyme_mlir.ir import hlo, walk
from enzyme_mlir.ir.bindings import plain_ops
from enzyme_mlir.jax.effects.silencing import Choice, nothing, quietly
from enzyme_mlir.jax.equations import opaque
from enzyme_mlir.jax.equations.opaque import Opaque
from enzyme_mlir.jax.jaxprs.keys import Key
from enzyme_mlir.jax.jaxprs.rewriting import lowered_from
from enzyme_mlir.jax.jaxprs.tracing import Aval, Positions, is_key, users_position

_VARIANTS = 64
"""How many results of work on one body are kept."""
_CONTEXT_LOAD = 1 << 22
"""The bytes of modules after which a context is dropped."""

_idle_contexts: list[tuple[ir.Context, int]] = []


@dataclass(frozen=True, eq=False)
class Body:
    """A module with a `@main`, whose opaque calls are numbered from 0. It holds no JAX values.

    So all the functions that differ only in their opaque equations share one, and its `results`.
    """

    bytecode: bytes
    results: deque[tuple[Hashable, Any]] = field(default_factory=lambda: deque(maxlen=_VARIANTS))
    """What has been made of it, the latest first, each with a key of the task."""

    def earlier(self, task: Hashable) -> list[Any]:
        return [result for key, result in list(self.results) if key == task]

    def once(self, task: Hashable, make: Callable[[], Any]) -> Any:
        if not (found := self.earlier(task)):
            self.results.appendleft((task, made := make()))
            return made
        return found[0]

    def opened(self) -> AbstractContextManager[ir.Operation]:
        """Give a copy of the module to work on."""
        return parsed(self.bytecode)

    @cached_property
    def chooses(self) -> bool:
        """Whether it may discard a derivative."""
        with self.opened() as module:
            return Choices(Symbols(module), as_jax=True).of_function(main_of(module)).needs_guard

    def link(self, target: ir.Operation, numbers: Sequence[int]) -> list[ir.Operation]:
        """Copy the functions into `target`, where the calls have `numbers`. `@main` comes last."""
        module, taken = ir.Module.parse(self.bytecode), symbols_of(target)
        renumber(module.operation, numbers.__getitem__)
        main = main_of(module.operation)
        functions = [x for x in walk.named(module.operation, "func.func") if x != main]
        names = {x: f"{x}_{len(taken)}" for x in map(walk.symbol_name, [*functions, main])}
        for op in walk.named(module.operation, "func.func", "func.call"):
            _rename_symbols(op, names)
        main.attributes["sym_visibility"] = ir.StringAttr.get("private")
        with ir.InsertionPoint(walk.body(target)):
            return [function.clone().operation for function in [*functions, main]]


def _rename_symbols(op: ir.Operation, names: Mapping[str, str]) -> None:
    if op.name == "func.func":
        ir.SymbolTable.set_symbol_name(op, names[walk.symbol_name(op)])
    for name, attribute in walk.attributes(op).items():
        if isinstance(attribute, ir.FlatSymbolRefAttr):
            op.attributes[name] = ir.FlatSymbolRefAttr.get(names[attribute.value])


@contextmanager
def parsed(source: str | bytes) -> Iterator[ir.Operation]:
    """Give a module that we or jaxlib wrote, to work on.

    A new context takes longer than a small function does, so one is used again. It never frees a
    constant or a type, so not for long.
    """
    with compiling(), plain_ops():
        context, load = _idle_contexts.pop() if _idle_contexts else (io.new_context(), 0)
        with context, mlir_errors(), _in_jax_terms():
            module = ir.Module.parse(source)
            with main_of(module.operation).location:
                yield module.operation
        if (load := load + len(source)) < _CONTEXT_LOAD:
            _idle_contexts.append((context, load))


@contextmanager
def _in_jax_terms() -> Iterator[None]:
    """Have the refusal of an op name the primitive that it came from, and the user's line."""
    try:
        yield
    except OpError as error:
        if (name := lowered_from(error.names)) is None:
            raise
        place = users_position(inner=error.positions)
        raise Error(f"cannot transform '{name}': {error.message}", place) from None


def main_of(module: ir.Operation) -> ir.Operation:
    return symbols_of(module)["main"]


def custom_calls(root: ir.Operation, target: str = opaque.TARGET) -> list[ir.Operation]:
    return hlo.custom_calls(root, target)


def numbers_of(op: ir.Operation) -> list[int]:
    """Return the numbers that a custom call of ours carries."""
    return list(map(int, walk.text(op, "backend_config").split()))


def set_numbers(op: ir.Operation, *numbers: int) -> None:
    op.attributes["backend_config"] = ir.StringAttr.get(" ".join(map(str, numbers)))


def renumber(root: ir.Operation, number: Callable[[int], int]) -> None:
    for op in custom_calls(root):
        set_numbers(op, number(*numbers_of(op)))


class Purpose(Enum):
    """What is known of the use of a reverse derivative."""

    ANY = "nothing"
    GRADIENT = "the results that take seeds are thrown away"
    PULLBACK = "the user keeps it, so it should hold only what it needs"


@dataclass(frozen=True, eq=False)
class Code:
    """Two are equal if they do the same when they run. Their rules may still differ."""

    body: Body
    calls: Sequence[Opaque]
    inputs: Sequence[Aval]
    outputs: Sequence[Aval]
    counterpart: Callable[..., Sequence[Any]]
    """What JAX itself would compute in its place."""
    auxiliary: Positions = ()
    """The outputs that get no derivative from the next transformation."""
    purpose: Purpose = Purpose.ANY
    """That of the next transformation."""

    def __call__(self, *operands: Any) -> list[Any]:
        if jax.config.jax_debug_key_reuse:  # It has been checked, and may run in two halves.
            operands = tuple(jax.random.clone(x) if is_key(jax.typeof(x)) else x for x in operands)
        return code_p.bind(*operands, **self.params)

    @property
    def params(self) -> dict[str, Any]:
        """Those of an equation that calls it."""
        return {"code": self, "inside": self._inside}

    def silenced(self, kept: Choice = nothing) -> Code:
        """Return it without its prints and checks, for when it runs a second time."""
        calls = [call.silenced(kept) for call in self.calls]
        return replace(self, calls=calls, counterpart=quietly(self.counterpart, kept))

    @cached_property
    def is_repeatable(self) -> bool:
        """Whether it can be silenced."""
        try:
            self.silenced()
        except Error:
            return False
        return True

    @cached_property
    def effects(self) -> frozenset[Any]:
        return frozenset(effect for call in self.calls for effect in call.effects)

    @cached_property
    def behaviour(self) -> Key:
        return Key(self.body, tuple(self.outputs), *(call.behaviour for call in self.calls))

    @cached_property
    def _inside(self) -> _Inside:
        return _Inside(x.function.closed.jaxpr for x in self.calls if x.places_data)

    def __hash__(self) -> int:
        return hash(self.behaviour)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self.behaviour == other.behaviour

    def __repr__(self) -> str:
        return f"<StableHLO with {len(self.calls)} opaque calls>"


class _Inside(tuple[Jaxpr, ...]):
    """Where JAX looks for the devices that a program needs. Comparing the code is enough."""

    def __hash__(self) -> int:
        return len(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Inside)


code_p = Primitive("enzyme")
code_p.multiple_results = True
code_p.def_effectful_abstract_eval(lambda *_, code, inside: (list(code.outputs), code.effects))
