"""The CPU that this process runs on."""

from __future__ import annotations

from enzyme_mlir.codegen.target import Target


def host() -> Target:
    return Target(
        vector_bits=512,
        registers=32,
        cache_line_bytes=64,
        l1_bytes=32 << 10,
        l2_bytes=1 << 20,
        last_level_bytes=32 << 20,
        frame_bytes=64 << 10,
        grid=False,
    )
