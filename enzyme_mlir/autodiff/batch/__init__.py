"""Batching: the driver, and its two uses."""
