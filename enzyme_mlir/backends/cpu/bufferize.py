"""Giving buffers to the tensors that did not fit in registers.

MLIR's deallocation owns the buffers that bufferization makes. The program's own buffers are kept
from it: it would free them twice, and would copy those that a function returns.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from mlir import ir

from enzyme_mlir.backends.cpu import cells, copies, generic, passes
from enzyme_mlir.ir import build, rewrite, types, walk

_MANUAL = "bufferization.manual_deallocation"
_BUFFERIZE = (
    "one-shot-bufferize{bufferize-function-boundaries allow-return-allocs-from-loops"
    " function-boundary-type-conversion=identity-layout-map}"
)


def has_tensors(module: ir.Operation) -> bool:
    for op in walk.nested(module):
        if op.name == "func.func":
            signature = walk.function_type(op)
            found = [*signature.inputs, *signature.results]
        else:
            found = op.results.types
        if any(isinstance(t, (ir.RankedTensorType, ir.UnrankedTensorType)) for t in found):
            return True
    return False


def bufferize(module: ir.Operation) -> None:
    """Fuse and bufferize the tensors in `module`, and free their buffers."""
    passes.run(module, "canonicalize", "convert-elementwise-to-linalg")
    _fill_splats(module)
    passes.run(module, "linalg-fuse-elementwise-ops", "canonicalize", "cse")
    for op in walk.named(module, "memref.alloc", "memref.dealloc"):
        op.attributes[_MANUAL] = ir.UnitAttr.get()
    copies.lower_accesses(module)
    _retype_results(module, _hidden)
    passes.run(
        module,
        _BUFFERIZE,
        "drop-equivalent-buffer-results",
        "scf-forall-to-for",
        "ownership-based-buffer-deallocation",
    )
    _retype_results(module, _revealed)
    passes.run(
        module,
        "canonicalize",
        "buffer-deallocation-simplification",
        "bufferization-lower-deallocations",
        "convert-bufferization-to-memref",
        "linalg-generalize-named-ops",
        "cse",
        "canonicalize",
    )


def _fill_splats(module: ir.Operation) -> None:
    """Compute splats in loops, which fuse, and keep large ones out of the program's data."""
    for op in walk.named(module, "tensor.splat", "arith.constant"):
        type_ = op.result.type
        if not types.is_tensor(type_):
            continue
        extents, cell = types.shape(type_), types.cell(type_)
        with build.before(op):
            if op.name == "tensor.splat":
                scalar, *sizes = op.operands
            elif _is_large_splat(dense := op.attributes["value"], extents):
                attributes = {"value": ir.DenseElementsAttr(dense).get_splat_value()}
                scalar, sizes = build.value("arith.constant", [], cell, attributes), []
            else:
                continue
            empty = build.empty(build.join_extents(extents, sizes), cell)
            filled = generic.elementwise([], empty, lambda _, scalar=scalar: scalar)  # type: ignore[misc]
        rewrite.replace(op, [filled.result])


def _is_large_splat(dense: ir.Attribute, extents: list[int]) -> bool:
    return (
        isinstance(dense, (ir.DenseFPElementsAttr, ir.DenseIntElementsAttr))
        and dense.is_splat
        and math.prod(extents) > cells.MAX_ELEMENTS
    )


def _hidden(type_: ir.Type) -> ir.Type:
    is_buffer = isinstance(type_, (ir.MemRefType, ir.UnrankedMemRefType))
    return ir.TupleType.get_tuple([type_]) if is_buffer else type_


def _revealed(type_: ir.Type) -> ir.Type:
    return type_.get_type(0) if isinstance(type_, ir.TupleType) else type_


def _retype_results(module: ir.Operation, retype: Callable[[ir.Type], ir.Type]) -> None:
    """Change the types that functions return, with a cast on either side of each return."""
    cast = "builtin.unrealized_conversion_cast"
    for op in walk.named(module, "func.func", "func.return", "func.call"):
        if op.name == "func.func":
            old = walk.function_type(op)
            new = ir.FunctionType.get(old.inputs, [*map(retype, old.results)])
            op.attributes["function_type"] = ir.TypeAttr.get(new)
        elif op.name == "func.return":
            for position, operand in enumerate(op.operands):
                if (type_ := retype(operand.type)) != operand.type:
                    with build.before(op):
                        op.operands[position] = build.value(cast, [operand], type_)
        else:
            for result in op.results:
                if (type_ := retype(result.type)) != result.type:
                    with build.after(op):
                        restored = build.op(cast, [result], [result.type])
                    result.replace_all_uses_except(restored.result, restored)
                    result.set_type(type_)
