"""The families of linear ops, in any dialect. The tangent of such an op is the op again."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.autodiff.algebra import zero_like
from enzyme_mlir.autodiff.differentiator import Differentiator
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.ir import build, types, walk
from enzyme_mlir.ir.buffers import Slice

Transpose = Callable[[ir.Operation, ir.Value, int], ir.Value]
"""Takes an op, the adjoint of its result and a position, and gives the adjoint of that operand."""


def add_transposes(transpose: Transpose, r: Reverse, op: ir.Operation) -> None:
    seed = r.take_dense(op.result)
    for position, operand in enumerate(op.operands):
        if r.is_active(operand) and 0 not in types.shape(operand.type) + types.shape(seed.type):
            r.add(operand, transpose(op, seed, position))


def linear(*names: str) -> Callable[[Transpose], Transpose]:
    """Give both rules to linear ops, from their transpose."""

    def register(transpose: Transpose) -> Transpose:
        Forward.rules(*names)(Forward.linear)
        Reverse.rules(*names)(partial(add_transposes, transpose))
        return transpose

    return register


class _Accessors(NamedTuple):
    """An op that extracts a part of a value, and the one that inserts a part at the same place."""

    extract: str
    insert: str
    whole: int = 1
    """Which of the first two operands of `insert` is the whole. The other is the part."""

    def forward(self, f: Forward, op: ir.Operation) -> None:
        _refuse_pointers(f, op)
        f.linear(op, [0] if op.name == self.extract else [0, 1])

    def reverse_extract(self, r: Reverse, op: ir.Operation) -> None:
        """Update one part of the adjoint so far, which bufferization can do in place."""
        _refuse_pointers(r, op)
        whole, seed = op.operands[0], r.take_dense(op.result)
        if (total := r.take(whole)) is not None:
            seed = r.algebra.plus(self._at(op, self.extract, [total], seed.type), seed)
        r.add(whole, self._inserted(op, seed, zero_like(whole) if total is None else total))

    def reverse_insert(self, r: Reverse, op: ir.Operation) -> None:
        _refuse_pointers(r, op)
        whole, part = op.operands[self.whole], op.operands[1 - self.whole]
        seed = r.take_dense(op.result)
        r.add(part, share := self._at(op, self.extract, [seed], part.type))
        if r.is_active(whole):
            r.add(whole, self._inserted(op, zero_like(share), seed))

    def _inserted(self, op: ir.Operation, part: ir.Value, whole: ir.Value) -> ir.Value:
        return self._at(op, self.insert, [part, whole] if self.whole else [whole, part], whole.type)

    def _at(self, op: ir.Operation, name: str, data: list[ir.Value], type_: ir.Type) -> ir.Value:
        """Build the op `name` on `data`, at the place that `op` accesses."""
        if name.endswith("_slice"):
            return Slice.of(op).apply(name, data, type_)
        indices = list(op.operands)[1 if op.name == self.extract else 2 :]
        return build.value(name, data + indices, type_, walk.attributes(op))


def _refuse_pointers(driver: Differentiator, op: ir.Operation) -> None:
    """Aliasing does not follow a pointer through an aggregate."""
    kinds = types.members(op.operands[0].type)
    while kinds:
        kind = kinds.pop()
        if types.is_pointer(types.element_or_self(kind)):
            problem = f"cannot differentiate '{op.name}' on a value that holds pointers"
            raise driver.refusal(op, problem)
        kinds += dict.fromkeys(types.members(kind))


for _pair in (
    _Accessors("tensor.extract", "tensor.insert"),
    _Accessors("tensor.extract_slice", "tensor.insert_slice"),
    _Accessors("vector.extract", "vector.insert"),
    _Accessors("llvm.extractvalue", "llvm.insertvalue", whole=0),
):
    Forward.rules(_pair.extract, _pair.insert)(_pair.forward)
    Reverse.rules[_pair.extract] = _pair.reverse_extract
    Reverse.rules[_pair.insert] = _pair.reverse_insert
