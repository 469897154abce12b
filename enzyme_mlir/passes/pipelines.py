"""The way from a module with requests to each machine, pass by pass."""

from __future__ import annotations

PREPARE = ["enzyme-keep-truncations", "outline-enzyme-regions"]
"""Comes before any check or expansion."""

CHECK_BOUNDS = ["enzyme-check-bounds", "enzyme-drop-alignment"]

EXPAND_FOR_TARGET = [
    "enzyme-schedule-batches",
    "enzyme-expand-requests{final}",
    "enzyme-shorten-guards",
]
"""Leaves the new functions marked, for the passes up to `enzyme-drop-generated-marks`."""

TIDY_DERIVATIVES = [
    "enzyme-skip-idle-loops",
    "enzyme-reorder-accumulations",
    "enzyme-restore-parallel-loops",
]

TO_LOOPS = [
    "enzyme-refuse-for-cpu",
    "enzyme-parallelize-batches",
    "enzyme-merge-stacks",
    "enzyme-segment-stacks",
    "enzyme-legalize",
    "enzyme-parallelize-outer-loops",
    "enzyme-hoist-buffers",
    "enzyme-make-tasks",
    "enzyme-tensors-to-vectors",
    "enzyme-bufferize",
    "scf-forall-to-for",
    "canonicalize",
    "convert-vector-to-scf{full-unroll}",
    "enzyme-unroll-wide-loops",
    "enzyme-schedule-linalg",
    "enzyme-place-buffers",
    "enzyme-inline-base-cases",
    "convert-linalg-to-loops",
    "enzyme-lower-complex",
    "enzyme-vectorize-short-loops",
    "enzyme-strip-mine-lanes",
    "enzyme-lower-math",
]


def to_stock() -> list[str]:
    return [
        *PREPARE,
        "enzyme-expand-requests",
        *TIDY_DERIVATIVES,
        "enzyme-lower-to-stock",
        "enzyme-place-allocas",
        "enzyme-drop-generated-marks",
    ]


def expand_for_cpu(check_bounds: bool = False) -> list[str]:
    return [
        *PREPARE,
        *(CHECK_BOUNDS if check_bounds else []),
        *EXPAND_FOR_TARGET,
        *TIDY_DERIVATIVES,
        "enzyme-drop-generated-marks",
    ]


def to_llvm() -> list[str]:
    return [*expand_for_cpu(), *TO_LOOPS, "enzyme-convert-to-llvm"]
