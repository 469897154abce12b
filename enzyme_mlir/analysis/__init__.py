"""Analyses: what ops do to memory, which handles alias, activity, and which values have lanes."""
