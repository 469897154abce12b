"""The linear ops of `vector`: those that move elements, and sums. The others expand to these."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from mlir import ir

from enzyme_mlir.autodiff.algebra import Algebra, zero_like
from enzyme_mlir.autodiff.differentiator import Differentiator
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.ir import vectors, walk
from enzyme_mlir.ir.vectors import Picks


def _numbers(op: ir.Operation, name: str) -> list[int]:
    return [ir.IntegerAttr(number).value for number in ir.ArrayAttr(op.attributes[name])]


def _window(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))


def _insert_slice(op: ir.Operation, part: Picks, whole: Picks) -> Picks:
    result, sizes = whole.copy(), [1] * (whole.ndim - part.ndim) + list(part.shape)
    result[_window(_numbers(op, "offsets"), sizes)] = part
    return result


def _shuffle(op: ir.Operation, first: Picks, second: Picks) -> Picks:
    """A mask entry of -1 gives poison, so it picks a row that belongs to no operand."""
    rows = np.concatenate([np.atleast_1d(first), np.atleast_1d(second)])
    return np.concatenate([rows, np.full_like(rows[:1], -1)])[walk.integers(op, "mask")]


_MOVES: dict[str, Callable[..., Picks]] = {
    "vector.broadcast": lambda op, x: np.broadcast_to(x, vectors.shape(op.result.type)),
    "vector.deinterleave": lambda op, x: np.stack([x[..., ::2], x[..., 1::2]]),
    "vector.extract_strided_slice": lambda op, x: x[
        _window(_numbers(op, "offsets"), _numbers(op, "sizes"))
    ],
    "vector.insert_strided_slice": _insert_slice,
    "vector.interleave": lambda op, x, y: np.stack([x, y], axis=-1),
    "vector.shape_cast": lambda op, x: x,
    "vector.shuffle": _shuffle,
    "vector.transpose": lambda op, x: x.transpose(walk.integers(op, "permutation")),
}
"""Each op as a function of arrays. Flattened, it gives the elements of its results in turn."""


def _require_linear(driver: Differentiator, op: ir.Operation) -> None:
    if op.name == "vector.reduction" and vectors.kind_of(op) != "add":
        raise driver.refusal(
            op, "cannot differentiate this kind of 'vector.reduction' on this type"
        )


@Forward.rules(*_MOVES, "vector.from_elements", "vector.to_elements", "vector.reduction")
def _linear_forward(f: Forward, op: ir.Operation) -> None:
    _require_linear(f, op)
    f.linear(op, range(len(op.operands)))


@Reverse.rules(*_MOVES)
def _move_reverse(r: Reverse, op: ir.Operation) -> None:
    """Run the op on the numbers of its operands' elements, to see where each one went."""
    if vectors.is_scalable(op):
        raise r.refusal(op, f"no reverse rule for '{op.name}' on a scalable vector")
    numbered, start = [], 0
    for operand in op.operands:
        numbered.append(vectors.numbering(operand.type, start))
        start += vectors.size(operand.type)
    origins = _MOVES[op.name](op, *numbered).reshape(len(op.results), -1)
    for result, origin in zip(op.results, origins, strict=True):
        if (seed := r.take(result)) is not None:
            for operand, numbers in zip(op.operands, numbered, strict=True):
                if r.is_active(operand):
                    r.add(operand, _collect(r.algebra, seed, origin - numbers.min(), operand.type))


def _collect(algebra: Algebra, seed: ir.Value, origins: Picks, type_: ir.Type) -> ir.Value | None:
    """Return the `type_` whose element `i` sums the elements of `seed` with origin `i`."""
    count = vectors.size(type_)
    copies: list[list[int]] = [[] for _ in range(count)]
    for position, origin in enumerate(origins.tolist()):
        if 0 <= origin < count:
            copies[origin].append(position)
    depth = max(map(len, copies))
    if depth == 0:
        return None
    table = np.array([found + [len(origins)] * (depth - len(found)) for found in copies])
    seed = vectors.flatten(seed)
    zero = zero_like(seed)
    if count == 1 and depth > 1:
        total = vectors.reduce("add", vectors.pick(seed, table), flags=algebra.relaxed)
    else:
        total, *others = (vectors.pick(seed, column, zero) for column in table.T)
        for term in others:
            total = algebra.plus(total, term)
    return vectors.reshape(total, type_)


@Reverse.rules("vector.from_elements")
def _from_elements_reverse(r: Reverse, op: ir.Operation) -> None:
    r.add_all(list(op.operands), vectors.elements(r.take_dense(op.result)))


@Reverse.rules("vector.to_elements")
def _to_elements_reverse(r: Reverse, op: ir.Operation) -> None:
    source = op.operands[0]
    r.add(source, vectors.from_elements(list(map(r.take_dense, op.results)), source.type))


@Reverse.rules("vector.reduction")
def _sum_reverse(r: Reverse, op: ir.Operation) -> None:
    _require_linear(r, op)
    seed = r.take_dense(op.result)
    r.add_all(list(op.operands), [vectors.broadcast(seed, x.type) for x in op.operands])
