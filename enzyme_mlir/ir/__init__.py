"""Small helpers over the MLIR bindings: types, walking, building and rewriting."""

import ctypes

from mlir import ir as _ir

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _address(op: _ir.Operation) -> int:
    return _capsule_pointer(op._CAPIPtr, b"mlir.ir.Operation._CAPIPtr") >> 4


# The bindings compare ops by identity but hash their operands and attributes, so an op that is
# edited gets lost in any set or dict that holds it. Hash what is compared, as for values and blocks.
_ir.Operation.__mro__[1].__hash__ = _address  # type: ignore[method-assign,assignment]
