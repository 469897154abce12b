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

FUSE = ["enzyme-elementwise-to-linalg", "enzyme-fuse-producers"]
BUFFERIZE = ["enzyme-compute-in-place", "enzyme-bufferize", "enzyme-deallocate"]

TO_LOOPS = [
    "enzyme-parallelize-batches",
    "enzyme-merge-stacks",
    "enzyme-segment-stacks",
    "enzyme-legalize",
    "enzyme-parallelize-outer-loops",
    "enzyme-hoist-buffers",
    "enzyme-make-tasks",
    "enzyme-tensors-to-vectors",
    *FUSE,
    "enzyme-fuse-runs",
    "enzyme-share-terms",
    "enzyme-overwrite-dead-inputs",
    *BUFFERIZE,
    "scf-forall-to-for",
    "canonicalize",
    "convert-vector-to-scf{full-unroll}",
    "enzyme-unroll-wide-loops",
    "enzyme-lower-transfers",
    "enzyme-make-linalg-tasks",
    "enzyme-tile-linalg",
    "enzyme-interchange-linalg",
    "enzyme-vectorize-reductions",
    "enzyme-make-tasks",
    "enzyme-place-buffers",
    "enzyme-inline-base-cases",
    "convert-linalg-to-loops",
    "enzyme-lower-complex",
    "enzyme-vectorize-short-loops",
    "enzyme-strip-mine-lanes",
    "enzyme-lower-math",
    "enzyme-call-math-functions",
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


def _if(condition: bool, *passes: str) -> tuple[str, ...]:
    return passes if condition else ()


def expand_for_cpu(
    hosted: bool = False, check_bounds: bool = False, overlapping: bool = False
) -> list[str]:
    return [
        *_if(hosted, f"enzyme-mark-entries{{overlapping={overlapping}}}"),
        *PREPARE,
        *_if(hosted, f"enzyme-check-overlaps{{overlapping={overlapping}}}"),
        *_if(check_bounds, *CHECK_BOUNDS),
        *EXPAND_FOR_TARGET,
        *TIDY_DERIVATIVES,
        "enzyme-drop-generated-marks",
    ]


def to_llvm(
    hosted: bool = False, check_bounds: bool = False, overlapping: bool = False
) -> list[str]:
    return [
        "enzyme-note-source-loops",
        *expand_for_cpu(hosted, check_bounds, overlapping),
        *_if(hosted, f"enzyme-mark-pointer-accesses{{check-bounds={check_bounds}}}"),
        *_if(hosted, "enzyme-build-entries"),
        f"enzyme-refuse-for-cpu{{hosted={hosted}}}",
        "enzyme-avoid-library-names",
        *TO_LOOPS,
        *_if(hosted, "enzyme-lower-assertions"),
        f"enzyme-convert-to-llvm{{hosted={hosted}}}",
        "enzyme-lower-halves",
        "enzyme-cut-wide-vectors",
        "enzyme-fence-long-chains",
        "enzyme-merge-tasks",
        "enzyme-limit-inlining",
        *_if(
            hosted,
            "enzyme-check-pointers",
            "enzyme-launch-tasks",
            "enzyme-check-divisions",
            "enzyme-check-recursion",
            "enzyme-shield-foreign-calls",
            "enzyme-lower-assertions",
        ),
        *_if(overlapping, "enzyme-allow-negative-strides"),
        "enzyme-remark-on-llvm",
        "enzyme-strip-marks",
    ]
