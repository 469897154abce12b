"""Moved to `native`."""

from enzyme_mlir.runtime.native import *  # noqa: F403
