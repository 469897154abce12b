"""Meshes, collectives and sharded arrays."""
