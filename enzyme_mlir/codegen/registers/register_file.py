"""Which vectors stand for tensors while a function is converted, and moves between the two."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.simd import Elements
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.codegen.tensors.to_linalg import TENSORS
from enzyme_mlir.ir import build, linalg, types


class RegisterFile:
    """Each move is built once, right after the definition of the value that it moves."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._tensor_types: dict[ir.Value, ir.Type] = {}
        self._twins: dict[ir.Value, ir.Value] = {}
        self._elements: dict[ir.Value, Elements] = {}

    def hold(self, vector: ir.Value, tensor_type: ir.Type) -> None:
        self._tensor_types[vector] = tensor_type

    def holds(self, value: ir.Value) -> bool:
        return value in self._tensor_types

    def fits(self, value: ir.Value) -> bool:
        """Whether `value` is a small tensor, be it in a register yet or not."""
        return self.holds(value) or (types.is_tensor(value.type) and simd.fits(value.type))

    def fits_all(self, op: ir.Operation) -> bool:
        """Whether `op` takes or gives tensors, and only small ones."""
        values = (*op.operands, *op.results)
        tensors = [x for x in values if self.holds(x) or isinstance(x.type, TENSORS)]
        return bool(tensors) and all(map(self.fits, tensors))

    def shape(self, value: ir.Value) -> list[int]:
        """Return the shape that `value` had before the conversion."""
        return types.shape(self._tensor_types.get(value, value.type))

    def vector(self, value: ir.Value) -> ir.Value:
        return value if self.holds(value) else self._twin(value, _to_vector)

    def tensor(self, vector: ir.Value) -> ir.Value:
        return self._twin(vector, lambda _: _to_tensor(vector, self.shape(vector)))

    def memory(self, buffer: ir.Value) -> Elements:
        if buffer not in self._elements:
            with build.after_definition(buffer):
                self._elements[buffer] = Elements.of(buffer)
        return self._elements[buffer]

    def spilled(self, value: ir.Value) -> Elements:
        """Return a copy of a small tensor on the stack, for reading at run-time positions."""
        vector = self.vector(value)
        if vector not in self._elements:
            with build.after_definition(vector):
                slot = Elements.on_stack(self.shape(value), types.element_or_self(vector.type))
                slot.store(vector)
            self._elements[vector] = slot
        return self._elements[vector]

    def _twin(self, value: ir.Value, move: Callable[[ir.Value], ir.Value]) -> ir.Value:
        if value not in self._twins:
            with build.after_definition(value):
                self._twins[value] = move(value)
        return self._twins[value]


Rule = Callable[[ir.Operation, RegisterFile], Sequence[ir.Value] | None]
"""Builds the results of an op, with a new vector for each tensor, or declines with None."""


def _transfer(rank: int, *segments: int) -> dict[str, ir.Attribute]:
    """Return the attributes that transfer a whole tensor with its dimensions reversed."""
    return {
        "permutation_map": ir.AffineMapAttr.get(linalg.projection(rank, range(rank)[::-1])),
        "in_bounds": ir.ArrayAttr.get([ir.BoolAttr.get(True)] * rank),
        **build.segment_sizes(*segments),
    }


def _to_vector(tensor: ir.Value) -> ir.Value:
    extents, element = types.shape(tensor.type), types.element(tensor.type)
    if not extents:
        return simd.splat(build.value("tensor.extract", [tensor], element), 1)
    rank = len(extents)
    operands = [tensor, *[build.index(0)] * rank, build.constant(0, element)]
    block_type = ir.VectorType.get(extents[::-1], element)
    block = build.value(
        "vector.transfer_read", operands, block_type, _transfer(rank, 1, rank, 1, 0)
    )
    return build.value("vector.shape_cast", [block], simd.register_type(extents, element))


def _to_tensor(vector: ir.Value, extents: Sequence[int]) -> ir.Value:
    element, rank = types.element_or_self(vector.type), len(extents)
    if not extents:
        return build.value(
            "tensor.from_elements", [simd.element(vector, 0)], types.tensor([], element)
        )
    block = build.value("vector.shape_cast", [vector], ir.VectorType.get(extents[::-1], element))
    empty = build.empty(extents, element)
    operands = [block, empty, *[build.index(0)] * rank]
    return build.value(
        "vector.transfer_write", operands, empty.type, _transfer(rank, 1, 1, rank, 0)
    )
