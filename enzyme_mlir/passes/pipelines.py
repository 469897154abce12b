"""The way from a module with requests to each machine, pass by pass."""

from __future__ import annotations

from enzyme_mlir.passes.memory_budget import budget_in_bytes

PREPARE = ["enzyme-keep-truncations", "outline-enzyme-regions"]
"""Comes before any check or expansion."""

REORDER = ["enzyme-reorder-accumulations", "enzyme-restore-parallel-loops"]
TIDY_DERIVATIVES = ["enzyme-skip-idle-loops", *REORDER]

LEGALIZE = ["enzyme-legalize", "enzyme-inline-tensor-functions", "canonicalize", "cse"]

FUSE = ["enzyme-tensors-to-vectors", "enzyme-elementwise-to-linalg", "enzyme-fuse-elementwise"]
BUFFERIZE = ["enzyme-compute-in-place", "enzyme-bufferize"]

TO_LOOPS = [
    # The program's own loops go to threads and vectors.
    "enzyme-parallelize-batches",
    "enzyme-merge-stacks",
    "enzyme-segment-stacks",
    *LEGALIZE,
    "enzyme-parallelize-loops",
    "enzyme-outline-tasks",
    "enzyme-hoist-allocations",
    "enzyme-prefetch-lanes",
    "enzyme-vectorize-partially",
    # Tensors become vectors and buffers.
    *FUSE,
    "enzyme-share-terms",
    *BUFFERIZE,
    "enzyme-hand-over-results",
    "enzyme-lower-transfers",
    # Linalg ops become loops, on threads and vectors too.
    "enzyme-tile-contractions",
    "enzyme-outline-linalg-tasks",
    "enzyme-schedule-linalg",
    "enzyme-outline-tasks",
    "enzyme-merge-tasks",
    "enzyme-place-buffers",
    "enzyme-inline-base-cases",
    "convert-linalg-to-loops",
    "enzyme-lower-complex",
    "enzyme-vectorize-short-loops",
    "enzyme-strip-mine-lanes",
    "enzyme-lower-math",
    "enzyme-call-math-functions",
    "enzyme-split-long-functions",
]


def _assign_budgets(memory_budget: str | None, restarts: bool = False) -> str:
    return f"enzyme-assign-budgets{{bytes={budget_in_bytes(memory_budget)} restarts={restarts}}}"


def _expand_for_target(versions: bool = False) -> list[str]:
    """Leave the new functions marked, for the passes up to `enzyme-drop-generated-marks`."""
    return [
        "enzyme-allow-fused-products",
        "enzyme-schedule-batches",
        f"enzyme-expand-requests{{final versions={versions}}}",
        "enzyme-shorten-guards",
    ]


def to_stock(memory_budget: str | None = None, versions: bool = True) -> list[str]:
    return [
        "enzyme-check-attributes",
        *PREPARE,
        _assign_budgets(memory_budget if versions else "inf"),
        f"enzyme-expand-requests{{versions={versions}}}",
        *TIDY_DERIVATIVES,
        "enzyme-lower-to-stock",
        "enzyme-place-allocas",
        "enzyme-drop-generated-marks",
    ]


def _if(condition: bool, *passes: str) -> tuple[str, ...]:
    return passes if condition else ()


def _differentiate_for_cpu(
    hosted: bool,
    check_bounds: bool,
    overlapping: bool,
    memory_budget: str | None,
    over_budget: bool,
) -> list[str]:
    return [
        "enzyme-check-attributes{machine=cpu}",
        *_if(hosted, f"enzyme-mark-entries{{overlapping={overlapping}}}"),
        *PREPARE,
        *_if(hosted, f"enzyme-check-overlaps{{overlapping={overlapping}}}"),
        *_if(check_bounds, "enzyme-check-bounds"),
        "enzyme-unroll-coordinates",
        "enzyme-strip-mine-requests",
        _assign_budgets(memory_budget, restarts=hosted and not over_budget),
        # Hosted code that is only for calls with overlaps would always fail a test for them.
        *_expand_for_target(versions=not (hosted and overlapping) or over_budget),
        "enzyme-skip-idle-loops",
        "enzyme-fuse-sweeps",
        "enzyme-share-reciprocals",
        *REORDER,
        *_if(check_bounds, "enzyme-drop-alignment"),
    ]


def expand_for_cpu(
    hosted: bool = False, check_bounds: bool = False, memory_budget: str | None = None
) -> list[str]:
    passes = _differentiate_for_cpu(hosted, check_bounds, False, memory_budget, False)
    return [*passes, "enzyme-drop-generated-marks"]


def to_llvm(
    hosted: bool = False,
    check_bounds: bool = False,
    overlapping: bool = False,
    memory_budget: str | None = None,
    over_budget: bool = False,
) -> list[str]:
    return [
        "enzyme-note-source-loops",
        *_differentiate_for_cpu(hosted, check_bounds, overlapping, memory_budget, over_budget),
        "enzyme-drop-unused-functions",
        "lower-affine",
        "enzyme-pack-lanes",
        "enzyme-raise-contractions",
        "enzyme-interchange-loops",
        "enzyme-unroll-windows",
        "enzyme-split-index-sets",
        "enzyme-promote-to-registers",
        "enzyme-predictive-commoning",
        "enzyme-mark-parallel-accesses",
        "enzyme-tile-time-loops",
        "enzyme-drop-generated-marks{final}",
        *_if(hosted, f"enzyme-mark-pointer-accesses{{check-bounds={check_bounds}}}"),
        *_if(hosted, "enzyme-emit-entries"),
        "enzyme-avoid-library-names",
        *TO_LOOPS,
        f"enzyme-convert-to-llvm{{hosted={hosted} negative-strides={overlapping}}}",
        "enzyme-cut-wide-vectors",
        "enzyme-cut-long-chains",
        "enzyme-merge-tasks",
        *_if(hosted, "enzyme-check-pointers", "enzyme-launch-tasks", "enzyme-catch-faults"),
        "enzyme-finish-llvm",
    ]


def to_nvvm(check_bounds: bool = False) -> list[str]:
    coalesce = f"enzyme-coalesce{{checked={check_bounds}}}"
    return [
        "enzyme-attach-target{machine=cuda}",
        "enzyme-check-attributes{machine=cuda}",
        "enzyme-make-entries",
        *PREPARE,
        *_if(check_bounds, "enzyme-check-bounds"),
        "enzyme-check-overlaps",
        *_expand_for_target(),
        "enzyme-refuse-residuals",
        "enzyme-drop-generated-marks",
        "enzyme-flatten-entries",
        # Loops become grids.
        "enzyme-assert-divisors",
        "enzyme-privatize-stacks",
        "enzyme-hoist-checks",
        "enzyme-choose-grids",
        "enzyme-return-buffers",
        coalesce,
        # Tensors become vectors and buffers, and what works on those becomes grids too.
        "enzyme-outline-grids",
        *LEGALIZE,
        *FUSE,
        *BUFFERIZE,
        "enzyme-linalg-to-grids",
        coalesce,
        "enzyme-inline-grids",
        "enzyme-hoist-checks",
        # Grids become kernels, and the rest becomes the launcher's plan.
        "enzyme-outline-kernels",
        "enzyme-distribute-grids",
        "enzyme-place-thread-buffers",
        "enzyme-lower-warp-copies",
        "enzyme-stage-sums",
        "enzyme-lower-scratch",
        "enzyme-plan-launches",
        "enzyme-lower-complex",
        "enzyme-lower-math",
        "enzyme-convert-to-nvvm",
    ]


EXPAND_FOR_XLA = [
    "enzyme-check-attributes",
    *PREPARE,
    "enzyme-expand-requests",
    "enzyme-shorten-guards",
    *TIDY_DERIVATIVES,
    "enzyme-drop-generated-marks",
]

TO_STABLEHLO = [
    "enzyme-prepare-for-xla",
    "enzyme-simplify",
    "enzyme-fix-reduction-order",
    "enzyme-raise-to-stablehlo",
]
"""Runs once for each function that XLA compiles, on a copy in which that is `@main`."""
