"""The way from a module with requests to each machine, pass by pass."""

from __future__ import annotations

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


def to_llvm() -> list[str]:
    return ["enzyme-expand-requests", *TO_LOOPS, "enzyme-convert-to-llvm"]
