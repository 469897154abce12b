"""Strip-mines a request of hundreds of lanes, whose values would outgrow registers and caches.

    enzyme.fwddiff @f(%x, %dx)        for %k = 0 to 720 step 80
        {width = 800}            =>     enzyme.fwddiff @f(copy of %x, %dx[%k:%k+80]) {width = 80}
                                      enzyme.fwddiff @f(%x, %dx[720:800]) {width = 80}

Each strip runs the primal again, which costs little beside so many lanes. So this is for functions
of numbers and buffers that mostly add and multiply, and have no effect but on their arguments.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from mlir import ir

from enzyme_mlir.analysis.aliasing import ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.joins import LOOPS
from enzyme_mlir.analysis.origins import with_distinct_buffers
from enzyme_mlir.autodiff.references import reachable
from enzyme_mlir.codegen.tensors.common_terms import COSTLY
from enzyme_mlir.dialect import requests
from enzyme_mlir.dialect.custom_rules import has_rule
from enzyme_mlir.dialect.requests import REQUESTS, Mode, Role
from enzyme_mlir.ir import buffers, build, remarks, rewrite, types, walk

MAX_WIDTH = 80
_STRIPS = (64, 80, 72, 56, 48, 40, 32)
"""Widths, the best first. One that leaves no remainder is compiled once."""
_OPS_PER_COSTLY = 16
"""The arithmetic that a strip must do on its lanes, for each `exp` or the like that it repeats."""
_ARITHMETIC = ("math.fma", *(f"arith.{name}f" for name in ("add", "sub", "mul", "div")))


def strip_mine_requests(module: ir.Operation) -> None:
    every = [x for x in walk.named(module, *REQUESTS) if _is_in_function(x, module)]
    modes = [mode.value for mode in Mode]
    wide = [x for x in every if x.name in modes and requests.derivative_of(x).width > MAX_WIDTH]
    if not wide:
        return
    aliasing = ModuleAliasing(table := Symbols(module))
    transformed = set(reachable(module, (table[walk.text(op, "fn")] for op in every)))
    distinct = aliasing.distinct_operands(wide)
    for op in with_distinct_buffers(aliasing, wide):
        distinct[op] = tuple(range(len(op.operands)))
    for op in wide:
        is_final = walk.function_of(op) not in transformed
        if is_final and (copied := _copied_arguments(op, aliasing, distinct[op])) is not None:
            with build.before(op):
                rewrite.replace(op, _in_strips(op, table, copied))


def _is_in_function(op: ir.Operation, module: ir.Operation) -> bool:
    return (function := walk.function_of(op)) is not None and function.parent == module


def _copied_arguments(
    op: ir.Operation, aliasing: ModuleAliasing, distinct: Collection[int]
) -> list[int] | None:
    """Return the operands that each strip needs afresh, or None if the callee should run once."""
    what, module = requests.derivative_of(op), aliasing.symbols.module
    callee = aliasing.symbols[what.callee]
    closure = reachable(module, [callee])
    if callee.name != "func.func" or not walk.has_body(callee) or any(map(has_rule, closure)):
        return None
    type_, summary = walk.function_type(callee), aliasing.summaries[callee]
    if not all(map(_is_plain, [*type_.inputs, *type_.results])) or summary.opaque:
        return None
    costly, plain = ([y for x in closure for y in walk.named(x, *z)] for z in (COSTLY, _ARITHMETIC))
    if len(plain) < _OPS_PER_COSTLY * len(costly):
        return None
    slots = requests.signature(what, type_).operands
    primals = [k for k, slot in enumerate(slots) if slot.role is Role.PRIMAL]
    written = [(x, primals[k]) for x in summary.memories if x.written for k in x.arguments]
    if any(x.freed or x.results for x in summary.memories):
        return None
    if any(k not in distinct for _, k in written):
        return None
    copied = [k for memory, k in written if memory.read]
    # A copy might cost more than a function that updates only a few elements.
    has_loops = any(walk.named(x, *LOOPS, "affine.for") for x in closure)
    can_copy = has_loops and op.parent == walk.function_of(op)
    is_row_major = all(types.admits_row_major(op.operands[k].type) for k in copied)
    return copied if not copied or (can_copy and is_row_major) else None


def _is_plain(type_: ir.Type) -> bool:
    if types.is_memref(type_):
        return types.is_strided(type_) and not types.holds_handles(type_)
    return isinstance(type_, (ir.FloatType, ir.IntegerType, ir.IndexType, ir.ComplexType))


def _in_strips(op: ir.Operation, table: Symbols, copied: list[int]) -> list[ir.Value]:
    """Build the requests that stand for `op`. Only the last updates the `copied` operands."""
    what = requests.derivative_of(op)
    type_ = walk.function_type(table[what.callee])
    step = next((x for x in _STRIPS if what.width % x == 0), _STRIPS[0])
    # One lane would have no dimension of its own, so it joins the strip before.
    last = (what.width - 2) // step * step
    remarks.remark(op, f"split {what.width} lanes into strips of {step}, each with its own primal")
    slots = requests.signature(what, type_)
    wide = [k for k, slot in enumerate(slots.results) if slot.role is not Role.PRIMAL]

    def strip(
        start: ir.Value, width: int, operands: list[ir.Value], wholes: list[ir.Value]
    ) -> list[ir.Value]:
        narrow = replace(what, width=width)
        given = [
            x if slot.role is Role.PRIMAL else _lanes(x, start, width)
            for slot, x in zip(slots.operands, operands, strict=True)
        ]
        kinds = [slot.type for slot in requests.signature(narrow, type_).results]
        results = list(requests.build_request(narrow, kinds, given).results)
        part = buffers.Slice([start], [width], [1])
        for k, whole in zip(wide, wholes, strict=True):
            results[k] = part.apply("tensor.insert_slice", [results[k], whole], whole.type)
        return results

    operands = list(op.operands)
    copies = {k: buffers.allocate_like(operands[k]) for k in copied}

    def on_copies(start: ir.Value, wholes: list[ir.Value]) -> list[ir.Value]:
        own = list(operands)
        for k, copy in copies.items():
            build.op("memref.copy", [operands[k], copy])
            own[k] = buffers.cast(copy, operands[k].type)
        results = strip(start, step, own, wholes)
        return [results[k] for k in wide]

    empty = [build.empty([what.width], types.element(op.results[k].type)) for k in wide]
    loop = build.for_loop(0, last, empty, on_copies, step)
    for copy in copies.values():
        buffers.free(copy)
    return strip(build.index(last), what.width - last, operands, list(loop.results))


def _lanes(whole: ir.Value, start: ir.Value, width: int) -> ir.Value:
    part = buffers.Slice.whole(build.dims(whole)[1:]).under(start, width)
    if types.is_memref(whole.type):
        return part.view(whole)
    return part.apply("tensor.extract_slice", [whole], types.with_shape(whole.type, [width]))
