"""Makes a tiled kernel of each contraction: a generic on buffers that reduces and reuses an input.

That takes in products of matrices and vectors, convolutions, their adjoints, and any other body in
such loops, as in a table of distances.

    generic (i, j, k) { c[i, j] += a[i, k] * b[k, j] }    =>    call @task(…), which has the tiles

| Module        | Job                                                       |
| `contraction` | The loops, and each operand as a stride for each loop     |
| `scatters`    | Turns `x[i + p] += ...` into a sum over `p`               |
| `tile_plan`   | Chooses the roles of the loops, and the shape of a tile   |
| `tile_body`   | Runs the body on a tile                                   |
| `tiles`       | Builds the loops over blocks and tiles                    |
"""

from __future__ import annotations

import math
from functools import partial

import numpy as np
from mlir import ir

from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.codegen.contractions import scatters, tiles
from enzyme_mlir.codegen.contractions.contraction import Contraction, used_inputs
from enzyme_mlir.codegen.loops.linalg_loops import coefficients, is_vectorizable
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import build, linalg, types, walk
from enzyme_mlir.ir.linalg import Generic

_MIN_POINTS = 4096
_MAX_BODY_OPS = 24
_UNROLLED_STEPS = 4
"""LLVM does better with so few, if each reads another element of some input, as in `A x`."""


def tile_contractions(module: ir.Operation, target: Target) -> None:
    symbols = Symbols(module)
    for op in filter(fits, walk.named(module, linalg.GENERIC)):
        generic, kernel = Generic(op), partial(tiles.build_kernel, op, symbols, target)
        with build.before(op):
            if (windows := scatters.windows_of(generic)) is None:
                kernel(Contraction.of(generic))
            else:
                scatters.build_windows(generic, windows, symbols, target, kernel)
        op.erase()


def fits(op: ir.Operation) -> bool:
    """Whether a `linalg.generic` will be tiled."""
    generic = Generic(op)
    if (
        len(generic.outputs) != 1
        or len(generic.body.operations) > _MAX_BODY_OPS + 1
        or linalg.ivs_read(generic.body)
        or not is_vectorizable(generic)
    ):
        return False
    counts, (output,) = generic.static_trip_counts, generic.outputs
    inputs = used_inputs(generic).values()
    if 0 in counts or (types.DYNAMIC not in counts and math.prod(counts) < _MIN_POINTS):
        return False
    if any(x.value == output.value for x in inputs):
        return False
    loops = [loop for loop, count in enumerate(counts) if count != 1]
    parallel = [loop for loop in loops if output.depends_on(loop)]
    if any(np.count_nonzero([row[k] for k in loops]) > 1 for row in coefficients(output.map)):
        return scatters.windows_of(generic) is not None
    terms = [x for x in inputs if any(x.depends_on(k) for k in loops if k not in parallel)]
    steps = [counts[loop] for loop in loops if loop not in parallel]
    is_short = types.DYNAMIC not in steps and math.prod(steps) <= _UNROLLED_STEPS
    if is_short and any(set(loops) <= set(x.axes) for x in terms):
        return False
    return any(not x.depends_on(loop) for x in terms for loop in parallel)
