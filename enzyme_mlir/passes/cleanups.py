"""The passes that rewrite enzyme ops without expanding them. None of them has options."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.requests.merge import merge_requests
from enzyme_mlir.autodiff.requests.regions import hoist_regions, inline_regions, outline_regions
from enzyme_mlir.autodiff.tidy.cleanup import remove_unnecessary_ops
from enzyme_mlir.autodiff.tidy.zeros import fold_zeros

__all__ = [
    "fold_zeros",
    "hoist_regions",
    "inline_regions",
    "keep",
    "merge_requests",
    "outline_regions",
    "remove_unnecessary_ops",
]


def keep(op: ir.Operation) -> None:
    """Leave the IR as it is, for a flag whose work upstream needs and we do not."""
