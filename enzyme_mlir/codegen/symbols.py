"""Moved to `ir.symbols`."""

from enzyme_mlir.ir.symbols import (
    call,
    copy_of,
    is_defined,
    is_public,
    mark,
    public_functions,
    references,
)

__all__ = ["call", "copy_of", "is_defined", "is_public", "mark", "public_functions", "references"]
