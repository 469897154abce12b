"""Transforms of IR, as plain functions."""
