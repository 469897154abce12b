"""Rewrites enzyme ops into the generic form that MLIR can parse.

Properties become attributes, since Python and `symbol-dce` cannot see those of an unregistered op.
A lone region gets an empty second one, or MLIR would take the op for a symbol table.
"""

from __future__ import annotations

import difflib
import enum
from collections.abc import Callable
from functools import partial

from enzyme_mlir.dialect.generated_ops import VIEWS, AtomicKind, Ordering
from enzyme_mlir.dialect.generic_form import (
    CHECKS,
    dictionary,
    entries,
    generic_ops,
    joined,
    property_entries,
)
from enzyme_mlir.dialect.source import STRING, Cursor, Edit, Edited, Piece, Source, Span

_VALUE = r"%[\w$.-]+(?:#\d+)?"
_SYMBOL = rf"@(?:{STRING}|[A-Za-z_][\w$.]*)"


def unknown_op(name: str) -> str:
    """Return the message for a misspelt enzyme op."""
    close = difflib.get_close_matches(name, VIEWS, n=1, cutoff=0.8)
    return f"unknown op '{name}'" + (f"; did you mean '{close[0]}'?" if close else "")


class _Reader(Cursor):
    """Each `read_<syntax>` reads the custom form of one op, into edits that make it generic."""

    def __init__(self, source: Source, name: Span) -> None:
        super().__init__(source, name.end)
        self.edits = [Edit(name, [f'"{source[name]}"'])]
        self.name = source[name]
        self.entries: list[Piece | list[Piece]] = []
        self._done = name.end

    def emit(self, *pieces: Piece) -> None:
        """Replace what has been read since the last edit."""
        self.edits.append(Edit(Span(self._done, self.at), pieces))
        self._done = self.at

    def value(self) -> Span:
        return self.expect(_VALUE, "an SSA value")

    def listed(self, read: Callable[[], Span]) -> list[Span]:
        items = [read()]
        while self.accept(","):
            items.append(read())
        return items

    def type_name(self, pattern: str = r"!?[A-Za-z_][\w$.]*", what: str = "a type") -> Span:
        name = self.expect(pattern, what)
        self.accept_group("<")
        return Span(name.start, self.at)

    def keyword(self, name: str, cases: type[enum.IntEnum]) -> None:
        words = [case.name.lower() for case in cases]
        word = self.expect(rf"(?:{'|'.join(words)})\b", f"the {name}: one of {', '.join(words)}")
        self.entries.append(f"{name} = {cases[self.source[word].upper()].value}")

    def attributes(self, keyword: bool = False) -> list[Piece]:
        """Read properties and attributes, and return one dictionary with all found so far."""
        self.entries += property_entries(self.source, self.accept_group("<"))
        if self.accept(r"attributes\b"):
            self.entries += entries(self.source, self.group("{"))
        elif not keyword:
            self.entries += entries(self.source, self.accept_group("{"))
        return dictionary(self.entries)

    def typed(self, operands: list[Span]) -> list[Piece]:
        """Read through the colon, and return the generic form up to its operand types."""
        attributes = self.attributes()
        self.expect(":", "':'")
        return ["(", *joined(operands), ")", *attributes, " : ("]

    def read_call(self) -> None:
        self.entries.append(["fn = ", self.expect(_SYMBOL, "a function, such as @f")])
        self.read_list()

    def read_list(self) -> None:
        self.emit(self.group("("), *self.attributes())

    def read_region(self) -> None:
        self.emit(self.group("("), " (")
        self.group("{")
        self._done = self.at
        self.emit(", {})", *self.attributes(keyword=True))

    def read_operands(self) -> None:
        if self.sees("%"):
            head = self.typed(self.listed(self.value))
            self.emit(*head, *joined(self.listed(self.type_name)), ")")
        else:
            self.emit("()", *self.attributes(), " : ()")
        self.emit(" -> ()")

    def read_cast(self) -> None:
        self.emit(*self.typed([self.value()]), self.type_name(), ")")

    def read_binary(self) -> None:
        head, type_ = self.typed(self.listed(self.value)), self.type_name()
        self.emit(*head, type_, ", ", type_, ") -> ", type_)

    def read_extract(self) -> None:
        operand = self.value()
        self.expect(r"\[", "'['")
        self.entries.append(["index = ", self.expect(r"-?\d+", "an integer")])
        self.expect(r"\]", "']'")
        self.emit("(", operand, ")", *self.attributes())

    def read_atomic(self, affine: bool = False) -> None:
        self.keyword("kind", AtomicKind)
        value, _, memref = self.value(), self.expect(",", "','"), self.value()
        if affine:
            self.expect(",", "','")
            self.entries.append(["map = ", self.group("(").inside])
        indices = entries(self.source, self.group("["))
        if not affine or self.sees(r"(?!fastmath\b)\w"):
            self.keyword("ordering", Ordering)
        if self.accept(r"fastmath\b"):
            self.entries.append(["fastmath = #arith.fastmath", self.group("<")])
        head = self.typed([value, memref, *indices])
        self.emit(*head, self.group("(").inside, ", index" * len(indices), ")")

    def read_affine_atomic(self) -> None:
        self.read_atomic(affine=True)

    def read_check(self) -> None:
        tensor = partial(self.type_name, r"tensor\b", "a tensor type")
        operands, _, kinds = [self.value()], self.expect(",", "','"), []
        if CHECKS[self.name] == 2:
            operands.append(self.value())
        else:
            start = self.type_name(r"\w+", "a constant").start
            self.expect(":", "':'")
            kinds = [tensor()]
            self.entries.append(["value = ", Span(start, self.at)])
        while self.accept(","):
            option = self.expect(r"\w+\s*=\s*[-+.\w]+", "an option, such as tolerance = 0.1")
            self.entries.append(option)
        attributes = self.attributes()
        if not kinds:
            self.expect(":", "':'")
            kinds = [first := tensor(), tensor() if self.accept(",") else first]
        self.emit("(", *joined(operands), ")", *attributes, " : (", *joined(kinds), ") -> ()")


def _custom_edits(source: Source, span: Span) -> list[Edit]:
    name, reader = source[span], _Reader(source, span)
    if name in CHECKS:
        reader.read_check()
        return reader.edits
    # Attributes have such names too, as in `{enzyme.const}` and `{enzyme.tag = "x"}`.
    if name not in VIEWS:
        if name.startswith("check.") or reader.sees(r"[@%(]"):
            raise source.error(span.start, unknown_op(name))
        return []
    if reader.sees("[=,]" if name == "enzyme.yield" else "[=,}]"):
        return []
    if VIEWS[name].SYNTAX == "generic":
        raise source.error(span.start, f"'{name}' has only the generic form, \"{name}\"(...)")
    getattr(reader, f"read_{VIEWS[name].SYNTAX}")()
    return reader.edits


def to_generic(source: Source, keep: tuple[str, ...] = ()) -> Edited:
    """Ops of the dialects in `keep` stay as they are, for a parser that knows them."""
    edits = []
    for op in generic_ops(source, but=keep):
        if op.properties:
            edits += [Edit(op.properties, []), Edit(op.tail, dictionary(op.attributes))]
        if len(op.regions) == 1:
            edits.append(Edit(Span(op.regions[0].end, op.regions[0].end), [", {}"]))
    for name in source.names:
        if source.text.startswith(("enzyme.", "check."), name.start):
            edits += _custom_edits(source, name)
    return Edited(source, edits)
