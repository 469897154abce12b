"""Times the transforms of `enzyme_mlir.jax` beside JAX's own, both under `jax.jit`."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Sequence
from typing import Any

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads spin, which counts as processor time.
os.environ.setdefault(
    "PJRT_NPROC", "8"
)  # XLA hangs if all its threads are in batched LAPACK calls.

import jax
import numpy as np

import enzyme_mlir.jax
from benchmarks.xla_path import networks, numerics
from benchmarks.xla_path.program import TRANSFORMS, Program

PROGRAMS = {x.__name__: x for x in (*networks.PROGRAMS, *numerics.PROGRAMS)}
COLUMNS = "Program", "Transform", "JAX, ms", "Ours, ms", "Ratio", "Scratch", "Compile, s"
ROUNDS = 9
TOLERANCE = 2e-2
"""Of the largest element of a result. It must allow for `bf16`."""


def compiled(api: Any, program: Program, transform: str) -> tuple[Any, float]:
    """Return the executable, and the processor time of tracing, transforming and compiling."""
    jax.clear_caches()
    start = time.process_time()
    lowered = jax.jit(TRANSFORMS[transform](api, program.function)).lower(*program.arguments)
    return lowered.compile(), time.process_time() - start


def check(runs: Sequence[Any], arguments: Sequence[Any]) -> None:
    for want, got in zip(*(jax.tree.leaves(run(*arguments)) for run in runs), strict=True):
        np.testing.assert_allclose(got, want, 0, TOLERANCE * np.abs(want).max(), equal_nan=False)


def milliseconds(runs: Sequence[Any], arguments: Sequence[Any], seconds: float) -> Any:
    """Return the median processor time of each, which other work disturbs the least."""

    def mean_time(run: Any) -> float:
        start, calls = time.process_time(), 0
        while (spent := time.process_time() - start) < seconds / ROUNDS:
            jax.block_until_ready(run(*arguments))
            calls += 1
        return 1000 * spent / calls

    return np.median([list(map(mean_time, runs)) for _ in range(ROUNDS)], 0)


def measure(program: Program, transform: str, seconds: float) -> list[str]:
    arguments = jax.device_put(program.arguments)
    pairs = (compiled(api, program, transform) for api in (jax, enzyme_mlir.jax))
    runs, waits = zip(*pairs, strict=True)
    check(runs, arguments)
    theirs, ours = milliseconds(runs, arguments, seconds)
    scratch = [run.memory_analysis().temp_size_in_bytes for run in runs]
    ratios = [f"{x:.2f}" for x in (ours / theirs, scratch[1] / scratch[0])]
    return [f"{theirs:.3g}", f"{ours:.3g}", *ratios, " / ".join(f"{x:.1f}" for x in waits)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.xla_path", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PROGRAM", help="by default, all")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each side of each row")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in PROGRAMS]:
        parser.error(f"no program {unknown[0]}; there are {', '.join(PROGRAMS)}")
    print("Ratios are ours over JAX's. Compile times are JAX's / ours.\n")
    print("|", " | ".join(COLUMNS), "|\n| --- | --- |" + " ---: |" * (len(COLUMNS) - 2))
    for name in options.names or PROGRAMS:
        program = PROGRAMS[name]()
        for transform in program.transforms:
            cells = name, transform, *measure(program, transform, options.seconds)
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
