"""Derivative rules of your own, in Python or TableGen. They hold for the rest of the process."""

from enzyme_mlir.autodiff.interface import ForwardHelper, ReverseHelper
from enzyme_mlir.custom.allocators import allocator
from enzyme_mlir.custom.handlers import forward, reverse
from enzyme_mlir.custom.tablegen import load_rules
from enzyme_mlir.plugins import load_plugin

__all__ = [
    "ForwardHelper",
    "ReverseHelper",
    "allocator",
    "forward",
    "load_plugin",
    "load_rules",
    "reverse",
]
