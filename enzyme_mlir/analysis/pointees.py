"""The types that a program gives to the memory behind its `!llvm.ptr`s.

A pointer leads into *objects*, each named by the value that first points to it, at an offset that
may be unknown. They are followed through calls and through memory, whatever the order of the ops.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.ir import offsets, rewrite, types, walk

CLASH = "enzyme.clash"
"""Marks an access to a place that is used as two types. It names them."""
COPIED = "enzyme.copied"
"""Marks a copy with the float type that it moves, or with a string that says why there is none."""

_ACCESSES = ("llvm.load", "llvm.store")
_OFFSET = "llvm.getelementptr"

_Places = dict[ir.Value, int | None]
"""An offset into each object."""


class _Use(NamedTuple):
    offset: int | None
    type: ir.Type
    op: ir.Operation


def mark_types(symbols: Symbols, functions: Sequence[ir.Operation]) -> bool:
    """Set `CLASH` and `COPIED` in normalized functions, of which the last calls the others.

    Returns whether they use pointers at all.
    """
    has_pointers = any(walk.named(x, *_ACCESSES, *behaviour.BYTE_COPIES) for x in functions)
    if has_pointers:
        _Types(_Pointers(symbols, functions)).mark()
    return has_pointers


def unmark(function: ir.Operation) -> None:
    for op in walk.named(function, *_ACCESSES, *behaviour.BYTE_COPIES):
        rewrite.discard(op, CLASH, COPIED)


def _pointers(values: Sequence[ir.Value]) -> list[ir.Value]:
    return [value for value in values if types.is_pointer(value.type)]


def _first_two(op: ir.Operation) -> list[ir.Value]:
    """Return what an access moves and its address, or the target and source of a copy."""
    return [*op.results, *op.operands][:2]


def _shifted(offset: int | None, distance: int | None) -> int | None:
    return None if offset is None or distance is None else offset + distance


class _Pointers:
    """Finds the places of every pointer."""

    def __init__(self, symbols: Symbols, functions: Sequence[ir.Operation]) -> None:
        self._symbols, self._functions = symbols, set(functions)
        self.ops = [op for function in reversed(functions) for op in walk.nested(function)[1:]]
        self.places: dict[ir.Value, _Places] = defaultdict(dict)
        self.outside: set[ir.Value] = set()
        """The objects that other code may use too."""
        self._held: dict[ir.Value, dict[int | None, _Places]] = defaultdict(dict)
        self._flows: list[tuple[ir.Value, ir.Value, int | None]] = []
        self._moves: list[ir.Operation] = []
        self._escaping: list[ir.Value] = []
        for argument in _pointers(walk.body(functions[-1]).arguments):
            self._begin(argument, is_outside=True)
        for op in self.ops:
            self._visit(op)
        self._changed = True
        while self._changed:
            self._changed = False
            for source, target, distance in self._flows:
                self._merge(self.places[target], self.places[source], distance)
            for op in self._moves:
                self._move(op)
        self.outside.update(x for pointer in self._escaping for x in self.places[pointer])

    def _begin(self, pointer: ir.Value, is_outside: bool) -> None:
        self._merge(self.places[pointer], {pointer: 0}, 0)
        self.outside.update([pointer] * is_outside)

    def _connect(self, sources: Sequence[ir.Value], targets: Sequence[ir.Value]) -> None:
        self._flows += [(x, y, 0) for x in _pointers(sources) for y in _pointers(targets)]

    def _visit(self, op: ir.Operation) -> None:
        name, operands = behaviour.role(op), list(op.operands)
        callee = self._symbols.definition(op)
        if name == _OFFSET:
            self._flows.append((operands[0], op.result, offsets.distance(op)))
        elif name == "arith.select":
            self._connect(operands, [op.result])
        elif name in joins.STRUCTURED:
            for join in joins.joins(op):
                self._connect([use.value for use in join.sources], join.targets)
        elif callee is not None and callee in self._functions:
            body = walk.body(callee)
            sources, targets = [*operands, *walk.terminator(body).operands], [*body.arguments]
            for source, target in zip(sources, [*targets, *op.results], strict=True):
                self._connect([source], [target])
        elif name in _ACCESSES or name in behaviour.BYTE_COPIES:
            self._moves += [op] * (len(_pointers([*operands, *op.results])) > 1)
        else:
            if name in behaviour.CALLS:
                self._escaping += _pointers(operands)
            if name not in ("llvm.mlir.zero", "llvm.mlir.undef", "llvm.mlir.poison", "ub.poison"):
                for result in _pointers(op.results):
                    self._begin(result, is_outside=name not in behaviour.ALLOCATIONS)

    def _move(self, op: ir.Operation) -> None:
        """Follow the pointers that an op loads, stores or copies."""
        first, second = _first_two(op)
        for holder, offset in list(self.places[second].items()):
            held = self._held[holder]
            if op.name == "llvm.store":
                self._merge(held.setdefault(offset, {}), self.places[first], 0)
            elif op.name == "llvm.load":
                if holder in self.outside:
                    self._begin(first, is_outside=True)
                for at, places in held.items():
                    if None in (at, offset) or at == offset:
                        self._merge(self.places[first], places, None if None in (at, offset) else 0)
            else:
                for target in self.places[first]:
                    for places in list(held.values()):
                        self._merge(self._held[target].setdefault(None, {}), places, None)

    def _merge(self, places: _Places, more: _Places, distance: int | None) -> None:
        for pointee, offset in list(more.items()):
            offset = _shifted(offset, distance)
            if pointee not in places or places[pointee] not in (offset, None):
                places[pointee] = None if pointee in places else offset
                self._changed = True


class _Types:
    """Lists what the accesses, offsets and allocations say of each object."""

    def __init__(self, pointers: _Pointers) -> None:
        self._places, self._outside = pointers.places, pointers.outside
        self._copies = [op for op in pointers.ops if op.name in behaviour.BYTE_COPIES]
        self._uses: dict[ir.Value, list[_Use]] = defaultdict(list)
        for op in pointers.ops:
            if op.name in _ACCESSES:
                moved, pointer = _first_two(op)
                type_ = moved.type
            elif op.name in (_OFFSET, "llvm.alloca"):
                pointer = op.operands[0] if op.name == _OFFSET else op.result
                type_ = ir.TypeAttr(op.attributes["elem_type"]).value
                if offsets.scalars_in(type_) == {types.integer(8)}:  # Untyped storage.
                    continue
            else:
                continue
            for pointee, offset in self._places[pointer].items():
                self._uses[pointee].append(_Use(offset, type_, op))

    def mark(self) -> None:
        for uses in self._uses.values():
            _mark_clashes(uses)
        partners: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        for copy in self._copies:
            _mark_clashes(list(self._uses_within(copy)))
            for pointee in (sides := self._sides(copy)):
                partners[pointee] += sides
        for copy in self._copies:
            group = post_order(self._sides(copy), partners.__getitem__)
            copy.attributes[COPIED] = self._copied_type(copy, group)

    def _sides(self, copy: ir.Operation) -> list[ir.Value]:
        return [pointee for pointer in _first_two(copy) for pointee in self._places[pointer]]

    def _uses_within(self, copy: ir.Operation) -> Iterator[_Use]:
        """Yield the uses of the copied bytes on both sides, with offsets from their start."""
        length = offsets.static_length(copy)
        for pointer in _first_two(copy):
            for pointee, start in self._places[pointer].items():
                for use in self._uses[pointee] if start is not None else ():
                    offset = _shifted(use.offset, -(start or 0))
                    if offset is not None and 0 <= offset < (1 if length is None else length):
                        yield use._replace(offset=offset)

    def _copied_type(self, copy: ir.Operation, group: list[ir.Value]) -> ir.Attribute:
        """`group` has the objects among which copies may move the same bytes."""
        uses = [use for pointee in group for use in self._uses[pointee]]
        found = {x for type_ in {use.type for use in uses} for x in offsets.scalars_in(type_)}
        if len(found) != 1 or not isinstance(cell := next(iter(found)), ir.FloatType):
            named = ", ".join(sorted(map(str, found))) or "no type"
            return ir.StringAttr.get(f"its memory is used as {named}")
        # Bytes that only pass from one outside place to another could be of any type.
        outside = self._outside.intersection(group)
        passes = sum(x in outside for other in self._copies for x in self._sides(other)) > 1
        is_array = any(use.offset is None or use.op.name not in _ACCESSES for use in uses)
        seen = {use.offset: offsets.size_of(use.type) for use in self._uses_within(copy)}
        length = offsets.static_length(copy)
        if passes and not is_array and (length is None or sum(seen.values()) < length):
            return ir.StringAttr.get(f"only some of its memory is used as {cell}")
        return ir.TypeAttr.get(cell)


def _settles_type(use: _Use) -> bool:
    """Whether a use shows what lies at its offset. An integer may be the bits of anything."""
    element = types.element(use.type)
    is_indexed = use.op.name == _OFFSET and offsets.distance(use.op) is None
    is_typed = isinstance(element, ir.FloatType) or types.is_pointer(element)
    return is_typed and (is_indexed or use.op.name in _ACCESSES)


def _mark_clashes(uses: list[_Use]) -> None:
    """If two uses overlap and their elements differ, mark the accesses of those types."""
    spans = {(x.offset, x.type) for x in uses if x.offset is not None and _settles_type(x)}
    ends: dict[tuple[ir.Type, int], int] = {}
    for start, type_ in sorted(spans, key=lambda span: (span[0], str(span[1]))):
        element = types.element(type_)
        kind = element, start % offsets.size_of(element)
        for other, end in ends.items():
            if other != kind and start < end:
                mark = ir.StringAttr.get(f"{other[0]} and as an overlapping {element}")
                for use in uses:
                    if use.op.name in _ACCESSES and types.element(use.type) in (element, other[0]):
                        use.op.attributes[CLASH] = mark
                return
        ends[kind] = max(ends.get(kind, start), start + offsets.size_of(type_))
