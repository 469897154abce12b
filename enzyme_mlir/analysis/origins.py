"""Where the handles of a whole module may come from, and whether they may be written.

Unlike `aliasing`, this reads a module as its author wrote it: with branches, `llvm` functions and
requests. A function's arguments stand for those of all its calls.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.analysis.aliasing import ModuleAliasing, is_noalias
from enzyme_mlir.analysis.behaviour import RETURNS, handles
from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.dialect import custom_rules
from enzyme_mlir.dialect.callees import FUNCTIONS, MODULES, callee_type
from enzyme_mlir.dialect.generated_ops import BatchOp
from enzyme_mlir.dialect.marks import ENTRY
from enzyme_mlir.dialect.requests import REQUESTS, Mode, Role, derivative_of, signature
from enzyme_mlir.ir import offsets, types, walk

GLOBALS = {"memref.get_global": "name", "llvm.mlir.addressof": "global_name"}
"""The ops that give the handle of a global, with the attribute that names it."""

_OFFSET = "llvm.getelementptr"
_ESCAPES = ("llvm.ptrtoint", "memref.extract_aligned_pointer_as_index")
_ONLY_READ = (
    "affine.prefetch",
    "affine.vector_load",
    "bufferization.to_tensor",
    "llvm.intr.masked.load",
    "llvm.intr.prefetch",
)

_Node = ir.Value | tuple[str, str]
"""A handle, a global, or one of the following."""
_MEMORY: _Node = ("", "memory")
"""Stands for every handle that is stored, or goes where it is not followed."""
_CALLER: _Node = ("", "caller")


def with_distinct_buffers(module: ModuleAliasing, ops: Sequence[ir.Operation]) -> set[ir.Operation]:
    """Return those of `ops` whose operands, in a closed module, overlap no other and no global.

    Buffers that overlap can come in only by an entry that allows it, or by a custom rule.
    """
    if not ops or not module.is_closed:
        return set()

    def allows_overlap(entry: ir.Operation) -> bool:
        kinds = enumerate(walk.body(entry).arguments.types)
        return any(types.is_memref(type_) and not is_noalias(entry, i) for i, type_ in kinds)

    members = walk.ops(walk.body(module.symbols.module))
    entries = [x for x in members if ENTRY in x.attributes and allows_overlap(x)]
    names = (walk.text(f, x) for f in members for x in custom_rules.ATTRIBUTES if x in f.attributes)
    rules = filter(walk.has_body, (module.symbols[name] for name in names))
    origins = Origins(module.symbols, [*entries, *rules])
    return {op for op in ops if origins.are_distinct(handles(op.operands))}


class Origins:
    def __init__(self, symbols: Symbols, overlapping: Iterable[ir.Operation] = ()) -> None:
        """The arguments that the `overlapping` functions get from outside may share memory."""
        self.symbols = symbols
        self._sources: dict[_Node, list[_Node]] = defaultdict(list)
        self._found: dict[ir.Value, frozenset[_Node]] = {}
        self._returns: dict[ir.Operation, list[ir.Operation]] = {}
        self._reaches: dict[ir.Value, range | None] = {}
        self._writes: list[_Node] = []
        for function in overlapping:
            self._connect([_CALLER], handles(walk.body(function).arguments))
        members = (op for op in walk.ops(walk.body(symbols.module)) if op.name not in MODULES)
        for op in (inner for member in members for inner in walk.nested(member)):
            if not behaviour.is_arithmetic(op.name) and op.name not in (*FUNCTIONS, *RETURNS):
                self._visit(op)
        self._written = set(post_order(self._writes, self._sources.__getitem__))

    def may_overlap(self, first: ir.Value, second: ir.Value) -> bool:
        return not self._history(first).isdisjoint(self._history(second))

    def are_distinct(self, given: Sequence[ir.Value]) -> bool:
        """Whether no two of these overlap, and none may be a global or come from memory."""
        nodes = [node for handle in given for node in self._history(handle)]
        return len(set(nodes)) == len(nodes) and all(isinstance(x, ir.Value) for x in nodes)

    def may_be_written(self, handle: ir.Value) -> bool:
        """Whether `handle`, or one that comes from it, is."""
        return handle in self._written

    def writes(self, function: ir.Operation, position: int) -> bool:
        if walk.has_body(function):
            return self.may_be_written(walk.body(function).arguments[position])
        described = behaviour.DESCRIBED.get(f"@{walk.symbol_name(function)}", ())
        return position not in (*custom_rules.readonly_arguments(function), *described)

    def makers(self, handle: ir.Value) -> list[ir.Operation]:
        """Return the ops that may have made `handle`, or a handle that it comes from."""
        values = (x for x in self._history(handle) if isinstance(x, ir.Value))
        return [op for op in map(walk.definer, values) if op is not None]

    def is_whole_argument(self, handle: ir.Value) -> bool:
        """Whether `handle` is always one that came from outside the module, unchanged."""
        passing = (*joins.STRUCTURED, "arith.select", "llvm.select")
        is_passed = all(op.name in passing for op in self.makers(handle))
        return is_passed and _MEMORY not in self._history(handle)

    def reach(self, pointer: ir.Value) -> range | None:
        """Return the bytes from `pointer` that are accessed through it, if all are known."""

        def derived(value: ir.Value) -> list[ir.Value]:
            found = () if value in self._reaches else map(self._derived, value.uses)
            return [x for x in found if x is not None]

        for value in post_order([pointer], derived):
            if value not in self._reaches:
                parts = list(map(self._reach_of, value.uses))
                known = [x for x in parts if x is not None]
                starts, stops = [x.start for x in known], [x.stop for x in known]
                hull = range(min(starts, default=0), max(stops, default=0))
                self._reaches[value] = hull if len(known) == len(parts) else None
        return self._reaches[pointer]

    def _derived(self, use: ir.OpOperand) -> ir.Value | None:
        """Return the offset pointer, or the argument of a callee, that a use of a pointer gives."""
        user = use.owner.operation
        if user.name == _OFFSET:
            return user.result
        callee = self.symbols.called_by(user)
        arguments = list(walk.body(callee).arguments) if callee and walk.has_body(callee) else []
        return arguments[use.operand_number] if use.operand_number < len(arguments) else None

    def _reach_of(self, use: ir.OpOperand) -> range | None:
        user = use.owner.operation
        if (user.name, use.operand_number) in (("llvm.load", 0), ("llvm.store", 1)):
            return range(offsets.stored_size([*user.results, *user.operands][0].type))
        if user.name in (*behaviour.BYTE_COPIES, *behaviour.BYTE_FILLS):
            length = offsets.static_length(user)
            return None if length is None else range(length)
        derived = self._derived(use)
        if derived is None or (inner := self._reaches.get(derived)) is None:
            return None
        base, step, spread, _ = offsets.distance(user) if user.name == _OFFSET else offsets.Offset()
        return None if step else range(base + inner.start, base + spread + inner.stop)

    def _history(self, handle: ir.Value) -> frozenset[_Node]:
        if handle not in self._found:
            start: list[_Node] = [handle]
            self._found[handle] = frozenset(post_order(start, self._sources.__getitem__))
        return self._found[handle]

    def _connect(self, sources: Sequence[_Node], targets: Sequence[_Node]) -> None:
        for target in targets:
            self._sources[target] += sources

    def _pass(self, sources: Iterable[ir.Value], targets: Iterable[ir.Value]) -> None:
        for source, target in zip(sources, targets, strict=False):
            self._connect(handles([source]), handles([target]))

    def _visit(self, op: ir.Operation) -> None:
        name = behaviour.role(op)
        if name in joins.STRUCTURED:
            for join in joins.joins(op):
                self._connect(handles([use.value for use in join.sources]), handles(join.targets))
        elif len(op.successors):
            arguments = [x for block in op.successors for x in block.arguments]
            self._pass(reversed(list(op.operands)), reversed(arguments))
        elif name in REQUESTS:
            self._visit_request(op)
        elif name in behaviour.CALLS and "callee" in op.attributes:
            operands, results = (list(enumerate(x)) for x in (op.operands, op.results))
            self._visit_call(self.symbols[walk.text(op, "callee")], operands, results)
        elif name in GLOBALS:
            self._connect([(name, walk.text(op, GLOBALS[name]))], [op.result])
            self._expose(walk.text(op, GLOBALS[name]))
        elif name == "func.constant":
            self._expose(walk.text(op, "value"))
        elif name not in behaviour.ALLOCATIONS and not name.endswith(".yield"):
            self._visit_other(op, name)

    def _expose(self, symbol: str) -> None:
        """A function whose address is taken may be given any handle."""
        if (function := self.symbols[symbol]).name in FUNCTIONS and walk.has_body(function):
            self._connect([_MEMORY], handles(walk.body(function).arguments))

    def _visit_request(self, op: ir.Operation) -> None:
        callee = self.symbols[walk.text(op, "fn")]
        if op.name == BatchOp.NAME:
            self._visit_call(callee, list(enumerate(op.operands)), list(enumerate(op.results)))
            return
        slots = signature(derivative_of(op), callee_type(callee))
        operands, results = (
            [(x.position, y) for x, y in zip(*pair, strict=True) if x.role is Role.PRIMAL]
            for pair in ((slots.operands, op.operands), (slots.results, op.results))
        )
        self._visit_call(callee, operands, results)
        for slot, shadow in zip(slots.operands, op.operands, strict=True):
            if slot.role is Role.SHADOW and types.is_handle(shadow.type):
                self._visit_call(callee, [(slot.position, shadow)], [])
                self._writes += [shadow] * (op.name == Mode.REVERSE.value)
                self._connect([shadow], handles(op.results))

    def _visit_call(
        self,
        callee: ir.Operation,
        operands: Sequence[tuple[int, ir.Value]],
        results: Sequence[tuple[int, ir.Value]],
    ) -> None:
        """Each operand and result comes with its position in the callee."""
        if not walk.has_body(callee):
            self._writes += handles([x for i, x in operands if self.writes(callee, i)])
            given = handles([x for _, x in operands])
            self._connect([_MEMORY, *given], handles([x for _, x in results]))
            return
        arguments = walk.body(callee).arguments
        for position, operand in operands:
            self._pass([operand], [arguments[position]] if position < len(arguments) else [])
        for position, result in results:
            if types.is_handle(result.type):
                if callee not in self._returns:
                    self._returns[callee] = walk.named(callee, *RETURNS)
                self._connect([end.operands[position] for end in self._returns[callee]], [result])

    def _visit_other(self, op: ir.Operation, name: str) -> None:
        made = handles(walk.defined(op))
        given = handles(behaviour.given_to(op) if made else op.operands)
        is_load = name.endswith(("load", ".pop", ".get", "call", "call_indirect", "extractvalue"))
        if made:
            self._connect([*given, *[_MEMORY] * (is_load or not given)], made)
            self._writes += given * ("call" in name)
        elif given and name != "scf.condition":
            self._writes += (written := _written_by(op, name))
            if name in behaviour.STORES or name in (*_ESCAPES, "llvm.insertvalue"):
                self._connect(given[: len(given) - len(written)], [_MEMORY])
            elif name in ("enzyme.push", "enzyme.set") or "call" in name:
                self._connect(given, [_MEMORY])


def _written_by(op: ir.Operation, name: str) -> Sequence[ir.Value]:
    if name in _ONLY_READ:
        return []
    if behaviour.dialect(name) == "linalg" and "operandSegmentSizes" not in op.attributes:
        outputs = len(op.operands) // 2 if name == "linalg.reduce" else 1
        return handles(list(op.operands)[-outputs:])
    return behaviour.access(op).writes
