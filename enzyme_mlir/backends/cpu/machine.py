"""The CPU that this process runs on."""

from __future__ import annotations

import os
import platform
import sys
from functools import cache
from pathlib import Path

from enzyme_mlir.codegen.target import Target

AVX512, AVX, SSE, NEON = (512, 32), (256, 16), (128, 16), (128, 32)
"""The width of the vector registers, and their number."""

_LINE, _L1, _L2 = 190, 188, 191
"""How glibc's `sysconf` numbers the sizes of the data caches. Python has no names for them."""


@cache
def host() -> Target:
    vector_bits, registers = _vector_registers()
    return Target(
        vector_bits=vector_bits,
        registers=registers,
        cache_line_bytes=_size(_LINE) or 64,
        l1_bytes=_size(_L1) or 32 << 10,
        l2_bytes=_size(_L2) or 1 << 20,
        last_level_bytes=32 << 20,  # The system counts in those of other cores.
        frame_bytes=64 << 10,
        grid=False,
    )


def _vector_registers() -> tuple[int, int]:
    """MLIR's bindings exist for Arm, and for x86-64 under Linux."""
    if platform.machine() != "x86_64":
        return NEON
    with Path("/proc/cpuinfo").open() as lines:
        flags = next(line for line in lines if line.startswith("flags")).split()
    return AVX512 if "avx512f" in flags else AVX if "avx" in flags else SSE


def _size(name: int) -> int:
    """Return 0 where the system does not say."""
    return max(os.sysconf(name), 0) if sys.platform == "linux" else 0
