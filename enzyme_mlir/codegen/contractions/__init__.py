"""Makes a tiled kernel of each contraction: a generic on buffers that reduces and reuses an input.

That takes in products of matrices and vectors, convolutions, their adjoints, and any other body in
such loops, as in a table of distances.

    generic (i, j, k) { c[i, j] += a[i, k] * b[k, j] }    =>    call @task(…), which has the tiles

| Module        | Job                                                       |
| `contraction` | The loops, and each operand as a stride for each loop     |
| `kernel_ops`  | Arithmetic on extents, loops, and masked loads and stores |
| `scatters`    | Turns `x[i + p] += ...` into a sum over `p`               |
| `tile_plan`   | Chooses the roles of the loops, and the shape of a tile   |
| `tile_body`   | Runs the body on a tile                                   |
| `tiles`       | Builds the loops over blocks and tiles                    |
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from mlir import ir

from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.joins import LOOPS
from enzyme_mlir.codegen.contractions import scatters, tiles
from enzyme_mlir.codegen.contractions.contraction import Contraction, used_inputs
from enzyme_mlir.codegen.contractions.kernel_ops import each_point, fold_points
from enzyme_mlir.codegen.loops.linalg_loops import Ivs, coefficients, is_vectorizable
from enzyme_mlir.codegen.parallel.tasks import VERSIONED
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import build, linalg, rewrite, types, walk
from enzyme_mlir.ir.linalg import Generic

_MIN_POINTS = 4096
_MIN_DYNAMIC_POINTS = 128
"""Loops that cannot be unrolled are the faster only for so few."""
_MAX_BODY_OPS = 24
_SMALL_TABLE = 4096
_UNROLLED_STEPS = 4
"""LLVM does better with so few, if each reads another element of some input, as in `A x`."""


def tile_contractions(module: ir.Operation, target: Target) -> None:
    symbols = Symbols(module)
    for generic in filter(_can_tile, map(Generic, walk.named(module, linalg.GENERIC))):
        kernel = partial(tiles.build_kernel, generic.op, symbols, target)
        with build.before(generic.op):
            if windows := scatters.windows_of(generic):
                scatters.build_windows(generic, windows, symbols, target, kernel)
            elif _reuses_a_term(generic):
                _build_reductions(generic, kernel)
            else:
                continue
        generic.op.erase()


def _can_tile(op: Generic) -> bool:
    """Whether a short body, which vectors can run, updates one buffer in loops of some length."""
    counts = op.static_trip_counts
    is_long = types.DYNAMIC in counts or math.prod(counts) >= _MIN_POINTS
    if len(op.outputs) != 1 or 0 in counts or not is_long:
        return False
    output = op.outputs[0].value
    return (
        len(op.body.operations) <= _MAX_BODY_OPS + 1
        and not linalg.ivs_read(op.body)
        and is_vectorizable(op)
        and 0 not in types.layout(output.type).strides
        and all(x.value != output for x in used_inputs(op).values())
    )


def _reuses_a_term(op: Generic) -> bool:
    """Whether each element of the output is a reduction, and some share what an input gives it."""
    counts, (output,) = op.static_trip_counts, op.outputs
    loops = [loop for loop, count in enumerate(counts) if count != 1]
    if any(np.count_nonzero([row[k] for k in loops]) > 1 for row in coefficients(output.map)):
        return False
    parallel, reductions = [k for k in loops if output.depends_on(k)], _reductions(op)
    terms = [x for x in used_inputs(op).values() if any(map(x.depends_on, reductions))]
    is_streamed = any(x.axes.keys() >= set(loops) for x in terms)
    if is_streamed and _has_at_most(op, reductions, _UNROLLED_STEPS):
        return False
    return any(not x.depends_on(loop) for x in terms for loop in parallel)


def _build_reductions(op: Generic, kernel: Callable[[Contraction], None]) -> None:
    """In a loop, the start of a kernel would show if the op is tiny, so that case stays plain."""
    whole, passes = Contraction.of(op), _passes(op)

    def tiled() -> list[ir.Value]:
        each_point(whole.counts_of(passes), lambda at: kernel(whole.at(at)))
        return []

    least = math.prod(x for x in whole.counts if isinstance(x, int))
    is_repeated = any(x.name in LOOPS for x in walk.ancestors(op.op))
    if is_repeated and least < _MIN_DYNAMIC_POINTS and VERSIONED not in op.op.attributes:
        is_large = build.cmpi("uge", build.product(whole.counts), _MIN_DYNAMIC_POINTS)
        build.if_else(is_large, tiled, partial(_build_plain_loops, whole))
    else:
        tiled()


def _build_plain_loops(op: Contraction) -> list[ir.Value]:
    def step(at: Ivs, totals: list[ir.Value]) -> list[ir.Value]:
        elements = [op.inputs[x].load(at) if x in op.inputs else x for x in op.body.arguments]
        return rewrite.clone_block(op.body, elements[:-1] + totals)

    def element(at: Ivs) -> None:
        (total,) = fold_points(op.counts_of(op.reductions), [op.output.load(at)], step, at)
        op.output.store(total, at)

    each_point(op.counts_of(op.parallel), element)
    return []


def _passes(op: Generic) -> list[int]:
    """Return the outer reductions that are to be passes over the output.

    A kernel has a table of its steps. That must not outgrow the inputs, as one of all the pairs
    from two arrays would.
    """
    outer, inner = list[int](), _reductions(op)
    while inner[1:] and not _has_at_most(op, inner, _SMALL_TABLE):
        if any(x.axes.keys() >= set(inner) for x in op.inputs):
            break
        outer.append(inner.pop(0))
    return outer


def _reductions(op: Generic) -> list[int]:
    counts = enumerate(op.static_trip_counts)
    return [loop for loop, count in counts if count != 1 and not op.outputs[0].depends_on(loop)]


def _has_at_most(op: Generic, loops: list[int], points: int) -> bool:
    counts = [op.static_trip_counts[loop] for loop in loops]
    return types.DYNAMIC not in counts and math.prod(counts) <= points
