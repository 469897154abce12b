"""The arguments and results of `enzyme-run`, as words, files and printed text."""

from __future__ import annotations

import ast
import io
import sys
from pathlib import Path
from typing import Any

import numpy as np

from enzyme_mlir.errors import Error
from enzyme_mlir.files import write_file
from enzyme_mlir.runtime import arguments
from enzyme_mlir.runtime.arguments import Mismatch
from enzyme_mlir.runtime.signature import Kind, Slot

_WORDS = {
    "inf": float("inf"),
    "infinity": float("inf"),
    "nan": float("nan"),
    "true": True,
    "false": False,
}


def _evaluate(node: ast.expr) -> Any:
    """Evaluate a nested list of numbers, which unlike Python's literals may be inf or NaN."""
    if isinstance(node, (ast.List, ast.Tuple)):
        return [_evaluate(item) for item in node.elts]
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, (ast.USub, ast.UAdd)):
        return (
            -_evaluate(node.operand) if isinstance(node.op, ast.USub) else +_evaluate(node.operand)
        )
    number = _WORDS[node.id.lower()] if isinstance(node, ast.Name) else ast.literal_eval(node)
    if not isinstance(number, (int, float, complex)):
        raise ValueError(number)
    return number


def _load(path: str, slot: Slot) -> Any:
    try:
        with open(path, "rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise Error(f"cannot read '{path}': {error.strerror}") from None
    except Exception as error:  # NumPy parses the header as Python, which can fail in any way.
        raise Error(f"'{path}' is not a .npy file of numbers: {error}") from None
    # The format has no name for bfloat16, and stores it as two raw bytes.
    is_bfloat = array.dtype == np.dtype("V2") and slot.element.name == "bfloat16"
    return array.view(slot.element) if is_bfloat else array


def _without_loss(array: Any, slot: Slot) -> Any:
    """Return the numbers of a file in the slot's type, or refuse the first that would change."""
    if array.dtype.kind not in "biufc" and array.dtype != slot.element:
        raise Mismatch(f"holds {array.dtype}, and not numbers")
    array = array.astype(array.dtype.newbyteorder("="), order="C")
    dtype = array.dtype if slot.kind is Kind.POINTER else slot.element
    # MLIR's integers have no sign.
    if array.dtype == dtype or (dtype.kind == "i" and array.dtype == f"u{dtype.itemsize}"):
        return array
    with np.errstate(all="ignore"):
        converted = (array if dtype.kind == "c" else array.real).astype(dtype)
        back = (converted if array.dtype.kind == "c" else converted.real).astype(array.dtype)
        # Either cast may wrap or saturate, and the other undo that.
        is_same = (back == array) & (converted.astype(np.clongdouble) == array)
        is_lost = ~is_same & ~((array != array) & (converted != converted))
    for at in np.argwhere(is_lost)[:1]:
        place = f" at {at.tolist()}" if array.ndim else ""
        raise Mismatch(f"has {array[tuple(at)]}{place}, and {dtype} cannot hold that exactly")
    return converted


def argument(text: str, slot: Slot, name: str) -> Any:
    if text.lower().endswith(".npy"):
        try:
            value = _without_loss(_load(text, slot), slot)
        except Mismatch as mismatch:
            raise Error(f"{name} is '{text}', which {mismatch}") from None
    elif text in ("zeros", "ones", "eye"):
        shape = [extent for extent in (*slot.shape, *slot.vector) if extent is not None]
        if None in slot.shape or slot.kind is Kind.POINTER or (text == "eye" and len(shape) != 2):
            wanted = "two static dimensions" if text == "eye" else "a static shape"
            raise Error(f"{name} cannot be '{text}', which needs {wanted}")
        value = np.eye(shape[0], shape[1]) if text == "eye" else np.full(shape, text == "ones")
        value = value.astype(slot.element)
    else:
        try:
            value = _evaluate(ast.parse(text, mode="eval").body)
        except (SyntaxError, ValueError, KeyError, TypeError, RecursionError):
            raise Error(f"{name} is '{text}': not a number, a list or a .npy file") from None
        if slot.kind is not Kind.SCALAR:
            try:
                dtype = np.dtype(np.float64) if slot.kind is Kind.POINTER else slot.element
                value = arguments.converted(value, dtype)
            except Mismatch as mismatch:
                raise Error(f"{name} {mismatch}") from None
    return _laid_out(value, slot) if slot.kind is Kind.MEMREF and not slot.vector else value


def _laid_out(array: Any, slot: Slot) -> Any:
    """Copy `array` to the strides that a memref's type demands, since a file has none to give."""
    if slot.strides is None or array.ndim != len(slot.strides):
        return np.array(array, order="C")
    pairs = list(zip(array.shape, slot.strides, strict=True))
    span = 1 + sum(max(n - 1, 0) * abs(stride) for n, stride in pairs if stride is not None)
    strides, start = [], 0
    for extent, stride in reversed(pairs):
        if stride is None:
            stride, span = span, span * max(extent, 1)
        strides.append(stride * array.itemsize)
        start -= min(strides[-1], 0) * max(extent - 1, 0)
    copy = np.ndarray(array.shape, array.dtype, np.zeros(span, array.dtype), start, strides[::-1])
    copy[...] = array
    return copy


def save(path: Path, values: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    if path.suffix.lower() == ".npz":
        np.savez(buffer, **values)
    elif len(values) == 1:
        np.save(buffer, *values.values())
    else:
        raise Error(f"a .npy file holds one value, and the call gave {len(values)}: use .npz")
    write_file(path, buffer.getvalue())


def show(values: dict[str, Any]) -> None:
    for name, value in values.items():
        label = "" if name.startswith("result") else f"{name} = "
        if isinstance(value, np.ndarray):
            options: Any = {"floatmode": "unique", "threshold": sys.maxsize, "max_line_width": 100}
            value = np.array2string(value, separator=", ", prefix=label, **options)
        print(f"{label}{value}")
