"""Describing a function's arguments and results to the runtime."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from mlir import ir

from enzyme_mlir.errors import error_at, position_of
from enzyme_mlir.ir import types, walk
from enzyme_mlir.runtime.signature import Kind, Signature, Slot

_DTYPES = {
    "i1": "bool",
    "index": "int64",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{sign}i{bits}": f"int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "s")},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def _dtype(element: ir.Type) -> np.dtype[np.generic] | None:
    if isinstance(element, ir.BF16Type):
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(_DTYPES[str(element)]) if str(element) in _DTYPES else None


def _known(numbers: Sequence[int]) -> tuple[int | None, ...]:
    return tuple(None if number == types.DYNAMIC else number for number in numbers)


def _slot(type_: ir.Type) -> Slot | None:
    if str(type_) == "!llvm.ptr":
        return Slot(Kind.POINTER, str(type_), np.dtype(np.uint8))
    stored = types.element(type_)
    vector = tuple(stored.shape) if isinstance(stored, ir.VectorType) else ()
    element = _dtype(types.element_or_self(stored) if vector else stored)
    if element is None or (vector and (element.kind == "b" or ir.VectorType(stored).scalable)):
        return None
    kind, strides = Kind.VECTOR if vector else Kind.SCALAR, None
    if isinstance(type_, ir.MemRefType):
        kind = Kind.MEMREF
        if not types.has_identity_layout(type_):
            if not isinstance(type_.layout, ir.StridedLayoutAttr):
                return None
            strides = _known(types.layout(type_).strides)
        if type_.memory_space is not None:
            return None
    elif types.is_tensor(type_):
        kind = Kind.TENSOR
    return Slot(kind, str(type_), element, _known(types.shape(type_)), strides, vector)


def type_of(function: ir.Operation) -> ir.FunctionType:
    """Return the type of a `func.func`, or the like of it for an `llvm.func`."""
    if function.name == "func.func":
        return walk.function_type(function)
    results = [x.type for end in walk.named(function, "llvm.return")[:1] for x in end.operands]
    return ir.FunctionType.get(list(walk.body(function).arguments.types), results, function.context)


def signature_of(function: ir.Operation, stands_for: ir.Type | None = None) -> Signature:
    """Describe a function, or the type that it `stands_for`, or raise if Python cannot call it."""
    name, groups = walk.symbol_name(function), []
    whole = ir.FunctionType(stands_for or type_of(function))
    for verb, found in (("takes", whole.inputs), ("returns", whole.results)):
        slots = []
        for type_ in found:
            slot = _slot(type_)
            if slot is None or (verb == "returns" and slot.kind is Kind.POINTER):
                raise error_at(function, f"Python cannot call @{name}, which {verb} {type_}")
            slots.append(slot)
        groups.append(tuple(slots))
    return Signature(name, groups[0], groups[1], position_of(function.location))
