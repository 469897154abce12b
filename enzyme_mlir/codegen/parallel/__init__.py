"""Parallel loops and batches, in pieces for threads."""
