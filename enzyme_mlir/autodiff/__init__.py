"""Differentiation and batching, which know no target."""
