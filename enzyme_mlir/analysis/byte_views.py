"""Which bytes a `memref.view` covers, and where floats are read as something else through one."""

from __future__ import annotations

import math
from collections import defaultdict

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.activity import Activity
from enzyme_mlir.analysis.aliasing import Aliasing, Memory
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import types, walk

VIEW = "memref.view"


def element_size(view: ir.Operation) -> int | None:
    """Return the bytes of an element, if it is a number that needs no padding."""
    size = types.byte_size(types.element(view.result.type))
    return size if size and size.bit_count() == 1 else None


def span(view: ir.Operation) -> tuple[int, float]:
    """Return bounds on the first byte of `view`, and on the one after its last."""
    type_, start, size = view.result.type, walk.constant_int(view.operands[1]), element_size(view)
    if start is None or size is None or types.is_dynamic(type_):
        return start or 0, math.inf
    return start, start + size * math.prod(types.shape(type_))


def may_overlap(a: ir.Operation, b: ir.Operation) -> bool:
    starts, ends = zip(span(a), span(b), strict=True)
    return bool(max(starts) < min(ends))


def refuse_punning(activity: Activity) -> None:
    """Refuse to pass on active floats as another type, in which their adjoints could not add.

    The reverse rules check single integers at run time instead.
    """
    aliasing = activity.aliasing
    if not any(op.name == VIEW for op in aliasing.ops):
        return
    written: dict[Memory, list[ir.Value]] = defaultdict(list)
    for op in aliasing.ops:
        access = _call_access(aliasing, op) if op.name in behaviour.CALLS else behaviour.access(op)
        made = [x for x in (*op.results, *access.writes) if not isinstance(x.type, ir.IntegerType)]
        is_passed_on = any(x in activity.values for x in made)
        for read in access.reads if is_passed_on else ():
            earlier = written[aliasing.memory(read)] if read in activity.values else []
            for source in _sources(read, earlier):
                if types.is_differentiable(source.type) and _scalar(source) != _scalar(read):
                    problem = f"it reads as {_scalar(read)} what was written as {_scalar(source)}"
                    raise error_at(op, f"cannot differentiate this access: {problem}")
        for buffer in access.writes:
            if types.is_memref(buffer.type):
                written[aliasing.memory(buffer)].append(buffer)


def _call_access(aliasing: Aliasing, call: ir.Operation) -> behaviour.Access:
    """A callee that writes a buffer may well do so before it reads."""
    effects, given = aliasing.own_effects(call), behaviour.handles(call.operands)
    reads = [x for x in given if aliasing.memory(x) in effects.reads - effects.writes]
    return behaviour.Access(reads, [x for x in given if aliasing.memory(x) in effects.writes])


def _sources(read: ir.Value, written: list[ir.Value]) -> list[ir.Value]:
    """Return the last of `written` that surely overlaps `read`, or else all the views that may."""
    for buffer in reversed(written):
        if _surely_overlap(buffer, read):
            return [buffer]
    own = _view_of(read)
    views = {buffer: _view_of(buffer) for buffer in written}
    return [x for x, view in views.items() if own and view and may_overlap(own, view)]


def _scalar(buffer: ir.Value) -> ir.Type:
    element = types.element_or_self(types.element(buffer.type))
    return element.element_type if isinstance(element, ir.ComplexType) else element


def _view_of(buffer: ir.Value) -> ir.Operation | None:
    """Return the `memref.view` of which `buffer` is a part."""
    while (op := walk.definer(buffer)) is not None and op.name in behaviour.VIEWS:
        if op.name == VIEW:
            return op
        buffer = behaviour.handles(op.operands)[0]
    return None


def _surely_overlap(first: ir.Value, second: ir.Value) -> bool:
    a, b = _view_of(first), _view_of(second)
    if a is None or b is None:
        bytes_, other = (first, b) if a is None else (second, a)
        return first == second or (other is not None and other.operands[0] == bytes_)
    if a.operands[0] != b.operands[0]:
        return False
    (_, end), (start, _) = sorted([span(a), span(b)])
    are_placed = all(walk.constant_int(x.operands[1]) is not None for x in (a, b))
    return a.operands[1] == b.operands[1] or (are_placed and start < end < math.inf)
