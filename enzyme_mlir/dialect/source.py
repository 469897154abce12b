"""MLIR text as strings, comments and brackets, and edits of it that remember their origin."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from enzyme_mlir.errors import Error, Position

MAX_DEPTH = 500
"""How deeply brackets of all kinds may nest. MLIR's parser recurses, and has no limit itself."""

STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"'
COMMENT = r"//[^\r\n]*"
_SPACE = re.compile(rf"(?:\s|{COMMENT})*")
_TOKEN = re.compile(
    rf"""(?=[-(\[{{<)\]}}>/@"!\#ecs])  # How each token starts, which is far quicker to test.
    (?: (?P<open>[(\[{{<]) | (?P<close>[)\]}}>]) | -> | {COMMENT} | (?P<quoted>@?{STRING})
    | [!\#](?P<dialect>[A-Za-z_][\w$]*)(?=[.<])
    | (?<![\w$.%@^\#!-])(?P<bare>(?:enzyme\.|check\.expect_)[\w$.]+)
    | (?<![\w$.%@^\#!-])(?P<hlo>stablehlo|chlo|sdy)\.\w )""",
    re.VERBOSE,
)
_LIST_TOKEN = re.compile(rf"{STRING}|{COMMENT}|->|\S")
_HIGH_ESCAPE = re.compile(r"\\[89A-Fa-f][0-9A-Fa-f]")
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2})|\\.")
_BEFORE_DATA = re.compile(r"(?<!sym_name)(?<!\bfn)(?<!\bloc)(?: = |[(\[]|, )$")
_OPENERS = {")": "(", "]": "[", "}": "{", ">": "<"}


class Span(NamedTuple):
    start: int
    end: int

    @property
    def inside(self) -> Span:
        """The span without its brackets or quotes."""
        return Span(self.start + 1, self.end - 1)


Piece = str | Span
"""New text, or a stretch of the source to keep."""


class Edit(NamedTuple):
    span: Span
    pieces: Sequence[Piece]


def _line_starts(text: str) -> list[int]:
    return [0, *(match.end() for match in re.finditer("\n", text))]


class Source:
    """A text, with its brackets matched and the tokens that may name an op or dialect listed."""

    def __init__(self, text: str, filename: str, max_depth: int | None = MAX_DEPTH) -> None:
        self.text = text
        self.filename = filename
        self.group_ends: dict[int, int] = {}
        self.names: list[Span] = []
        """Strings, quoted symbols, and bare words that start with `enzyme.` or `check.`."""
        self.dialects: dict[str, int] = {}
        """Where a type or attribute of each dialect, or a custom op of StableHLO, first appears."""
        opened: list[int] = []
        for token in _TOKEN.finditer(text):
            if token.lastgroup == "open":
                opened.append(token.start())
                if max_depth is not None and len(opened) > max_depth:
                    raise self.error(token.start(), f"nesting is deeper than {max_depth} levels")
            elif token.lastgroup == "close":
                self._close(opened, token[0], token.end())
            elif token.lastgroup in ("dialect", "hlo"):
                self.dialects.setdefault(token[token.lastgroup], token.start())
            elif token.lastgroup:
                self.names.append(Span(*token.span()))

    def _close(self, opened: list[int], bracket: str, end: int) -> None:
        # `<` and `>` also compare, in an integer set, and then have no partner.
        while bracket != ">" and opened and self.text[opened[-1]] == "<":
            opened.pop()
        if opened and self.text[opened[-1]] == _OPENERS[bracket]:
            self.group_ends[opened.pop()] = end

    def check_names(self) -> None:
        """Refuse a name whose escapes are not UTF-8, which the bindings cannot hand to Python."""
        for span in self.names if _HIGH_ESCAPE.search(self.text) else ():
            raw = _ESCAPE.sub(lambda m: bytes.fromhex((m[1] or b"").decode()), self[span].encode())
            before = self.text[max(span.start - 16, 0) : span.start]
            is_data = raw.startswith(b'"') and _BEFORE_DATA.search(before)
            if is_data and not Cursor(self, span.end).sees(r"[(=]|:\d"):
                continue
            try:
                raw.decode()
            except UnicodeError:
                raise self.error(span.start, "this name is not valid UTF-8") from None

    def __getitem__(self, span: Span) -> str:
        return self.text[span.start : span.end]

    @cached_property
    def _lines(self) -> list[int]:
        return _line_starts(self.text)

    def position(self, offset: int) -> Position:
        line = bisect_right(self._lines, offset)
        return Position(self.filename, line, offset - self._lines[line - 1] + 1)

    def error(self, offset: int, message: str) -> Error:
        return Error(message, self.position(offset))

    def items(self, span: Span) -> list[Span]:
        """Split at the commas outside brackets, trimming space and comments from each item."""
        items: list[Span] = []
        at, start, end = span.start, None, span.start
        while token := _LIST_TOKEN.search(self.text, at, span.end):
            at = self.group_ends.get(token.start(), token.end())
            if token[0] == ",":
                if start is None:
                    raise self.error(token.start(), "expected an item before ','")
                items.append(Span(start, end))
                start = None
            elif not token[0].startswith("//"):
                start, end = token.start() if start is None else start, at
        if start is None and items:
            raise self.error(span.end, "expected an item after ','")
        return items if start is None else [*items, Span(start, end)]


class Cursor:
    """Reads on from one place in a source, skipping space and comments."""

    def __init__(self, source: Source, at: int) -> None:
        self.source = source
        self.at = at
        """Where the last thing read ends."""

    def next_start(self) -> int:
        space = _SPACE.match(self.source.text, self.at)
        assert space is not None
        return space.end()

    def _match(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern).match(self.source.text, self.next_start())

    def sees(self, pattern: str) -> bool:
        return self._match(pattern) is not None

    def accept(self, pattern: str) -> Span | None:
        match = self._match(pattern)
        if match is None:
            return None
        self.at = match.end()
        return Span(*match.span())

    def expect(self, pattern: str, what: str) -> Span:
        span = self.accept(pattern)
        if span is None:
            raise self.source.error(self.next_start(), f"expected {what}")
        return span

    def accept_group(self, bracket: str) -> Span | None:
        """Read from `bracket` to its partner."""
        start = self.next_start()
        if not self.source.text.startswith(bracket, start):
            return None
        if start not in self.source.group_ends:
            raise self.source.error(start, f"this '{bracket}' is never closed")
        self.at = self.source.group_ends[start]
        return Span(start, self.at)

    def group(self, bracket: str) -> Span:
        return self.accept_group(bracket) or self.expect(re.escape(bracket), f"'{bracket}'")


class Edited:
    """The text that edits make of a source, and the way back from it."""

    def __init__(self, source: Source, edits: Sequence[Edit]) -> None:
        self._source = source
        self._starts: list[int] = []
        self._origins: list[Span] = []
        parts, length, done = [], 0, 0
        end = Span(len(source.text), len(source.text))
        for span, pieces in [*sorted(edits, key=lambda edit: edit.span), Edit(end, [])]:
            if span.start < done:
                raise source.error(span.start, "an op cannot appear here")
            for piece in (Span(done, span.start), *pieces):
                kept = isinstance(piece, Span)
                parts.append(source[piece] if isinstance(piece, Span) else piece)
                self._starts.append(length)
                self._origins.append(Span(*piece) if kept else Span(span.start, span.start))
                length += len(parts[-1])
            done = span.end
        self.text = "".join(parts)

    @cached_property
    def _lines(self) -> list[int]:
        return _line_starts(self.text)

    def origin(self, line: int, byte_column: int) -> Position:
        """Return where in the source a position that MLIR reports in the new text comes from."""
        start = self._lines[min(max(line, 1), len(self._lines)) - 1]
        column = max(byte_column - 1, 0)
        if not self.text.isascii():
            before = self.text[start : start + column].encode()[:column]
            column = len(before.decode(errors="ignore"))
        piece = bisect_right(self._starts, start + column) - 1
        origin = self._origins[piece]
        offset = origin.start + start + column - self._starts[piece]
        return self._source.position(min(offset, origin.end))
