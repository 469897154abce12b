"""The arguments at which a function is checked, and fresh arrays that are laid out like them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from enzyme_mlir.errors import Error
from enzyme_mlir.runtime import arguments
from enzyme_mlir.runtime.arguments import Array, Mismatch, address_of, bounds
from enzyme_mlir.runtime.signature import Kind, Signature, Slot

Arrays = dict[int, Array]
"""Some of the arguments, or something for each of them, by position. A scalar has rank 0."""


def is_inexact(array: Array) -> bool:
    return array.dtype.kind in "fc" or array.dtype.name == "bfloat16"


def precise(array: Array) -> Array:
    """Return `array` in double precision."""
    return np.asarray(array, np.complex128 if array.dtype.kind == "c" else np.float64)


def magnitude(array: Array) -> float:
    """Return the largest finite modulus, or zero if there is none."""
    moduli = np.abs(precise(array))
    return float(np.max(moduli, initial=0, where=np.isfinite(moduli)))


class Point:
    """Values for all arguments. Those in `varied` are differentiated."""

    def __init__(self, signature: Signature, values: Arrays, varied: Collection[int]) -> None:
        self.values = values
        self.varied = sorted(varied)
        kinds = enumerate(slot.kind for slot in signature.arguments)
        self.buffers = [i for i, kind in kinds if kind in (Kind.MEMREF, Kind.POINTER)]
        self.groups = self._groups()
        """The positions, with buffers that share memory together."""
        self.overlaps = len(self.groups) < len(values)

    @staticmethod
    def given(signature: Signature, args: Sequence[Any], const: Collection[int]) -> Point:
        """Return the point that a user describes, or raise if it does not fit the function."""
        if len(args) != len(signature.arguments):
            raise signature.miscount(len(args))
        for position in const:
            if position not in range(len(args)):
                problem = f"const has {position!r}, but {signature} has no such argument"
                raise Error(problem, signature.position)
        values = {}
        for position, slot in enumerate(signature.arguments):
            try:
                values[position] = _as_array(args[position], slot)
            except Mismatch as mismatch:
                raise signature.refusal(position, mismatch) from None
        varied = [i for i, value in values.items() if is_inexact(value) and i not in const]
        point = Point(signature, values, varied)
        for group in point.groups:
            if len({(position in varied, values[position].dtype) for position in group}) > 1:
                which = " and ".join(map(str, group))
                problem = f"arguments {which} overlap, so must be alike in type and in const"
                raise Error(problem, signature.position)
        return point

    def _groups(self) -> list[list[int]]:
        groups = [[position] for position in self.values if position not in self.buffers]
        shared: list[list[int]] = []
        for position in self.buffers:
            value = self.values[position]
            met = [g for g in shared if any(np.shares_memory(value, self.values[i]) for i in g)]
            shared = [group for group in shared if group not in met]
            shared.append(sorted([position, *(i for group in met for i in group)]))
        return sorted(groups + shared)

    def place(self, contents: Mapping[int, Any], lanes: int | None = None) -> Arrays:
        """Return new arrays that hold `contents`, with the types, strides and overlaps of ours."""
        placed: Arrays = {}
        for group in self.groups:
            if group[0] in contents:
                placed.update(zip(group, self._allocate(group, lanes), strict=True))
        for position, array in placed.items():
            array[...] = contents[position]
        return dict(sorted(placed.items()))

    def stack(self, lanes: Sequence[Arrays]) -> Arrays:
        return self.place({i: np.stack([lane[i] for lane in lanes]) for i in lanes[0]}, len(lanes))

    def _allocate(self, group: list[int], lanes: int | None) -> list[Array]:
        arrays = [self.values[position] for position in group]
        leading = () if lanes is None else (lanes,)
        if group[0] not in self.buffers or not arrays[0].size:
            return [np.empty((*leading, *x.shape), x.dtype) for x in arrays]
        lows, highs = zip(*map(bounds, arrays), strict=True)
        block = np.zeros((*leading, max(highs) - min(lows)), np.uint8)

        def view(x: Array) -> Array:
            offset, strides = address_of(x) - min(lows), (*block.strides[:-1], *x.strides)
            return np.ndarray((*leading, *x.shape), x.dtype, block, offset, strides)

        return list(map(view, arrays))

    def counted(self, position: int) -> Array:
        """Return which elements a sum over all arguments takes, so as to take no element twice."""
        (group,) = (group for group in self.groups if position in group)
        value = self.values[position]
        if position not in self.buffers or (len(group) == 1 and value.flags.forc):
            return np.ones(value.shape, bool)
        elements = [_addresses(self.values[i]).ravel() for i in group if i <= position]
        is_first = np.zeros(sum(map(len, elements)), bool)
        is_first[np.unique(np.concatenate(elements), return_index=True)[1]] = True
        return is_first[len(is_first) - value.size :].reshape(value.shape)


def _addresses(array: Array) -> Array:
    offsets = np.tensordot(array.strides, np.indices(array.shape), 1) if array.ndim else 0
    return np.asarray(address_of(array) + offsets, np.int64)


def _as_array(value: object, slot: Slot) -> Array:
    if slot.kind is Kind.SCALAR:
        return arguments.as_scalar(value, slot.element)
    if slot.vector:
        arguments.stage_vectors(value, slot)
        return arguments.as_array(value, slot)
    return arguments.array_checker(slot)(value)
