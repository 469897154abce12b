"""Ordering, tiling and vectorizing loops on buffers: those of linalg ops, and the program's own."""
