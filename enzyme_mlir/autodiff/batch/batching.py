"""The two uses of batching: widening a derivative, and `enzyme.batch`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis import joins
from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.analysis.lanes import Lanes
from enzyme_mlir.autodiff import assertions
from enzyme_mlir.autodiff.batch.batch_mode import Batch, BatchMode
from enzyme_mlir.autodiff.prepare.inline import move_body
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, rewrite, types, walk


def widen(workspace: Workspace, derivative: ir.Operation, marks: Marks, width: int) -> ir.Operation:
    """Give lanes to the shadows, seeds and gradients in `marks`. The primal runs once."""
    lanes = workspace.lanes(derivative, marks)
    if lanes.divergent:
        culprit = lanes.culprit()
        problem = f"cannot give '{culprit.name}' a shadow of width {width}: only width 1 works here"
        raise error_at(culprit, problem)
    entry = walk.body(derivative)
    sides = (entry.arguments, walk.terminator(entry).operands)
    for values, marked in zip(sides, marks, strict=True):
        if any(x in lanes.values for i, x in enumerate(values) if i not in marked):
            problem = "a custom rule lets a shadow reach a primal result or buffer"
            raise build.error(f"{problem}, so only width 1 works here")
    return BatchMode(workspace, width).run(derivative, marks)


def batch(
    workspace: Workspace, function: ir.Operation, marks: Marks, size: int, as_loop: bool = False
) -> ir.Operation:
    """Return what a loop over `size` elements of the arguments in `marks` would compute."""
    lanes = workspace.lanes(function, marks, None if as_loop or size <= 0 else size)
    in_order = not _is_independent(lanes, marks)
    looped = as_loop or in_order or function in lanes.divergent or size in (0, types.DYNAMIC)
    for position, result in enumerate(walk.terminator(walk.body(function)).operands):
        if position not in marks.results and (result in lanes.values or in_order or size <= 0):
            raise build.error(f"result {position} must be batched: it may differ between elements")
    if not looped:
        return BatchMode(workspace, size).run(function, marks)
    return _looped(workspace, _returning_values(workspace, function), marks, size, in_order)


def _is_independent(lanes: Lanes, marks: Marks) -> bool:
    """Whether the elements can run in step: none changes anything that another can see."""
    aliasing = lanes.aliasing
    effects = aliasing.effects(aliasing.function)
    changed = effects.writes | effects.frees
    return not effects.opaque and not any(
        memory in changed or memory.values[0] in lanes.values
        for memory in aliasing.memories()
        if memory.foreign or not set(memory.arguments).issubset(marks.arguments)
    )


def _looped(
    workspace: Workspace, function: ir.Operation, marks: Marks, size: int, in_order: bool
) -> ir.Operation:
    """Return a function that calls `function` once for each element."""
    outer = workspace.caller(function, "batched")
    call, end = walk.ops(entry := walk.body(outer))
    mode = BatchMode(workspace, size)
    driver = Batch(mode, outer, marks)
    batched = [entry.arguments[position] for position in marks.arguments]
    driver.confine(batched)
    count: build.Extent = size
    with build.before(call):
        if size == types.DYNAMIC:
            if not batched:
                raise build.error("a batch of dynamic size needs a batched operand")
            count, *others = (build.dim(operand, 0) for operand in batched)
            message = "the operands of a batch differ in their number of elements"
            assertions.same_extents(others, [count] * len(others), message)
        driver.lane_by_lane(call, count)
    if not in_order and call.block.owner.operation.name == "scf.for":
        call.block.owner.attributes[joins.PARALLEL_MARK] = ir.UnitAttr.get()
    with build.before(end):
        for position, single in enumerate(walk.function_type(function).results):
            if position not in marks.results:
                end.operands[position] = buffers.lane(end.operands[position], 0, single)
    mode.finish()
    rewrite.refresh_signature(outer)
    return outer


def _returning_values(workspace: Workspace, function: ir.Operation) -> ir.Operation:
    """Return `function`, or a copy that returns the contents of its buffers as tensors."""
    if not any(map(types.is_handle, walk.function_type(function).results)):
        return function
    copy = workspace.copy(function, "values")
    aliasing, end = workspace.aliasing.of(copy), walk.terminator(walk.body(copy))
    owned = {}
    with build.before(end):
        for position, result in enumerate(list(end.operands)):
            if types.is_handle(result.type):
                memory = aliasing.memory(result)
                if not types.is_memref(result.type) or not memory.is_local:
                    problem = "its elements run one by one, so it can only return new buffers"
                    raise build.error(f"cannot batch result {position}: {problem}")
                end.operands[position] = buffers.read(result)
                owned[memory] = result
        for buffer in owned.values():
            buffers.free(buffer)
    rewrite.refresh_signature(copy)
    return copy


def adapt(
    workspace: Workspace, function: ir.Operation, wanted: ir.FunctionType, lanes: int
) -> ir.Operation:
    """Give `function` the memref layouts of `wanted`, whose first `lanes` axes are lanes."""
    type_ = walk.function_type(function)
    if type_ == wanted:
        return function
    passed = workspace.aliasing.summaries[function].memories
    fresh = {x.results[0] for x in passed if len(x.results) == 1 and not (x.arguments or x.foreign)}

    def body(arguments: list[ir.Value]) -> list[ir.Value]:
        results = move_body(function, list(map(_adapt_operand, arguments, type_.inputs)))
        return [
            _adapt_result(result, wanted.results[position], position, position in fresh, lanes)
            for position, result in enumerate(results)
        ]

    return workspace.define(function, "adapted", wanted.inputs, body)


def _adapt_operand(operand: ir.Value, wanted: ir.Type) -> ir.Value:
    if types.is_tensor(operand.type) and not types.is_tensor(wanted):  # The batch has rank 0.
        return buffers.load(operand, [])
    return buffers.cast(operand, wanted)


def _adapt_result(
    result: ir.Value, wanted: ir.Type, position: int, fresh: bool, lanes: int
) -> ir.Value:
    if result.type == wanted:
        return result
    if types.is_tensor(wanted):  # The batch has rank 0.
        return build.op("tensor.from_elements", [result], [wanted]).result
    if fresh or types.is_tensor(result.type):
        extents, element = build.dims(result), types.element(wanted)
        lanes = lanes if lanes and types.layout(wanted).strides[lanes - 1] == 1 else 0
        copy = buffers.allocate_lanes(extents[:lanes], extents[lanes:], element)
        if types.is_tensor(result.type):
            buffers.write(result, copy)
        else:
            build.op("memref.copy", [result, copy])
            buffers.free(result)
        result = buffers.cast(copy, types.any_layout(wanted))
    assertions.has_layout(result, wanted, f"result {position} does not have the layout of {wanted}")
    return buffers.cast(result, wanted)


def batch_as_loops(
    workspace: Workspace, function: ir.Operation, marks: Marks, shape: Sequence[int]
) -> ir.Operation:
    """Batch with one marked loop for each dimension, whose iterations a GPU's threads can take."""
    for size in reversed(shape):
        function = batch(workspace, function, marks, size, as_loop=True)
        for loop in walk.ops(walk.body(function)):
            if loop.name == "scf.while":
                _peel_first_element(loop)
            elif loop.name == "scf.for" and joins.PARALLEL_MARK not in loop.attributes:
                loop.attributes[joins.PARALLEL_MARK] = joins.unproved_mark()
    return function


def _peel_first_element(loop: ir.Operation) -> None:
    """Run ahead the element that decides the results' shapes, so the rest are a plain loop."""
    (*inits, zero), body = loop.operands, walk.body(loop, 1)
    count = walk.ops(walk.body(loop))[0].operands[1]

    def elements() -> list[ir.Value]:
        *first, _ = rewrite.clone_block(body, [*inits, zero])
        for choice in [op for op in walk.ops(body) if op.name == "scf.if"]:
            rewrite.replace(choice, list(walk.terminator(walk.body(choice, 1)).operands))
        rest = build.for_loop(1, count, first, lambda i, x: rewrite.move_block(body, [*x, i])[:-1])
        rest.attributes[joins.PARALLEL_MARK] = joins.unproved_mark()
        return list(rest.results)

    with build.before(loop):
        results = build.if_else(build.cmpi("sgt", count, zero), elements, lambda: inits).results
    rewrite.replace(loop, [*results, count])


def batch_all(
    workspace: Workspace, function: ir.Operation, marks: Marks, shape: Sequence[int], small: int = 0
) -> ir.Operation:
    """Batch over each dimension of `shape` in turn, innermost first.

    The outermost becomes a loop if no value of an element has more than `small` numbers.
    """
    for axis, size in reversed(list(enumerate(shape))):
        as_loop = small > 0 and axis == 0 and _is_small(workspace, function, marks, small)
        function = batch(workspace, function, marks, size, as_loop)
    return function


def _is_small(workspace: Workspace, function: ir.Operation, marks: Marks, limit: int) -> bool:
    """Whether an element is arithmetic on values of at most `limit` numbers."""
    kinds = {value.type for value in workspace.lanes(function, marks).values}
    ops = [op for callee in workspace.closure(function) for op in walk.nested(callee)]
    return (
        not any(map(types.is_handle, walk.function_type(function).inputs))
        and not any(map(types.is_handle, walk.function_type(function).results))
        and any(op.name.startswith(("arith.", "math.")) and len(op.operands) for op in ops)
        and all(0 < math.prod(types.shape(kind)) <= limit for kind in kinds)
    )
