"""The problems. One of the suite has four files: MLIR, C++, JAX, and the case with NumPy.

The definitions of llsq, lse, gmm, ba, det and kmeans are those of the GradBench suite.
"""

from benchmarks.problems import (
    ba,
    conv,
    convolutions,
    det,
    gmm,
    heat,
    kmeans,
    llsq,
    lorenz96,
    lse,
    matmul,
    mlp,
)

CASES = {
    case.name: case
    for case in (
        lorenz96.FORWARD,
        lorenz96.REVERSE,
        *(problem.CASE for problem in (heat, mlp, conv, llsq, lse, gmm, ba, det, kmeans)),
    )
}
"""The suite."""

EVERY_CASE = CASES | {
    case.name: case
    for case in (
        lorenz96.BY_HAND,
        *lorenz96.AT_WIDTH.values(),
        matmul.CASE,
        *convolutions.CASES.values(),
    )
}
"""The suite, and the cases that only a target needs."""
