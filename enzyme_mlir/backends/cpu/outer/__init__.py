"""Sequential loops around loops, whose trips can share SIMD registers and threads."""
