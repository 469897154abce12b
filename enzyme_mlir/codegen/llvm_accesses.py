"""The accesses to memory that MLIR's conversion to LLVM aborts on or gets wrong."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.codegen import simd
from enzyme_mlir.dialect.generated_ops import AtomicKind
from enzyme_mlir.ir import buffers, build, rewrite, types, walk

_PRODUCTS = {AtomicKind.MULF.value: "arith.mulf", AtomicKind.MULI.value: "arith.muli"}


def mend_accesses(module: ir.Operation) -> None:
    rewrite.apply(module, _REWRITES)


def _as_integers(buffer: ir.Value, bits: int) -> ir.Value:
    """View the elements of `buffer` as integers. Both types have the same descriptor in LLVM."""
    old = ir.MemRefType(buffer.type)
    new = ir.MemRefType.get(old.shape, types.integer(bits), old.layout, old.memory_space)
    return build.value("builtin.unrealized_conversion_cast", [buffer], new)


def _is_narrow(type_: ir.Type) -> bool:
    return isinstance(type_, ir.IntegerType) and type_.width < 8


def _load(op: ir.Operation) -> list[ir.Value] | None:
    """Load bits with the byte that holds them."""
    if not _is_narrow(op.result.type):
        return None
    buffer, *indices = op.operands
    byte = buffers.load(_as_integers(buffer, 8), indices)
    if op.result.type == types.integer(1):  # LLVM would truncate strided bytes a lane at a time.
        return [build.cmpi("ne", byte, build.constant(0, byte.type))]
    return [build.value("arith.trunci", [byte], op.result.type)]


def _store(op: ir.Operation) -> list[ir.Value] | None:
    bits, buffer, *indices = op.operands
    if not _is_narrow(bits.type):
        return None
    byte = build.value("arith.extui", [bits], types.integer(8))
    buffers.write(byte, _as_integers(buffer, 8), indices)
    return []


def _compare_and_swap(op: ir.Operation) -> list[ir.Value] | None:
    """Build an atomic update that LLVM lacks as a loop on integers, the only type it can swap."""
    element, is_generic = op.result.type, op.name == "memref.generic_atomic_rmw"
    product = None if is_generic else _PRODUCTS.get(ir.IntegerAttr(op.attributes["kind"]).value)
    if not is_generic and product is None:
        return None
    buffer, *indices = list(op.operands)[not is_generic :]
    bits = types.integer(simd.width(element))
    place = [_as_integers(buffer, simd.width(element)), *indices]
    loop = build.op("memref.generic_atomic_rmw", place, [bits], regions=1)
    with ir.InsertionPoint(body := build.block(loop, [bits])):
        old = build.value("arith.bitcast", [body.arguments[0]], element)
        if product is None:
            (new,) = rewrite.move_block(walk.body(op), [old])
        else:
            new = build.value(product, [old, op.operands[0]])
        build.op("memref.atomic_yield", [build.value("arith.bitcast", [new], bits)])
    return [build.value("arith.bitcast", [loop.result], element)]


def expand_shape(op: ir.Operation) -> list[ir.Value] | None:
    """Spell out the strides, since MLIR allows one dimension to expand into one dynamic extent."""
    source, *sizes = op.operands
    if len(sizes) < 2:
        return None
    extents = build.join_extents(walk.integers(op, "static_output_shape"), sizes)
    groups = [ir.ArrayAttr(group) for group in ir.ArrayAttr(op.attributes["reassociation"])]
    kinds = [types.memref([], types.element(source.type), like=source.type)]
    kinds += [types.index()] * (1 + 2 * len(groups))
    base, offset, *rest = build.op("memref.extract_strided_metadata", [source], kinds).results
    strides: list[build.Extent] = []
    for group, stride in reversed(list(zip(groups, rest[len(groups) :], strict=True))):
        for axis in reversed(list(group)):
            strides.insert(0, stride)
            stride = build.arith("muli", stride, extents[int(axis)])
    loose = types.any_layout(op.result.type)
    view = buffers.Slice([offset], extents, strides).apply("memref.reinterpret_cast", [base], loose)
    return [buffers.cast(view, op.result.type)]


_REWRITES = {
    "memref.atomic_rmw": _compare_and_swap,
    "memref.expand_shape": expand_shape,
    "memref.generic_atomic_rmw": _compare_and_swap,
    "memref.load": _load,
    "memref.store": _store,
}
