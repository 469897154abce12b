"""Affine constraints, and the convex sets that isl makes of them.

    0 <= i < n   =>   1   1  0   0        i >= 0
                      1  -1  1  -1        n - i - 1 >= 0

isl reads such a matrix, in PolyLib's format, eighty times as fast as its own notation.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import islpy as isl

_CONSTANT = ""


class Constraint(NamedTuple):
    """That a sum is zero, or else that it is not negative."""

    is_equality: bool
    terms: tuple[tuple[str, int], ...]


class Affine:
    """A constant plus multiples of named variables. Comparing two gives a `Constraint`."""

    def __init__(self, terms: Mapping[str, int]) -> None:
        self._terms = terms

    @staticmethod
    def of(value: Affine | int | str) -> Affine:
        """A string is the name of a variable."""
        if isinstance(value, Affine):
            return value
        return Affine({value: 1} if isinstance(value, str) else {_CONSTANT: value})

    @staticmethod
    def sum(parts: Iterable[Affine | int]) -> Affine:
        terms = {_CONSTANT: 0}
        for part in parts:
            for name, factor in Affine.of(part)._terms.items():
                terms[name] = terms.get(name, 0) + factor
        return Affine(terms)

    def __add__(self, other: Affine | int) -> Affine:
        return Affine.sum((self, other))

    def __mul__(self, number: int) -> Affine:
        return Affine({name: factor * number for name, factor in self._terms.items()})

    def __sub__(self, other: Affine | int) -> Affine:
        return self + other * -1

    def __ge__(self, other: Affine | int) -> Constraint:
        return Constraint(False, tuple((self - other)._terms.items()))

    def __le__(self, other: Affine | int) -> Constraint:
        return Affine.of(other) >= self

    def __gt__(self, other: Affine | int) -> Constraint:
        return self >= other + 1

    def __lt__(self, other: Affine | int) -> Constraint:
        return self <= other - 1

    def equals(self, other: Affine | int) -> Constraint:
        return (self >= other)._replace(is_equality=True)


def convex_set(
    context: isl.Context,
    parameters: Sequence[str],
    dimensions: Sequence[str],
    constraints: Collection[Constraint],
) -> isl.Set:
    """Return the points that meet all `constraints`. Its parameters are known by position."""
    import islpy as isl

    columns = {name: k for k, name in enumerate([*dimensions, *parameters, _CONSTANT], 1)}
    lines = [f"{len(constraints)} {len(columns) + 1} {len(dimensions)} 0 0 {len(parameters)}"]
    for is_equality, terms in constraints:
        row = ["0" if is_equality else "1", *"0" * len(columns)]
        for name, factor in terms:
            row[columns[name]] = str(factor)
        lines.append(" ".join(row))
    return isl.Set.read_from_str(context, "\n".join(lines) + "\n")
