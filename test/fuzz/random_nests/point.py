"""The arguments of one call, and what the program makes of them in Python.

Arrays are views of flat blocks of memory, so that they can overlap. Whole blocks are compared,
with their margins and the gaps between rows.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from random_nests import to_python
from random_nests.tree import Affine

_TAME = 1e3
"""Beyond this, a result or a derivative is too ill-conditioned to be compared."""


def _strides(layout, shape, rng):
    order = rng.permutation(len(shape)) if layout == "strided" else range(len(shape))
    strides, step = [0] * len(shape), int(rng.integers(1, 3)) if layout == "strided" else 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(1, shape[axis] + int(rng.integers(4)) * (layout in ("padded", "strided")))
    return strides, step


class Point:
    def __init__(self, arrays, sizes, together, margin, rng):
        """The arrays in `together` share a block, and each of the others has its own."""
        self.sizes, self.together, self.rng = sizes, together, rng
        self.block_of = {x: together[0] if x in together else x for x in arrays}
        self.shapes = {x: x.shape(sizes) for x in arrays}
        self.offsets, self.strides, self.lengths = {}, {}, {}
        for array, block in self.block_of.items():
            strides, length = _strides(array.layout, self.shapes[array], rng)
            shifts = [0, 0, 1, 3, strides[0], rng.integers(length), length - 1, length]
            offset = margin + int(rng.choice(shifts)) * (array in together and rng.random() < 0.6)
            self.offsets[array], self.strides[array] = offset, strides
            self.lengths[block] = max(self.lengths.get(block, 0), offset + length + margin)

    def __str__(self):
        offsets = {x.name: self.offsets[x] for x in self.together}
        return f"at {self.sizes}" + f", in one block at the offsets {offsets}" * bool(offsets)

    def view(self, array, blocks, is_flat=False):
        """Return an array within `blocks`, which may have lanes in front."""
        block = blocks[self.block_of[array]]
        shape, strides = self.shapes[array], self.strides[array]
        if is_flat:
            shape, strides = [math.prod(shape)], [1]
        strides = [*block.strides[:-1], *(x * block.strides[-1] for x in strides)]
        return as_strided(block[..., self.offsets[array] :], [*block.shape[:-1], *shape], strides)

    def _fill(self, amplitude, dtype):
        rng, blocks = self.rng, {}
        for x, length in self.lengths.items():
            if x.limit is None:
                blocks[x] = rng.uniform(-amplitude, amplitude, length).astype(dtype)
            else:
                blocks[x] = rng.integers(x.limit.at(self.sizes) + 1, size=length, dtype=np.int32)
                if rng.random() < 0.5:
                    blocks[x].sort()
        for x in self.block_of:
            if x.is_dominant:
                corner = tuple(slice(shift.at(self.sizes), None) for shift in x.origin)
                np.fill_diagonal(self.view(x, blocks)[corner], rng.uniform(2, 3, 7))
        return blocks

    def _place(self, element):
        strides = self.strides[element.array]
        terms = (x * stride for x, stride in zip(element.subscripts, strides, strict=True))
        index = sum(terms, Affine.of(self.offsets[element.array]))
        return f"{self.block_of[element.array].name}[{index.spell()}]"

    def evaluate(self, statements, dtype, is_alpha_active):
        """Choose inputs and a direction, and run. Return whether any were tame enough."""
        rng, names = self.rng, [*self.sizes, "alpha", *(x.name for x in self.lengths)]
        body = [*to_python.lines(statements, self._place), "return total"]
        scope = dict(to_python.FUNCTIONS)
        exec("\n  ".join([f"def f({', '.join(names)}):", *body]), scope)
        for attempt in range(3):
            self.inputs = self._fill((2 + max(self.sizes.values())) ** -0.5 / 8**attempt, dtype)
            reals = [x for x in self.lengths if x.limit is None]
            self.direction = {x: rng.uniform(-1, 1, self.lengths[x]) * x.is_active for x in reals}
            self.alpha = float(dtype(rng.uniform(0.4, 0.9)))
            moved = {x: self.inputs[x] + 1j * to_python.STEP * self.direction[x] for x in reals}
            lists = {x: block.tolist() for x, block in (self.inputs | moved).items()}
            alpha = complex(self.alpha, to_python.STEP * is_alpha_active)
            try:
                total = complex(scope["f"](*self.sizes.values(), alpha, *lists.values()))
            except (ArithmeticError, ValueError):
                continue
            ends = {x: np.array(lists[x], complex) for x in reals}
            with np.errstate(all="ignore"):
                self.outputs = {x: end.real for x, end in ends.items()}
                self.tangents = {x: end.imag / to_python.STEP for x, end in ends.items()}
            self.total, self.total_tangent = total.real, total.imag / to_python.STEP
            results = [*self.outputs.values(), *self.tangents.values()]
            # A long sum may be large, but in f32 it is then inaccurate.
            leeway = 1 if dtype is np.float32 else 1e4
            totals = np.array([self.total, self.total_tangent]) / leeway
            if all(np.all(abs(x) < _TAME) for x in [*results, totals]):
                return True
        return False
