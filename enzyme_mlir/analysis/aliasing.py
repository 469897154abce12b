"""Which handles may refer to the same memory, and what each op does to that memory.

Handles that can flow into one another (through views, carries, selects, calls, or a buffer of
handles) form one `Memory`. Two different memories overlap only if both are `shared`, as the
arguments of a function are unless they are marked `llvm.noalias`.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import permutations

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.analysis.behaviour import handles
from enzyme_mlir.analysis.calls import Summaries, Symbols, post_order
from enzyme_mlir.dialect import custom_rules
from enzyme_mlir.dialect.marks import ENTRY
from enzyme_mlir.dialect.requests import REQUESTS
from enzyme_mlir.ir import types, walk

NOALIAS = "llvm.noalias"

POINTER_ESCAPES = ("llvm.insertelement", "llvm.insertvalue", "llvm.ptrtoint")
"""Ops that put a pointer where it is not followed."""

_YIELDS = ("scf.yield", "scf.condition")
_PASSING = (*behaviour.CALLS, *behaviour.RETURNS, *REQUESTS)


@dataclass(eq=False)
class Memory:
    """The buffers to which a group of handles may refer."""

    values: list[ir.Value] = field(default_factory=list)
    arguments: list[int] = field(default_factory=list)
    """The function's arguments that are among the handles."""
    allocations: list[ir.Operation] = field(default_factory=list)
    """The ops, calls included, that allocate such a buffer."""
    foreign: bool = False
    """Whether a handle comes from a global or from an op that we know nothing about."""
    shared: bool = False
    """Whether other shared memories and opaque ops may reach it."""
    travels: bool = False
    """Whether a handle is carried, returned or stored, so that views alone can't rebuild it."""

    def may_alias(self, other: Memory) -> bool:
        return self is other or (self.shared and other.shared)

    @property
    def is_local(self) -> bool:
        return not self.arguments and not self.foreign


@dataclass(frozen=True)
class Effects:
    """What an op does, with its regions and callees, to memory that outlives it."""

    reads: frozenset[Memory] = frozenset()
    writes: frozenset[Memory] = frozenset()
    frees: frozenset[Memory] = frozenset()
    opaque: bool = False

    def conflicts_with(self, other: Effects) -> bool:
        """Whether the order of two ops with these effects may matter."""
        pairs = ((a.writes | a.frees, b.reads | b.writes) for a, b in permutations((self, other)))
        overlaps = (x.may_alias(y) for changed, used in pairs for x in changed for y in used)
        return self.opaque or other.opaque or any(overlaps)


_NO_EFFECTS = Effects()


@dataclass(frozen=True)
class Passed:
    """What a function does with one memory that its caller can see."""

    arguments: tuple[int, ...]
    results: tuple[int, ...]
    read: bool
    written: bool
    freed: bool
    allocated: bool
    foreign: bool
    travels: bool
    copied: bool
    """Whether bytes, which may be pointers, are copied to or from it."""


@dataclass(frozen=True)
class Summary:
    memories: tuple[Passed, ...] = ()
    opaque: bool = False
    """Whether it has an opaque op, or touches shared memory that it was not given."""


class ModuleAliasing:
    """Analyses the functions of one module, sharing what is known of callees."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self.summaries = Summaries(symbols, Summary(), lambda f: self.of(f).summary(), True)

    def of(self, function: ir.Operation) -> Aliasing:
        return Aliasing(function, self)

    @cached_property
    def passed_folds(self) -> list[ir.Value]:
        """The buffers made by `may_fold` ops that may reach another function."""
        makers = filter(behaviour.may_fold, walk.named(self.symbols.module, *behaviour.FOLDING))
        return [op.result for op in makers if _may_be_passed(op.result)]

    @cached_property
    def is_closed(self) -> bool:
        """Whether all buffers from outside come through entries, whose callers see to it that none
        that is written overlaps itself.
        """
        members = walk.ops(walk.body(self.symbols.module))
        declared = (x for x in members if x.name == "func.func" and not walk.has_body(x))
        made = [type_ for x in declared for type_ in walk.function_type(x).results]
        casts = walk.named(self.symbols.module, "builtin.unrealized_conversion_cast")
        made += (type_ for x in casts for type_ in x.results.types)
        return any(ENTRY in x.attributes for x in members) and not any(map(types.is_memref, made))

    def distinct_operands(self, ops: Sequence[ir.Operation]) -> dict[ir.Operation, tuple[int, ...]]:
        """Return, for each op, the positions of the buffers that nothing else refers to."""
        of = cache(self.of)
        found: dict[ir.Operation, tuple[int, ...]] = dict.fromkeys(ops, ())
        for op in ops:
            if handles(op.operands) and (function := walk.function_of(op)) is not None:
                found[op] = of(function).distinct(list(op.operands))
        return found


def _may_be_passed(buffer: ir.Value) -> bool:
    def derived(handle: ir.Value) -> list[ir.Value]:
        found = []
        for user in walk.users(handle):
            carrier = user.block.owner.operation if user.name in _YIELDS else user
            found += handles(carrier.results)
            found += (x for block in walk.blocks(carrier) for x in handles(block.arguments))
        return found

    return any(
        user.name in _PASSING
        or len(user.successors)
        or (user.name == "memref.store" and user.operands[0] == handle)
        for handle in post_order([buffer], derived)
        for user in walk.users(handle)
    )


def leaks_address(taker: ir.Operation) -> bool:
    """Whether the address that an op takes of a buffer is used for more than comparisons."""

    def users(op: ir.Operation) -> list[ir.Operation]:
        return [] if op.name == "arith.cmpi" else [x for y in op.results for x in walk.users(y)]

    return any(behaviour.dialect(op.name) != "arith" for op in post_order(users(taker), users))


def _has_containers(memory: Memory) -> bool:
    return any(types.holds_handles(x.type) or types.is_pointer(x.type) for x in memory.values)


def is_noalias(function: ir.Operation, argument: int) -> bool:
    attributes = function.attributes.get("arg_attrs")
    return attributes is not None and NOALIAS in ir.DictAttr(ir.ArrayAttr(attributes)[argument])


class Aliasing:
    """The memories of one function, as it stood when this was made."""

    def __init__(self, function: ir.Operation, module: ModuleAliasing) -> None:
        self.function = function
        self.module = module
        self.ops = walk.nested(function)[1:]
        """Every op of the function, each before the ops inside it."""
        self._positions = {op: position for position, op in enumerate(self.ops)}
        self._memory: dict[ir.Value, Memory] = {}
        self._accesses: dict[ir.Operation, behaviour.Access] = {}
        self._copies: list[list[ir.Value]] = []
        """The handles among which each op may copy bytes."""
        for position, argument in enumerate(walk.body(function).arguments):
            if types.is_handle(argument.type):
                memory = self.memory(argument)
                memory.arguments.append(position)
                memory.shared = not is_noalias(function, position)
                self._note_container(argument)
        for op in self.ops:
            self._visit(op)
        self._follow_byte_copies()

    def memory(self, handle: ir.Value) -> Memory:
        found = self._memory.get(handle)
        if found is None:
            found = self._memory[handle] = Memory([handle])
        return found

    def memories(self) -> list[Memory]:
        return list(dict.fromkeys(self._memory.values()))

    def distinct(self, values: Sequence[ir.Value]) -> tuple[int, ...]:
        """Return the positions of the handles that overlap no other of `values`, and no global."""
        found = {i: self.memory(x) for i, x in enumerate(values) if types.is_handle(x.type)}
        counts = Counter(found.values())
        return tuple(i for i, memory in found.items() if counts[memory] == 1 and not memory.shared)

    def effects(self, op: ir.Operation) -> Effects:
        return self._effects.get(op, _NO_EFFECTS)

    def own_effects(self, op: ir.Operation) -> Effects:
        """Return the effects of `op` and its callee, leaving out those of its regions."""
        access = self._accesses.get(op)
        if access is None:
            return _NO_EFFECTS
        reads, writes, frees = (frozenset(map(self.memory, group)) for group in access[:3])
        return Effects(reads, writes, frees, access.opaque)

    def knows(self, op: ir.Operation, handle: ir.Value) -> bool:
        """Whether `op` and `handle` were in the function when this was made."""
        source = walk.definer(handle)
        return op in self._positions and (source is None or source in self._positions)

    def position(self, op: ir.Operation) -> int:
        return self._positions[op]

    def earliest(self, op: ir.Operation) -> int:
        """Return the first position whose op may run after `op` has, through a loop or not."""
        for parent in walk.ancestors(op):
            if parent == self.function:
                break
            if parent.name != "scf.if":
                op = parent
        return self.position(op)

    def writers(
        self, memory: Memory, start: int = 0, stop: int | None = None
    ) -> Iterator[ir.Operation]:
        """Yield the ops at positions from `start` to before `stop` that may write `memory`."""
        positions = self._writers.get(None if memory.shared else memory, [])
        end = len(positions) if stop is None else bisect_left(positions, stop)
        return (self.ops[positions[i]] for i in range(bisect_left(positions, start), end))

    def is_written(self, memory: Memory, start: int = 0, stop: int | None = None) -> bool:
        return next(self.writers(memory, start, stop), None) is not None

    def summary(self) -> Summary:
        effects = self.effects(self.function)
        results: dict[Memory, list[int]] = {}
        for op in self.ops:
            if op.name in behaviour.RETURNS:
                for position, value in enumerate(op.operands):
                    if types.is_handle(value.type):
                        results.setdefault(self.memory(value), []).append(position)
        # A function may allocate and free a buffer of its own that it swaps with an argument.
        frees = (op for op in self._accesses if behaviour.freed_allocation(op) is None)
        freed = {memory for op in frees for memory in self.own_effects(op).frees}
        copied = {self.memory(handle) for group in self._copies for handle in group}
        passed = tuple(
            Passed(
                tuple(sorted(memory.arguments)),
                tuple(results.get(memory, ())),
                memory in effects.reads,
                memory in effects.writes,
                memory in freed,
                bool(memory.allocations) and (memory in results or _has_containers(memory)),
                memory.foreign,
                memory.travels,
                memory in copied,
            )
            for memory in self.memories()
            if memory.arguments or memory in results
        )
        hidden = any(x.foreign and x.shared for x in effects.reads | effects.writes)
        return Summary(passed, effects.opaque or hidden)

    def _follow_byte_copies(self) -> None:
        """Bytes that are copied to or from memory that holds pointers may be those pointers."""
        pairs = self._copies
        while found := [pair for pair in pairs if any(self.memory(x).travels for x in pair)]:
            for pair in found:
                self._unite(pair)
            pairs = [pair for pair in pairs if pair not in found]

    def _visit(self, op: ir.Operation) -> None:
        if behaviour.is_arithmetic(op.name):
            return
        name = behaviour.role(op)
        if name in joins.STRUCTURED:
            for join in joins.joins(op):
                if types.is_handle(join.targets[0].type):
                    self._unite([*(use.value for use in join.sources), *join.targets], travels=True)
            return
        callee = self.module.symbols.definition(op) if name == op.name else None
        if callee is not None:
            self._visit_call(op, self.module.summaries[callee])
            return
        access = behaviour.access(op)
        if name in behaviour.BYTE_COPIES:
            self._copies.append(list(op.operands)[:2])
        if name in behaviour.CALLS and "callee" in op.attributes:
            access = self._external_access(op, access)
        if access is not behaviour.NOTHING:
            self._accesses[op] = access
        if (name in behaviour.CALLS and access.opaque) or name in POINTER_ESCAPES:
            for operand in handles(op.operands):
                self.memory(operand).shared = True
        made = handles(op.results)
        if name == "memref.extract_strided_metadata" and not walk.is_used(made[0]):
            return
        for block in [*walk.blocks(op), *op.successors]:
            made += handles(block.arguments)
        if name in behaviour.ALLOCATIONS:
            self.memory(op.result).allocations.append(op)
            self._note_container(op.result)
        elif name == behaviour.SHADOWED:
            self._unite([op.result, op.operands[0]])
        elif name in behaviour.VIEWS:
            if made:
                self._unite([*made, *handles(op.operands)])
        elif name == "memref.get_global":
            memory = self.memory(op.result)
            memory.foreign = True
            memory.shared |= "constant" not in self.module.symbols[walk.text(op, "name")].attributes
        elif made:
            self._visit_source(op, made, access)
        elif name in ("memref.store", "llvm.store", "enzyme.push", "enzyme.set"):
            if len(stored := handles(op.operands)) > 1:
                self._unite(stored, travels=True)
        elif name == "func.return":
            for value in handles(op.operands):
                self.memory(value).travels = True

    def _external_access(self, call: ir.Operation, access: behaviour.Access) -> behaviour.Access:
        """A function without a body may mark what it only reads. With a rule, it has no state."""
        function, operands = self.module.symbols[walk.text(call, "callee")], list(call.operands)
        readonly = custom_rules.readonly_arguments(function)
        readonly += behaviour.DESCRIBED.get(f"@{walk.symbol_name(function)}", ())
        if custom_rules.READONLY in call.attributes:
            readonly += walk.integers(call, custom_rules.READONLY)
        writes = handles([x for position, x in enumerate(operands) if position not in readonly])
        opaque = not custom_rules.has_rule(function) or bool(handles(call.results))
        return access._replace(writes=writes, opaque=opaque)

    def _visit_source(
        self, op: ir.Operation, made: list[ir.Value], access: behaviour.Access
    ) -> None:
        """Visit an op that makes handles in some way other than allocating or viewing."""
        given = handles(behaviour.given_to(op))
        memory = self._unite([*made, *given], travels=True)
        if op.name == "memref.realloc":
            memory.allocations.append(op)
        elif op.name in behaviour.NULLS:
            pass
        elif access.opaque or not given or (memory.arguments and op.name in behaviour.LOADS):
            memory.foreign = memory.shared = True

    def _visit_call(self, op: ir.Operation, summary: Summary) -> None:
        reads, writes, frees, copied = [], [], [], []
        operands, results = list(op.operands), list(op.results)
        for passed in summary.memories:
            group = [operands[i] for i in passed.arguments] + [results[i] for i in passed.results]
            memory = self._unite(group, passed.travels)
            if passed.allocated:
                memory.allocations.append(op)
            memory.foreign |= passed.foreign
            memory.shared |= passed.foreign or summary.opaque
            reads += group[: passed.read]
            writes += group[: passed.written]
            frees += group[: passed.freed]
            copied += group[: passed.copied]
        self._copies += [copied] * bool(copied)
        self._accesses[op] = behaviour.Access(reads, writes, frees, summary.opaque)

    def _note_container(self, handle: ir.Value) -> None:
        self.memory(handle).travels |= types.holds_handles(handle.type)

    def _unite(self, group: Sequence[ir.Value], travels: bool = False) -> Memory:
        memories = list(dict.fromkeys(map(self.memory, group)))
        kept = max(memories, key=lambda memory: len(memory.values))
        kept.travels |= travels
        for other in memories:
            if other is not kept:
                self._memory.update(dict.fromkeys(other.values, kept))
                kept.values += other.values
                kept.arguments += other.arguments
                kept.allocations += other.allocations
                kept.foreign |= other.foreign
                kept.shared |= other.shared
                kept.travels |= other.travels
        return kept

    @cached_property
    def _writers(self) -> dict[Memory | None, list[int]]:
        """The positions of the writes to each memory, and under None those to any shared one."""
        writers: dict[Memory | None, list[int]] = {}
        for op in self._accesses:
            effects = self.own_effects(op)
            keys: list[Memory | None] = [*effects.writes]
            if effects.opaque or any(memory.shared for memory in effects.writes):
                keys.append(None)
            for key in keys:
                writers.setdefault(key, []).append(self.position(op))
        return writers

    @cached_property
    def _effects(self) -> dict[ir.Operation, Effects]:
        found: dict[ir.Operation, Effects] = {}
        inner: dict[ir.Operation, list[Effects]] = {}
        for op in [*reversed(self.ops), self.function]:
            if op not in inner and op not in self._accesses:
                continue
            parts = [self.own_effects(op), *inner.get(op, ())]
            found[op] = self._seen_outside(op, parts) if len(op.regions) else parts[0]
            if op.parent is not None:
                inner.setdefault(op.parent, []).append(found[op])
        return found

    def _seen_outside(self, op: ir.Operation, parts: Sequence[Effects]) -> Effects:
        return Effects(
            self._outliving(op, (part.reads for part in parts)),
            self._outliving(op, (part.writes for part in parts)),
            self._outliving(op, (part.frees for part in parts)),
            any(part.opaque for part in parts),
        )

    def _outliving(
        self, op: ir.Operation, groups: Iterable[frozenset[Memory]]
    ) -> frozenset[Memory]:
        """Return the memories in `groups` that exist outside the regions of `op`."""
        memories = frozenset[Memory]().union(*groups)
        if op == self.function:
            return memories
        return frozenset(
            memory
            for memory in memories
            if not memory.is_local
            or not all(op in walk.ancestors(source) for source in memory.allocations)
            or (memory.travels and any(value in op.results for value in memory.values))
        )
