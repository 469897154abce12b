"""What a compiled function takes and returns, and where each part lies in a call's frame.

The frame is a C struct with a member for each argument, and then one for each result. See
docs/calling-convention.md.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import numpy as np

from enzyme_mlir.caching import cached_property
from enzyme_mlir.errors import Error, Position, counted

WORD = 8
MAX_COPIED_BYTES, LARGE_ALIGNMENT = 64 << 10, 64
"""A larger result is computed in the memory that its caller gets, which has this alignment."""

UNTYPED, FLOAT, BFLOAT = 0, 1 << 8, 2 << 8
"""The code of an element is its size in bytes, plus one of these for a float."""


@cache
def element_code(dtype: np.dtype[np.generic]) -> int:
    """Return what compiled code may access an array as. Bytes and records may hold anything."""
    if dtype.name == "bfloat16":
        return BFLOAT + dtype.itemsize
    if dtype.kind in "fc":
        return FLOAT + dtype.itemsize // (2 if dtype.kind == "c" else 1)
    is_integer = dtype.kind == "b" or (dtype.kind in "iu" and dtype.itemsize > 1)
    return dtype.itemsize if is_integer else UNTYPED


class Kind(Enum):
    SCALAR = auto()
    VECTOR = auto()
    TENSOR = auto()
    MEMREF = auto()
    POINTER = auto()


@dataclass(frozen=True)
class Slot:
    """One argument or result. None marks an extent or stride that is known only at run time."""

    kind: Kind
    text: str
    """Its MLIR type."""
    element: np.dtype[np.generic]
    shape: tuple[int | None, ...] = ()
    strides: tuple[int | None, ...] | None = None
    """In elements, unless the layout is row-major."""
    vector: tuple[int, ...] = ()
    """The shape of each element, if the elements are vectors."""

    @cached_property
    def padded_vector(self) -> tuple[int, ...]:
        """The shape of a vector element in memory, where its rows grow to a power of two."""
        return (*self.vector[:-1], 1 << (self.vector[-1] - 1).bit_length())

    @cached_property
    def dtype(self) -> np.dtype[np.generic]:
        """The type of one element."""
        if not self.vector:
            return self.element
        return np.dtype((np.void, math.prod(self.padded_vector) * self.element.itemsize))

    @cached_property
    def is_plain(self) -> bool:
        """Whether the address alone describes an array."""
        return self.strides is None and None not in self.shape and self.kind is not Kind.POINTER

    @property
    def words(self) -> int:
        """The length of an array's member: its address, then its extents unless it is plain, then
        its strides if it has a layout. A pointer has its size in bytes and its `element_code`."""
        if self.kind is Kind.POINTER:
            return 3
        return 1 + len(self.shape) * (not self.is_plain) + len(self.strides or ())

    @property
    def is_output(self) -> bool:
        """Whether the caller gives a buffer for this result."""
        return self.kind in (Kind.TENSOR, Kind.VECTOR) and self.is_plain

    @property
    def is_descriptor(self) -> bool:
        """Whether this result comes back as an owner, followed by an array's member."""
        return self.kind is not Kind.SCALAR and not self.is_output

    @property
    def is_large(self) -> bool:
        """Whether its type says that it has more than `MAX_COPIED_BYTES`."""
        return math.prod(n or 0 for n in self.shape) * self.dtype.itemsize > MAX_COPIED_BYTES


class Member(NamedTuple):
    slot: Slot
    offset: int
    """In bytes, from the start of the frame."""


class Layout(NamedTuple):
    """That of a frame."""

    arguments: list[Member]
    results: list[Member]
    size: int


@dataclass(frozen=True)
class Signature:
    name: str
    arguments: tuple[Slot, ...]
    results: tuple[Slot, ...]
    position: Position | None

    def __str__(self) -> str:
        arguments, results = (", ".join(x.text for x in s) for s in (self.arguments, self.results))
        arrow = f" -> {results}" if len(self.results) == 1 else f" -> ({results})"
        return f"@{self.name}({arguments}){arrow if self.results else ''}"

    def miscount(self, given: int) -> Error:
        wanted = counted(len(self.arguments), "argument")
        return Error(f"{self} takes {wanted}, but got {given}", self.position)

    def title(self, position: int) -> str:
        """Return what a message calls an argument."""
        return f"argument {position} of @{self.name} ({self.arguments[position].text})"

    def refusal(self, position: int, reason: object) -> Error:
        return Error(f"{self.title(position)} {reason}", self.position)

    @cached_property
    def layout(self) -> Layout:
        members, end, count = list[Member](), 0, len(self.arguments)
        for position, slot in enumerate(self.arguments + self.results):
            size, alignment = slot.element.itemsize, slot.element.alignment
            if slot.kind is not Kind.SCALAR:
                has_owner = position >= count and slot.is_descriptor
                size, alignment = WORD * (has_owner + slot.words), WORD
            members.append(Member(slot, end + -end % alignment))
            end = members[-1].offset + size
        return Layout(members[:count], members[count:], end + -end % WORD)
