"""Finds the ops in a text that are written in generic form and that MLIR does not know."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from enzyme_mlir.dialect.source import Cursor, Piece, Source, Span

_PREFIXES = ('"enzyme.', '"check.', '"stablehlo.', '"chlo.', '"sdy.')
CHECKS = {
    **{f"check.expect_{name}": 2 for name in ("eq", "almost_eq", "close")},
    **{f"check.expect_{name}_const": 1 for name in ("eq", "almost_eq")},
}
"""The ops of StableHLO's tests, which jaxlib does not know, with the number of their operands."""


@dataclass(frozen=True)
class GenericOp:
    """The parts of `"name"(operands) <{properties}> (regions) {attributes}`, brackets included."""

    name: Span
    operands: Span
    properties: Span | None
    regions: list[Span]
    attributes: list[Span]
    """The `key = value` entries, those of the properties first."""
    tail: Span
    """From after the regions, or where they would be, to the end of the attributes."""


def may_hold_generic_ops(text: str) -> bool:
    """Whether `generic_ops` may find any. This is far quicker than making a `Source`."""
    return any(prefix in text for prefix in _PREFIXES)


def generic_ops(source: Source, but: Collection[str] = ()) -> Iterator[GenericOp]:
    """Yield them all, `but` for those of these dialects."""
    for name in source.names:
        if not source.text.startswith(_PREFIXES, name.start):
            continue
        if source[name.inside].partition(".")[0] in but:
            continue
        cursor = Cursor(source, name.end)
        operands = cursor.accept_group("(")
        # Anything else with this look is a named location.
        if operands and Cursor(source, operands.start + 1).sees(r"[%)]"):
            yield _read(cursor, name, operands)


def _read(cursor: Cursor, name: Span, operands: Span) -> GenericOp:
    source = cursor.source
    cursor.accept_group("[")
    properties = cursor.accept_group("<")
    regions = cursor.accept_group("(")
    tail_start = cursor.at
    attributes = property_entries(source, properties) + entries(source, cursor.accept_group("{"))
    tail = Span(tail_start, cursor.at)
    return GenericOp(name, operands, properties, entries(source, regions), attributes, tail)


def entries(source: Source, group: Span | None) -> list[Span]:
    """Return the items within a pair of brackets, which may be absent."""
    return source.items(group.inside) if group else []


def property_entries(source: Source, group: Span | None) -> list[Span]:
    """Return the entries of `<{a = 1}>` or `<a = 1>`."""
    if group is None:
        return []
    cursor = Cursor(source, group.start + 1)
    braces = cursor.accept_group("{")
    if braces:
        cursor.expect(">", "'>'")
    return entries(source, braces or group)


def joined(items: Iterable[Piece | list[Piece]]) -> list[Piece]:
    """Return the items with commas between them."""
    pieces: list[Piece] = []
    for item in items:
        pieces += [", ", *item] if isinstance(item, list) else [", ", item]
    return pieces[1:]


def dictionary(items: Sequence[Piece | list[Piece]]) -> list[Piece]:
    """Return ` {items}`, or nothing where there are none."""
    return [" {", *joined(items), "}"] if items else []
