"""A plan as one file.

The file is `MAGIC`, the version as four little-endian bytes, the SHA-256 of the rest, and the rest:
JSON, compressed by zlib. A step is an object of its fields, with its class under "step".
"""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from enzyme_mlir.errors import Error, Position
from enzyme_mlir.launcher.plan import Plan, Routine, Step
from enzyme_mlir.runtime.signature import Kind, Signature, Slot

MAGIC = b"\x89ENZYME-CUDA"
VERSION = 1

_STEPS = {kind.__name__.lower(): kind for kind in get_args(Step)}
_KEYS = {"trip_count": "trips", "iterations_per_block": "trips_per_block", "dry_run": "counter"}
"""The fields that version 1 stores under other names."""
_FIELDS = {key: field for field, key in _KEYS.items()}
_NESTED = ("then", "otherwise", "test", "body")
_DIGEST_START = len(MAGIC) + 4
_BODY_START = _DIGEST_START + 32

Json = dict[str, Any]


def to_bytes(plan: Plan) -> bytes:
    body = zlib.compress(json.dumps({"ptx": plan.ptx, **host_side(plan)}).encode())
    return MAGIC + VERSION.to_bytes(4, "little") + hashlib.sha256(body).digest() + body


def from_bytes(data: bytes, name: str) -> Plan:
    """Read a plan. `name` is what errors call the file."""
    if not data.startswith(MAGIC):
        raise Error(f"'{name}' is not a saved CUDA program")
    version, body = int.from_bytes(data[len(MAGIC) : _DIGEST_START], "little"), data[_BODY_START:]
    if version > VERSION:
        raise Error(f"'{name}' has format version {version}; this release reads up to {VERSION}")
    if version < 1 or hashlib.sha256(body).digest() != data[_DIGEST_START:_BODY_START]:
        raise Error(f"'{name}' is damaged: its checksum does not match")
    try:
        return from_json(json.loads(zlib.decompress(body)))
    except (zlib.error, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Error(f"'{name}' is damaged: it does not hold a launch plan") from None


def from_json(stored: Json) -> Plan:
    checks = [Error(x["message"], _position(x["position"])) for x in stored["checks"]]
    return Plan(stored["ptx"], [*map(_read_routine, stored["routines"])], checks)


def host_side(plan: Plan) -> Json:
    """Return all of `plan` but its device code, as JSON."""
    checks = [{"message": x.message, "position": x.position} for x in plan.checks]
    return {"routines": [*map(_write_routine, plan.routines)], "checks": checks}


def _position(stored: Sequence[Any] | None) -> Position | None:
    return Position(*stored) if stored else None


def _write_routine(routine: Routine) -> Json:
    signature = routine.signature
    return {
        "name": signature.name,
        "position": signature.position,
        "arguments": [*map(_write_slot, signature.arguments)],
        "results": [*map(_write_slot, signature.results)],
        "written": routine.written,
        "inputs": routine.inputs,
        "steps": [*map(_write_step, routine.steps)],
        "outputs": routine.outputs,
    }


def _read_routine(stored: Json) -> Routine:
    arguments, results = (tuple(map(_read_slot, stored[key])) for key in ("arguments", "results"))
    signature = Signature(stored["name"], arguments, results, _position(stored["position"]))
    steps = [*map(_read_step, stored["steps"])]
    return Routine(signature, stored["written"], stored["inputs"], steps, stored["outputs"])


def _write_slot(slot: Slot) -> Json:
    return {
        "kind": slot.kind.name.lower(),
        "type": slot.text,
        "dtype": slot.element.name,
        "shape": slot.shape,
        "strides": slot.strides,
    }


def _read_slot(stored: Json) -> Slot:
    if stored["dtype"] == "bfloat16":
        try:
            import ml_dtypes  # noqa: F401 (teaches NumPy the name)
        except ImportError:
            raise Error("a program with bf16 in a signature needs the package ml_dtypes") from None
    strides = None if stored["strides"] is None else tuple(stored["strides"])
    kind, dtype = Kind[stored["kind"].upper()], np.dtype(stored["dtype"])
    return Slot(kind, stored["type"], dtype, tuple(stored["shape"]), strides)


def _write_step(step: Step) -> Json:
    fields = {_KEYS.get(name, name): value for name, value in step._asdict().items()}
    nested = {key: [*map(_write_step, fields[key])] for key in _NESTED if key in fields}
    return {"step": type(step).__name__.lower(), **fields, **nested}


def _read_step(stored: Json) -> Step:
    nested = {key: [*map(_read_step, stored[key])] for key in _NESTED if key in stored}
    fields = {_FIELDS.get(key, key): value for key, value in (stored | nested).items()}
    return _STEPS[fields.pop("step")](**fields)
