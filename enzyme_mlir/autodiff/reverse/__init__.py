"""Reverse mode: the driver, and the planning of what it saves."""
