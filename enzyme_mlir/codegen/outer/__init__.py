"""Sequential loops around loops, whose iterations can share SIMD registers and threads."""
