"""Prints, callbacks, checks and Refs, which must act as often as they do in JAX."""
