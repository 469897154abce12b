"""A contraction as trip counts and strides.

generic (i, p) { y[i] += x[2 * i + p] * w[p] }   =>   y: (1, 0)   x: (2, 1)   w: (0, 1)
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from mlir import ir

from enzyme_mlir.analysis.reductions import Step
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.contractions.kernel_ops import is_number
from enzyme_mlir.codegen.loops.linalg_loops import Access, Ivs, coefficients
from enzyme_mlir.ir import build, types, walk
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.ir.linalg import Generic, Operand

_USUAL_COUNT = 128
_USUAL_TAPS = 4


@dataclass(frozen=True)
class Contraction:
    counts: list[Extent]
    expected: list[int]
    """The trip counts, with a guess for each that is dynamic."""
    guessed: frozenset[int]
    """The loops of those guesses. Another may have a dynamic count too, close to the expected."""
    inputs: Mapping[ir.Value, Access]
    """Each under the argument of the body that stands for its element."""
    output: Access
    body: ir.Block

    @staticmethod
    def of(op: Generic) -> Contraction:
        inputs = {element: Access.of(x) for element, x in used_inputs(op).items()}
        counts = op.trip_counts(build.dim)
        guessed = frozenset(k for k, count in enumerate(counts) if not isinstance(count, int))
        output = Access.of(op.outputs[0])
        return Contraction(counts, expected_counts(op), guessed, inputs, output, op.body)

    @property
    def loops(self) -> list[int]:
        """Those that may run more than once."""
        return [loop for loop, count in enumerate(self.counts) if not is_number(count, 1)]

    @property
    def parallel(self) -> list[int]:
        return [loop for loop in self.loops if self.output.depends_on([loop])]

    @property
    def reductions(self) -> list[int]:
        return [loop for loop in self.loops if not self.output.depends_on([loop])]

    def counts_of(self, loops: Iterable[int]) -> dict[int, Extent]:
        return {loop: self.counts[loop] for loop in loops}

    def at(self, ivs: Ivs) -> Contraction:
        """Build one iteration of these loops."""
        inputs = {element: replace(x, offset=x.index(ivs)) for element, x in self.inputs.items()}
        counts = [1 if loop in ivs else count for loop, count in enumerate(self.counts)]
        output = replace(self.output, offset=self.output.index(ivs))
        return replace(self, counts=counts, inputs=inputs, output=output)

    def lanes(self, register_bits: int) -> int:
        widths = (simd.width(x.memory.type) for x in (*self.inputs.values(), self.output))
        return register_bits // max(widths)


def used_inputs(op: Generic) -> dict[ir.Value, Operand]:
    pairs = zip(op.arguments, op.inputs, strict=False)
    return {element: x for element, x in pairs if walk.is_used(element)}


def expected_counts(op: Generic) -> list[int]:
    """Of the loops in an index such as `i + p`, the inner ones are taken for a filter's taps."""
    guesses = [_USUAL_COUNT] * op.rank
    for operand in op.operands:
        for *factors, _ in coefficients(operand.map):
            for tap in np.flatnonzero(factors)[1:]:
                guesses[tap] = _USUAL_TAPS
    pairs = zip(op.static_trip_counts, guesses, strict=True)
    return [guess if count == types.DYNAMIC else count for count, guess in pairs]


def reorderable_steps(body: ir.Block) -> list[Step]:
    """Return the steps of one kind by which a body takes in terms, if any order of them will do."""
    total, end, steps = body.arguments[len(body.arguments) - 1], walk.terminator(body), list[Step]()
    while (users := walk.users(total)) != [end]:
        step = Step.of(users[0], total) if len(users) == 1 else None
        if step is None or not step.is_reorderable or any(x.kind != step.kind for x in steps):
            return []
        steps.append(step)
        total = step.op.result
    return steps
