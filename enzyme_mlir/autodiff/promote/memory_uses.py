"""What a derivative does with each memory, as far as that decides how it may be promoted."""

from __future__ import annotations

from functools import cached_property
from itertools import takewhile
from math import prod
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.analysis.aliasing import Aliasing, Memory, ModuleAliasing
from enzyme_mlir.analysis.calls import Summaries
from enzyme_mlir.analysis.dependences import Dependences
from enzyme_mlir.analysis.flow import Port
from enzyme_mlir.analysis.indices import Element
from enzyme_mlir.analysis.reductions import SUM, Update, of_atomic
from enzyme_mlir.ir import types, walk

_FOR_ANY_TYPE = frozenset(
    {
        *behaviour.STRIDED_VIEWS,
        *joins.STRUCTURED,
        *(f"enzyme.{name}" for name in "depth init pop push read write".split()),
        *(f"memref.{name}" for name in "alloc alloca atomic_rmw copy dealloc dim".split()),
        *(f"memref.{name}" for name in "load realloc reinterpret_cast store".split()),
        *("func.return", "linalg.fill", "scf.condition", "scf.yield", "ub.poison"),
    }
)
"""The ops on handles that mean the same whatever the size of an element."""

_FEW_ADDITIONS, _SMALL_BUFFER = 8, 4096
"""A pass over a buffer that may be larger is not worth it for so few additions."""


class Ports(NamedTuple):
    """The arguments and results of a function whose memories `Usage` puts in each class."""

    pinned: frozenset[Port] = frozenset()
    observed: frozenset[Port] = frozenset()


class Usage:
    """Classifies the memories of one function, by what it and its callees do with them."""

    def __init__(self, aliasing: Aliasing, callees: Summaries[Ports]) -> None:
        self._aliasing = aliasing
        self.pinned: set[Memory] = {x for x in aliasing.memories() if x.foreign}
        """Those whose element type cannot change."""
        self.observed: set[Memory] = set()
        """Those to which more is done than adding."""
        updates = filter(None, map(Update.ending_in, aliasing.ops))
        self.additions = [x for x in updates if x.step.kind is SUM and x.is_unobserved]
        adding = {op for x in self.additions for op in (x.load, x.store)}
        for op in aliasing.ops:
            if (callee := aliasing.module.symbols.callee(op)) is not None:
                for mine, its in zip((self.pinned, self.observed), callees[callee], strict=True):
                    values = [(op.results if x.is_result else op.operands)[x.position] for x in its]
                    mine.update(map(aliasing.memory, values))
                continue
            if not _is_for_any_type(op):
                self.pinned.update(map(aliasing.memory, _handles(op)))
            if op not in adding and not _is_atomic_addition(op):
                effects = aliasing.own_effects(op)
                self.observed |= effects.reads | effects.writes | effects.frees

    @staticmethod
    def summaries(module: ModuleAliasing) -> Summaries[Ports]:
        table: Summaries[Ports] = Summaries(
            module.symbols, Ports(), lambda function: Usage(module.of(function), table).summary()
        )
        return table

    @cached_property
    def ports(self) -> dict[Port, Memory]:
        block = walk.body(self._aliasing.function)
        sides = {False: block.arguments, True: walk.terminator(block).operands}
        return {
            Port(is_result, position): self._aliasing.memory(value)
            for is_result, values in sides.items()
            for position, value in enumerate(values)
            if types.is_handle(value.type)
        }

    def summary(self) -> Ports:
        classes = (self.pinned, self.observed)
        return Ports(*(frozenset(k for k, x in self.ports.items() if x in y) for y in classes))

    def may_hold_sums(self, memory: Memory) -> bool:
        """Whether an element may be updated often enough to be worth a wide copy."""
        writers = self._updates(memory)
        if self.may_hold_long_sums(memory):
            return True
        is_repeated = any(_loops_around(op) or _is_whole(op) for op in writers)
        return len(writers) > 1 and (is_repeated or all(map(_is_small, memory.values)))

    def may_hold_long_sums(self, memory: Memory) -> bool:
        """Whether an element may be updated more than a few times."""
        writers, facts = self._updates(memory), Dependences(self._aliasing)
        return len(writers) > _FEW_ADDITIONS or any(
            op.name == "func.call" or any(facts.repeats(op, loop) for loop in _loops_around(op))
            for op in writers
        )

    def _updates(self, memory: Memory) -> list[ir.Operation]:
        """Return the ops that write `memory`, unless it is never read."""
        aliasing = self._aliasing
        if memory not in aliasing.effects(aliasing.function).reads:
            return []
        return [op for op in aliasing.ops if memory in aliasing.own_effects(op).writes]


def _handles(op: ir.Operation) -> list[ir.Value]:
    return behaviour.handles([*op.operands, *op.results])


def _is_for_any_type(op: ir.Operation) -> bool:
    if op.name == "memref.extract_strided_metadata":
        return not walk.is_used(op.results[0])
    return op.name in _FOR_ANY_TYPE


def _is_atomic_addition(op: ir.Operation) -> bool:
    return of_atomic(op) is SUM and not walk.is_used(op.result)


def _loops_around(op: ir.Operation) -> list[ir.Operation]:
    inner = takewhile(lambda x: x.name != "func.func", walk.ancestors(op))
    return [x for x in inner if x.name != "scf.if"]


def _is_whole(writer: ir.Operation) -> bool:
    return (element := Element.of(writer)) is not None and not element.indices


def _is_small(buffer: ir.Value) -> bool:
    return not types.is_dynamic(buffer.type) and prod(types.shape(buffer.type)) <= _SMALL_BUFFER
