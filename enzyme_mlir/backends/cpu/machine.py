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

_LINE, _SECOND_LEVEL = 190, 191
"""How glibc's `sysconf` numbers the sizes of a line and of a cache. Python names neither."""


@cache
def host() -> Target:
    vector_bits, registers = _vector_registers()
    line, second = (os.sysconf(x) if sys.platform == "linux" else 0 for x in (_LINE, _SECOND_LEVEL))
    return Target(
        vector_bits=vector_bits,
        registers=registers,
        cache_line_bytes=line if line > 0 else 64,
        second_level_bytes=second if second > 0 else 512 << 10,
        last_level_bytes=32 << 20,  # The system counts in those of other cores.
        frame_bytes=64 << 10,
        grid=0,
    )


def _vector_registers() -> tuple[int, int]:
    """MLIR's bindings exist for Arm, and for x86-64 under Linux."""
    if platform.machine() != "x86_64":
        return NEON
    with Path("/proc/cpuinfo").open() as lines:
        flags = next(line for line in lines if line.startswith("flags")).split()
    return AVX512 if "avx512f" in flags else AVX if "avx" in flags else SSE
