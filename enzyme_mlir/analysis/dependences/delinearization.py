"""Finds the rows in a flat buffer, as C has them, so that its subscripts become affine.

    a[i * n + j]   =>   a[i, j], in rows of n, provided that 0 <= j < n

A subscript that is computed in 32 bits is read as if it were exact, provided that it fits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from enzyme_mlir.analysis.polynomials import ZERO, Interval, Polynomial, Symbol

_MIN_PITCH = 16
"""A smaller constant factor is taken for the stride of a window, or the size of a record."""


def unwrapped(subscript: Polynomial) -> tuple[Polynomial, Interval | None]:
    """Return a subscript without its truncation, and the range in which that changes nothing."""
    if (symbol := subscript.symbol) is None or symbol.operation != "truncate":
        return subscript, None
    return symbol.operands[0], Interval.signed(symbol.operands[1].offset)


def pitch_of(
    subscripts: Iterable[Polynomial], is_known: Callable[[Symbol], bool]
) -> Polynomial | None:
    """Return the length of a row, if the subscripts agree on one. The symbols not known vary."""
    symbols, factor = set[Symbol](), 0
    for monomial, count in (x for subscript in subscripts for x in subscript.terms.items()):
        known = list(filter(is_known, monomial))
        if len(monomial) == len(known) + 1:
            symbols.update(known)
            factor = max(factor, abs(count))
    if symbols:
        return Polynomial.of(symbols.pop()) if len(symbols) == 1 else None
    return Polynomial.of(factor) if factor >= _MIN_PITCH else None


def divide(subscript: Polynomial, pitch: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Return a row and a column, of which `subscript` is `row * pitch + column`."""
    row = ZERO
    for monomial, count in subscript.terms.items():
        if (symbol := pitch.symbol) is not None and symbol in monomial:
            place = monomial.index(symbol)
            row += Polynomial({monomial[:place] + monomial[place + 1 :]: count})
        elif symbol is None and not (monomial and count % pitch.offset):
            row += Polynomial({monomial: count // pitch.offset})
    return row, subscript - row * pitch
