"""`--verify-diagnostics`: matches diagnostics against `expected-error {{...}}` comments."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from enzyme_mlir.dialect.diagnostics import Diagnostic
from enzyme_mlir.errors import Error, Position

_EXPECTED = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)? *"
    r"(?:@(?P<where>[+-]\d{1,9}|above|below|unknown))? *\{\{(?P<text>.*)\}\}\s*$"
)


class _Expectation(NamedTuple):
    severity: str
    text: str
    pattern: re.Pattern[str]
    line: int | None
    """None for a diagnostic without a position."""
    written_at: Position

    def matches(self, diagnostic: Diagnostic) -> bool:
        line = diagnostic.position.line if diagnostic.position else None
        same_place = (diagnostic.severity, line) == (self.severity, self.line)
        return same_place and self.pattern.search(diagnostic.message) is not None


def _pattern(text: str, is_regex: bool, position: Position) -> re.Pattern[str]:
    """In the `-re` form, the parts within further double braces are regular expressions."""
    parts = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
    try:
        return re.compile("".join(f"({p})" if i % 2 else re.escape(p) for i, p in enumerate(parts)))
    except re.error as error:
        raise Error(f"invalid regular expression: {error}", position) from None


def _expectations(text: str, filename: str) -> Iterator[_Expectation]:
    lines = enumerate(text.split("\n"), 1)
    found = {number: match for number, line in lines if (match := _EXPECTED.search(line))}
    for number, match in found.items():
        where, line = match["where"] or "+0", number
        if where in ("above", "below"):
            while line in found:
                line += 1 if where == "below" else -1
        elif where != "unknown":
            line += int(where)
        position = Position(filename, number, match.start() + 1)
        pattern = _pattern(match["text"], bool(match["regex"]), position)
        target = None if where == "unknown" else line
        yield _Expectation(match["severity"], match["text"], pattern, target, position)


def mismatches(text: str, filename: str, diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """Return an error for each diagnostic that `text` does not expect, and each that it misses."""
    expected = list(_expectations(text, filename))
    unexpected = [
        Diagnostic("error", f"unexpected {each.severity}: {each.message}", each.position)
        for each in diagnostics
        if not any(expectation.matches(each) for expectation in expected)
    ]
    missing = [
        Diagnostic(
            "error", f'expected {each.severity} "{each.text}" was not produced', each.written_at
        )
        for each in expected
        if not any(map(each.matches, diagnostics))
    ]
    return unexpected + missing
