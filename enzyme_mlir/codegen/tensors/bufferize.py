"""Giving buffers to the tensors that did not fit in registers, and freeing them.

                                        %m = memref.alloc(%n)
    %t = generic outs(empty(%n))   =>   generic outs(%m)
    %x = tensor.extract %t[%i]          %x = memref.load %m[%i]
                                        memref.dealloc %m

MLIR's deallocation owns the buffers that bufferization makes. The program's own buffers are kept
from it: it would free them twice, and would copy those that a function returns. So meanwhile their
allocations are marked, and a function returns them wrapped in a tuple.
"""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.analysis.joins import LOOPS
from enzyme_mlir.codegen.tensors import copies
from enzyme_mlir.codegen.tensors.to_linalg import has_tensors
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import buffers, build, rewrite, types, walk

_MANUAL = "bufferization.manual_deallocation"
_OWN_CAST = "enzyme.own_cast"
"""Tells the program's casts from those that bufferization makes."""
_BUFFERIZE = (
    "one-shot-bufferize{bufferize-function-boundaries allow-return-allocs-from-loops"
    " function-boundary-type-conversion=identity-layout-map}"
)


def bufferize(module: ir.Operation) -> None:
    if not has_tensors(module):
        return
    for op in walk.named(module, "memref.alloc", "memref.dealloc"):
        if copies.MOVED not in op.attributes:
            op.attributes[_MANUAL] = ir.UnitAttr.get()
    copies.lower_accesses(module)
    _separate(module)
    _retype_results(module, _hidden)
    for op in walk.named(module, "memref.cast"):
        op.attributes[_OWN_CAST] = ir.UnitAttr.get()
    run_passes(module, _BUFFERIZE)
    rewrite.apply(module, {"memref.cast": _compact})
    run_passes(module, "drop-equivalent-buffer-results")
    for function in filter(_may_own_buffers, walk.named(module, "func.func")):
        run_passes(function, "ownership-based-buffer-deallocation")
    _retype_results(module, _revealed)
    run_passes(
        module,
        "canonicalize",
        "buffer-deallocation-simplification",
        "bufferization-lower-deallocations",
        "convert-bufferization-to-memref",
        "linalg-generalize-named-ops",
        "cse",
        "canonicalize",
    )


def _separate(module: ir.Operation) -> None:
    """Copy a tensor that may share its buffer with another that a loop carries or a call returns.

    MLIR takes those to be distinct, and would update one in place under the other.
    """
    for end in walk.named(module, "scf.yield", "func.return"):
        holder, seen = end.block.owner.operation, set[ir.Value]()
        if holder.name not in (*LOOPS, "func.func"):
            continue
        for position, value in enumerate(end.operands):
            if not types.is_tensor(value.type):
                continue
            # MLIR does follow those that come from outside.
            names = post_order([value], _shared_with)
            own = {x for x in names if walk.definer(x) is not None and is_inside(x, holder)}
            if seen.isdisjoint(own):
                seen |= own
                continue
            with build.before(end):
                sizes = build.segment_sizes(0, 1, 0)
                copy = build.value("bufferization.alloc_tensor", [value], value.type, sizes)
                end.operands[position] = copy


def _shared_with(tensor: ir.Value) -> list[ir.Value]:
    """Return the tensors whose buffer `tensor` may be, without a write in between."""
    op, given = walk.definer(tensor), list[ir.Value]()
    if op is not None and op.name in (*copies.VIEWS, "arith.select", "func.call"):
        given = list(op.operands)
    elif op is not None and op.name in ("scf.if", "scf.index_switch"):
        given = [walk.terminator(x).operands[tensor.result_number] for x in walk.blocks(op)]
    return [x for x in given if types.is_tensor(x.type)]


def _may_own_buffers(function: ir.Operation) -> bool:
    """Others are kept from MLIR's deallocation, which refuses ops such as `llvm.intr.stacksave`."""
    makers = walk.named(function, "bufferization.clone", "func.call", "memref.alloc")
    made = [x for op in makers if _MANUAL not in op.attributes for x in op.results.types]
    return any(map(_is_buffer, [*made, *walk.function_type(function).results]))


def _compact(cast: ir.Operation) -> list[ir.Value] | None:
    """Copy a slice that is passed or returned: MLIR takes rows of dynamic length to be adjacent."""
    source, type_ = cast.operands[0], cast.result.type
    if _OWN_CAST in cast.attributes:
        rewrite.discard(cast, _OWN_CAST)
        return None
    if not types.is_memref(source.type) or types.DYNAMIC not in types.shape(type_)[1:]:
        return None
    if types.has_identity_layout(source.type) or not types.has_identity_layout(type_):
        return None
    copy = buffers.allocate_like(source)
    build.op("memref.copy", [source, copy])
    return [buffers.cast(copy, type_)]


def _is_buffer(type_: ir.Type) -> bool:
    return isinstance(type_, (ir.MemRefType, ir.UnrankedMemRefType))


def _hidden(type_: ir.Type) -> ir.Type:
    return ir.TupleType.get_tuple([type_]) if _is_buffer(type_) else type_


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
