"""The types that a program gives to the memory behind its `!llvm.ptr`s.

A pointer leads into *objects*, each named by the value that first points to it, at an offset that
may be unknown. They are followed through calls and through memory, whatever the order of the ops.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, permutations, product
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.ir import offsets, rewrite, types, walk
from enzyme_mlir.ir.offsets import Offset

CLASH = "enzyme.clash"
"""Marks an access to a place that is used as two types. It names them."""
COPIED = "enzyme.copied"
"""Marks a copy with the float type that it moves, or with a string that says why there is none."""

_ACCESSES = ("llvm.load", "llvm.store")
_BYTE_WRITES = (*behaviour.BYTE_COPIES, *behaviour.BYTE_FILLS)
_OFFSET = "llvm.getelementptr"

_Places = dict[ir.Value, Offset]
"""An offset into each object."""


class _Use(NamedTuple):
    offset: Offset
    type: ir.Type
    op: ir.Operation


class Doubts(NamedTuple):
    """What only a run can show. Accesses to one object, of one type and offset, form a *group*."""

    groups: list[list[ir.Operation]]
    rivals: list[tuple[int, int]]
    """The pairs of groups whose types differ, and which may or may not overlap."""
    unaligned: dict[ir.Operation, ir.Type]
    """The accesses and copies that could split an element of this type, unless they are aligned."""
    ragged: dict[ir.Operation, ir.Type]
    """The copies and fills that could end within an element of this type."""


def mark_types(symbols: Symbols, functions: Sequence[ir.Operation]) -> Doubts | None:
    """Set `CLASH` and `COPIED` in normalized functions, of which the last calls the others.

    Returns None if they use no pointers.
    """
    if not any(walk.named(x, *_ACCESSES, *behaviour.BYTE_COPIES) for x in functions):
        return None
    return _Types(_Pointers(symbols, functions)).mark()


def unmark(function: ir.Operation) -> None:
    for op in walk.named(function, *_ACCESSES, *behaviour.BYTE_COPIES):
        rewrite.discard(op, CLASH, COPIED)


def _pointers(values: Sequence[ir.Value]) -> list[ir.Value]:
    return [value for value in values if types.is_pointer(value.type)]


def _first_two(op: ir.Operation) -> list[ir.Value]:
    """Return what an access moves and its address, or the target and source of a copy."""
    return [*op.results, *op.operands][:2]


class _Pointers:
    """Finds the places of every pointer."""

    def __init__(self, symbols: Symbols, functions: Sequence[ir.Operation]) -> None:
        self._symbols, self._functions = symbols, set(functions)
        self.ops = [op for function in reversed(functions) for op in walk.nested(function)[1:]]
        self.places: dict[ir.Value, _Places] = defaultdict(dict)
        self.outside: set[ir.Value] = set()
        """The objects that other code may use too."""
        self._held: dict[ir.Value, dict[int | None, _Places]] = defaultdict(dict)
        self._flows: list[tuple[ir.Value, ir.Value, Offset]] = []
        self._moves: list[ir.Operation] = []
        self._escaping: list[ir.Value] = []
        self._changed = True
        for argument in _pointers(walk.body(functions[-1]).arguments):
            self._begin(argument, is_outside=True)
        for op in self.ops:
            self._visit(op)
        while self._changed:
            self._changed = False
            for source, target, distance in self._flows:
                self._merge(self.places[target], self.places[source], distance)
            for op in self._moves:
                self._move(op)
        self.outside.update(x for pointer in self._escaping for x in self.places[pointer])

    def _begin(self, pointer: ir.Value, is_outside: bool) -> None:
        self._merge(self.places[pointer], {pointer: Offset()}, Offset())
        self.outside.update([pointer] * is_outside)

    def _connect(self, sources: Sequence[ir.Value], targets: Sequence[ir.Value]) -> None:
        self._flows += [(x, y, Offset()) for x in _pointers(sources) for y in _pointers(targets)]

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
            if name not in behaviour.NULLS:
                for result in _pointers(op.results):
                    self._begin(result, is_outside=name not in behaviour.ALLOCATIONS)

    def _move(self, op: ir.Operation) -> None:
        """Follow the pointers that an op loads, stores or copies."""
        first, second = _first_two(op)
        for holder, place in list(self.places[second].items()):
            held, offset = self._held[holder], place.exact
            if op.name == "llvm.store":
                self._merge(held.setdefault(offset, {}), self.places[first], Offset())
            elif op.name == "llvm.load":
                if holder in self.outside:
                    self._begin(first, is_outside=True)
                for at, places in held.items():
                    if None in (at, offset) or at == offset:
                        self._merge(self.places[first], places, Offset())
            else:
                for target in self.places[first]:
                    for places in list(held.values()):
                        self._merge(self._held[target].setdefault(None, {}), places, Offset())

    def _merge(self, places: _Places, more: _Places, distance: Offset) -> None:
        for pointee, offset in list(more.items()):
            offset = offset.plus(distance)
            if pointee in places:
                offset = places[pointee].joined(offset)
            self._changed |= places.get(pointee) != offset
            places[pointee] = offset


class _Types:
    """Lists what the accesses, offsets and allocations say of each object."""

    def __init__(self, pointers: _Pointers) -> None:
        self._places, self._outside = pointers.places, pointers.outside
        self._copies = [op for op in pointers.ops if op.name in behaviour.BYTE_COPIES]
        self._byte_writes = [op for op in pointers.ops if op.name in _BYTE_WRITES]
        self._integer_moves = [op for op in pointers.ops if _moved_integer(op) is not None]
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
        self._groups = {
            pointee: _grouped(uses, _is_typed_access) for pointee, uses in self._uses.items()
        }

    def mark(self) -> Doubts:
        doubts = Doubts([], [], {}, {})
        for pointee, groups in self._groups.items():
            _compare(groups, _grouped(self._uses[pointee], _is_integer_store), doubts)
        for op in self._byte_writes:
            self._compare_edges(op, doubts)
        partners: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        for move in [*self._copies, *self._integer_moves]:
            self._compare_sides(move, doubts)
            for pointee in (sides := self._sides(move)):
                partners[pointee] += sides
        seen: set[ir.Value] = set()
        for pointee in (x for x in list(partners) if x not in seen):
            seen.update(group := post_order([pointee], partners.__getitem__))
            if not all(map(self._elements, group)):
                self._compare_relayed(group)
        for copy in self._copies:
            group = post_order(self._sides(copy), partners.__getitem__)
            copy.attributes[COPIED] = self._copied_type(copy, group)
        return doubts

    def _sides(self, move: ir.Operation) -> list[ir.Value]:
        return [pointee for pointer in _ends(move) for pointee in self._places[pointer]]

    def _elements(self, pointee: ir.Value) -> set[ir.Type]:
        return {group.element for group in self._groups.get(pointee, ())}

    def _compare_edges(self, write: ir.Operation, doubts: Doubts) -> None:
        """Mark the floats of which a copy or a fill overwrites only a part."""
        length = offsets.static_length(write)
        for pointee, start in self._places[write.operands[0]].items():
            written = _Group(start, types.integer(8), length or 0, [])
            for group in self._groups.get(pointee, ()):
                if length == 0 or (length is not None and not written.may_split(group)):
                    continue
                if length is not None and written.is_beside(group):
                    _mark_clash(group, written)
                elif self._holds_only(pointee, group.element):
                    doubts.ragged[write] = group.element

    def _holds_only(self, pointee: ir.Value, element: ir.Type) -> bool:
        return all(offsets.scalars_in(use.type) == {element} for use in self._uses[pointee])

    def _compare_sides(self, move: ir.Operation, doubts: Doubts) -> None:
        """Mark the accesses that give the moved bytes one type before, and another after."""
        moved = _moved_integer(move)
        length = offsets.static_length(move) if moved is None else offsets.size_of(moved.type)

        def within(pointee: ir.Value, start: Offset) -> list[_Group]:
            shifted = (
                x._replace(offset=x.offset.minus(start)) for x in self._groups.get(pointee, ())
            )
            return [x for x in shifted if x.may_meet(length)]

        for (target, to), (source, from_) in product(
            *(self._places[x].items() for x in _ends(move))
        ):
            is_alike = self._elements(target) == self._elements(source)
            keeps_layout = is_alike and target != source and to == from_
            written, read = within(target, to), within(source, from_)
            for i, j in _clashes(both := written + read):
                first, second = both[i], both[j]
                is_known = first.is_beside(second)
                if (i < len(written)) == (j < len(written)) or (keeps_layout and not is_known):
                    continue
                if is_known or first.element != second.element:
                    _mark_clash(first, second)
                else:
                    loads = [] if moved is None else [moved.owner.operation]
                    ops = [move, *loads, *first.accesses, *second.accesses]
                    doubts.unaligned.update(dict.fromkeys(ops, first.element))

    def _compare_relayed(self, pointees: list[ir.Value]) -> None:
        """Bytes may go from any of `pointees` to any other, by way of one that has no type."""
        by_elements: dict[frozenset[ir.Type], list[_Group]] = defaultdict(list)
        for pointee in pointees:
            by_elements[frozenset(self._elements(pointee))] += self._groups.get(pointee, ())
        for these, those in permutations(by_elements, 2):
            rival = next((x for x in by_elements[those] if x.element not in these), None)
            for group in by_elements[these]:
                if rival is not None and group.element not in those:
                    _mark_clash(group, rival)

    def _uses_within(self, copy: ir.Operation) -> Iterator[_Use]:
        """Yield the uses of the copied bytes on both sides, with offsets from their start."""
        length = offsets.static_length(copy)
        for pointer in _first_two(copy):
            for pointee, start in self._places[pointer].items():
                for use in self._uses[pointee]:
                    offset = use.offset.minus(start)
                    if not offset.grain and 0 <= offset.base < (1 if length is None else length):
                        yield use._replace(offset=offset)

    def _copied_type(self, copy: ir.Operation, group: list[ir.Value]) -> ir.Attribute:
        """`group` has the objects among which copies may move the same bytes."""
        uses = [use for pointee in group for use in self._uses[pointee]]
        found = {x for type_ in {use.type for use in uses} for x in offsets.scalars_in(type_)}
        if len(found) != 1 or not isinstance(element := next(iter(found)), ir.FloatType):
            named = ", ".join(sorted(map(str, found))) or "no type"
            return ir.StringAttr.get(f"its memory is used as {named}")
        # Bytes that only pass from one outside place to another could be of any type.
        outside = self._outside.intersection(group)
        passes = sum(x in outside for other in self._copies for x in self._sides(other)) > 1
        is_array = any(use.offset.exact is None or use.op.name not in _ACCESSES for use in uses)
        seen = {use.offset: offsets.size_of(use.type) for use in self._uses_within(copy)}
        length = offsets.static_length(copy)
        if passes and not is_array and (length is None or sum(seen.values()) < length):
            return ir.StringAttr.get(f"only some of its memory is used as {element}")
        return ir.TypeAttr.get(element)


def _moved_integer(op: ir.Operation) -> ir.Value | None:
    """Return the integer that `op` stores, if it comes straight from a load."""
    if op.name != "llvm.store" or _is_typed((stored := op.operands[0]).type):
        return None
    source = walk.definer(stored)
    return stored if source is not None and source.name == "llvm.load" else None


def _ends(move: ir.Operation) -> list[ir.Value]:
    """Return the target and the source of a copy, or of a store that has a `_moved_integer`."""
    if move.name == "llvm.store":
        return [move.operands[1], move.operands[0].owner.operands[0]]
    return _first_two(move)


def _is_typed(type_: ir.Type) -> bool:
    """Whether an access of this type shows what lies there. An integer may be anything's bits."""
    element = types.element_or_self(type_)
    return isinstance(element, ir.FloatType) or types.is_pointer(element)


class _Group(NamedTuple):
    offset: Offset
    element: ir.Type
    size: int
    """The bytes of each access."""
    accesses: list[ir.Operation]

    def is_beside(self, other: _Group) -> bool:
        """Whether the distance between the two is known."""
        return not (self.offset.grain or other.offset.grain)

    def may_meet(self, length: int | None) -> bool:
        """Whether it may have a byte from 0 up to `length`."""
        base, step, spread, _ = self.offset
        if length is None:
            return bool(step) or base + spread + self.size > 0
        return Offset(base, step, spread + self.size + length - 2, 1).may_be(length - 1)

    def may_clash_with(self, other: _Group) -> bool:
        """Whether the two may overlap, other than in whole elements of one type."""
        lead, unit = other.offset.minus(self.offset), offsets.size_of(self.element)
        shifts = range(1 - other.size, self.size)
        return any(lead.may_be(x) for x in shifts if self.element != other.element or x % unit)

    def may_split(self, other: _Group) -> bool:
        """Whether this may start or end within a float of `other`."""
        lead, unit = self.offset.minus(other.offset), offsets.size_of(other.element)
        inner = [x for x in range(other.size) if x % unit]
        is_float = isinstance(other.element, ir.FloatType)
        return is_float and any(lead.may_be(x - edge) for x in inner for edge in (0, self.size))


def _is_typed_access(use: _Use) -> bool:
    return use.op.name in _ACCESSES and _is_typed(use.type)


def _is_integer_store(use: _Use) -> bool:
    element = types.element_or_self(use.type)
    return use.op.name == "llvm.store" and isinstance(element, ir.IntegerType)


def _grouped(uses: list[_Use], wanted: Callable[[_Use], bool]) -> list[_Group]:
    found: dict[tuple[Offset, ir.Type], list[ir.Operation]] = defaultdict(list)
    for offset, type_, op in filter(wanted, uses):
        found[offset, type_].append(op)
    return [
        _Group(offset, types.element_or_self(type_), offsets.stored_size(type_), accesses)
        for (offset, type_), accesses in found.items()
    ]


def _clashes(groups: list[_Group]) -> Iterator[tuple[int, int]]:
    """Yield the positions of the pairs that may clash, without trying those that lie far apart."""
    phases: set[tuple[ir.Type, int, int]] = set()
    for offset, element, _, _ in groups:
        unit = offsets.size_of(element)
        phases.add((element, offset.base % unit, offset.grain % unit))
    if len(phases) == 1 and not phases.pop()[-1]:  # They are elements of one array.
        return
    order = sorted(range(len(groups)), key=lambda i: (not groups[i].offset.grain, groups[i].offset))
    for place, i in enumerate(order):
        first = groups[i]
        for j in map(order.__getitem__, range(place, len(order))):
            if not first.offset.grain and groups[j].offset.base >= first.offset.base + first.size:
                break
            if first.may_clash_with(groups[j]):
                yield i, j


def _compare(typed: list[_Group], integers: list[_Group], doubts: Doubts) -> None:
    """Mark the groups of one object that surely clash, and note those that may.

    A store of an integer may replace whole floats, but no part of one.
    """
    before, groups = len(doubts.groups), typed + integers
    doubts.groups.extend(group.accesses for group in groups)
    for i, j in chain(_clashes(typed), _splits(typed, integers)):
        first, second = groups[i], groups[j]
        is_whole = j >= len(typed) and not second.size % offsets.size_of(first.element)
        if first.is_beside(second):
            _mark_clash(first, second)
        elif first.element == second.element or is_whole:
            doubts.unaligned.update(dict.fromkeys(first.accesses + second.accesses, first.element))
        else:
            doubts.rivals.append((before + i, before + j))


def _splits(typed: list[_Group], integers: list[_Group]) -> Iterator[tuple[int, int]]:
    """Yield the positions, in both lists together, of a float and a store that may split it."""
    unplaced = [i for i, x in enumerate(typed) if x.offset.grain]
    covering: dict[int, list[int]] = defaultdict(list)
    for i, group in enumerate(typed):
        for byte in range(group.size if integers and not group.offset.grain else 0):
            covering[group.offset.base + byte].append(i)
    for j, store in enumerate(integers, len(typed)):
        start = store.offset.exact
        near = (
            None if start is None else {*unplaced, *covering[start], *covering[start + store.size]}
        )
        for i in range(len(typed)) if near is None else sorted(near):
            if store.may_split(typed[i]):
                yield i, j


def _mark_clash(first: _Group, second: _Group) -> None:
    mark = ir.StringAttr.get(f"{first.element} and as an overlapping {second.element}")
    for op in [*first.accesses, *second.accesses]:
        op.attributes[CLASH] = mark
