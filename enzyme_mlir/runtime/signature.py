"""What a compiled function takes and returns, and where each part lies in a call's frame.

A frame is one block of bytes. It holds the descriptors of the buffers that the entry returns, then
the scalar results, then the arguments, then the arrays that receive small static tensors.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

import numpy as np

from enzyme_mlir.caching import cached_property
from enzyme_mlir.errors import Position

WORD = 8
SCALAR_BYTES = 16
MAX_COPIED_BYTES = 64 << 10
"""A larger result stays in the memory where the call computed it."""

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
    def argument_bytes(self) -> int:
        """A scalar itself, or an address and perhaps the extents and the strides in bytes.

        The address for a pointer is followed by its array's size in bytes and `element_code`.
        """
        if self.kind is Kind.POINTER:
            return 3 * WORD
        if self.kind is Kind.SCALAR:
            return SCALAR_BYTES
        return WORD * (1 if self.is_plain else 1 + 2 * len(self.shape))

    @property
    def is_scalar_result(self) -> bool:
        return self.kind is Kind.SCALAR

    @property
    def is_output(self) -> bool:
        """Whether the caller allocates this result before the call."""
        size = math.prod(extent or 0 for extent in self.shape) * self.element.itemsize
        is_static = self.kind is Kind.TENSOR and self.is_plain and not self.vector
        return is_static and size <= MAX_COPIED_BYTES

    @property
    def descriptor_bytes(self) -> int:
        return WORD * (3 + 2 * len(self.shape))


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

    @cached_property
    def returned(self) -> list[Slot]:
        """The results that come back as descriptors."""
        return [slot for slot in self.results if not (slot.is_scalar_result or slot.is_output)]

    @cached_property
    def outputs(self) -> list[Slot]:
        return [slot for slot in self.results if slot.is_output]

    @cached_property
    def scalars_offset(self) -> int:
        descriptors = sum(slot.descriptor_bytes for slot in self.returned)
        return descriptors + -descriptors % SCALAR_BYTES

    @cached_property
    def arguments_offset(self) -> int:
        scalars = sum(slot.is_scalar_result for slot in self.results)
        return self.scalars_offset + SCALAR_BYTES * scalars
