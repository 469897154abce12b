"""The oldest GPU that can run our PTX. The driver compiles it for the one that it has."""

from __future__ import annotations

from enzyme_mlir.codegen.target import Target
from enzyme_mlir.launcher import plan

CHIP = "sm_80"
PTX_VERSION = "+ptx81"
"""The first that allows more than 4 KiB of parameters."""
PARAMETER_BYTES = 32764

WARP = plan.WARP
"""The launcher needs this one too, to size scratch."""
BLOCK_THREADS = 4 * WARP
MAX_BLOCK_THREADS = 256
"""Each of this many threads can still have every register that a thread can name."""
SHARED_BYTES = 48 << 10
"""The static shared memory that a block may have on every GPU."""
ALIGNMENT = 16
"""The widest access, in bytes, and so the alignment of the buffers that a kernel makes."""

GPU = Target(
    vector_bits=8 * ALIGNMENT,
    registers=64,
    cache_line_bytes=32,
    second_level_bytes=4 << 20,
    last_level_bytes=4 << 20,
    frame_bytes=4 << 10,
    grid=1 << 17,
)
"""What one thread has. A cache line is a sector, and the frame stays in registers where it can."""
