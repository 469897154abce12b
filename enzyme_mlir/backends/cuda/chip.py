"""The oldest GPU that can run our PTX. The driver compiles it for the one that it has."""

from __future__ import annotations

from enzyme_mlir.codegen.target import Target

CHIP = "sm_80"

GPU = Target(
    vector_bits=128,
    registers=64,
    cache_line_bytes=32,
    l1_bytes=128 << 10,
    l2_bytes=4 << 20,
    last_level_bytes=4 << 20,
    frame_bytes=4 << 10,
    grid=True,
)
"""What one thread has. A cache line is a sector, and the frame stays in registers where it can."""
