"""Mends five faults of the MLIR bindings for the whole process, and spares them some imports."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mlir import ir
from mlir._mlir_libs._mlir import globals as binding_globals
from mlir._mlir_libs._mlir import register_type_caster

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_ssize_t)(("PyCapsule_GetPointer", ctypes.pythonapi))
_narrow_integer = ir.IntegerAttr.__int__
_hidden: list[str] = []
"""Where the bindings look for the modules of dialects, while `plain_ops` keeps that from them."""


def _address(op: ir.Operation) -> int:
    return _capsule_pointer(ctypes.py_object(op._CAPIPtr), b"mlir.ir.Operation._CAPIPtr") >> 4


def _dense(attribute: ir.Attribute) -> ir.Attribute:
    for kind in (ir.DenseFPElementsAttr, ir.DenseIntElementsAttr):
        with suppress(ValueError):
            return kind(attribute)
    return ir.DenseElementsAttr(attribute)


def _integer(attribute: ir.IntegerAttr) -> int:
    type_ = attribute.type
    if isinstance(type_, ir.IntegerType) and type_.width > 64:
        return int(str(attribute).partition(" ")[0])
    return _narrow_integer(attribute)


def mend() -> None:
    # Ops compare by identity but hash their operands and attributes, so an op that is edited gets
    # lost in any set or dict that holds it. Hash what is compared, as for values and blocks.
    ir.Operation.__mro__[1].__hash__ = _address  # type: ignore[method-assign,assignment]
    context = ir.Context(load_on_create_dialects=[])  # type: ignore[call-arg]
    # These two are not known to be float types, and would pass for having no derivative.
    for name in ("f80", "f128"):
        register_type_caster(ir.Type.parse(name, context).typeid, replace=True)(ir.FloatType)
    # Merely reading a dense attribute of complex numbers raises an exception.
    dense = ir.Attribute.parse("dense<0> : tensor<i1>", context)
    register_type_caster(dense.typeid, replace=True)(_dense)
    # Reading an integer that needs more than 64 bits aborts.
    ir.IntegerAttr.value = property(_integer)  # type: ignore[method-assign,assignment]
    # Each op that is handed out has the disk searched for its dialect's module, until one is found.
    binding_globals.append_dialect_search_prefix(__name__)
    for dialect in ("enzyme", "stablehlo", "chlo", "sdy", "check"):
        sys.modules[f"{__name__}.{dialect}"] = sys.modules[__name__]


@contextmanager
def plain_ops() -> Iterator[None]:
    """Hand out ops without importing the classes of their dialects, within a compilation.

    We use none of those classes, and linalg's alone take 0.1 s to import.
    """
    packages, binding_globals.dialect_search_modules = binding_globals.dialect_search_modules, []
    _hidden.extend(packages)
    try:
        yield
    finally:
        del _hidden[len(_hidden) - len(packages) :]
        binding_globals.dialect_search_modules = packages + binding_globals.dialect_search_modules


@contextmanager
def op_views() -> Iterator[None]:
    """Undo `plain_ops` for a user's code."""
    packages = binding_globals.dialect_search_modules
    binding_globals.dialect_search_modules = _hidden + packages
    try:
        yield
    finally:
        binding_globals.dialect_search_modules = packages
