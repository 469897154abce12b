"""Building ops of the `llvm` dialect on pointers and aggregates."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.errors import Error, position_of
from enzyme_mlir.ir import build, types

DYNAMIC_INDEX = -(1 << 31)
_C_TYPES = {"calloc": "ptr (i64, i64)", "free": "void (ptr)"}


def pointer() -> ir.Type:
    return ir.Type.parse("!llvm.ptr")


def fastmath(op: ir.Operation) -> dict[str, ir.Attribute]:
    """Return the fast-math flags of an `llvm` op as `arith` spells them."""
    flags = str(op.attributes.get("fastmathFlags", "<none>")).partition("<")[2]
    return {} if flags == "none>" else {"fastmath": ir.Attribute.parse(f"#arith.fastmath<{flags}")}


def is_volatile(access: ir.Operation) -> bool:
    """Whether a load or store is volatile or atomic, so that its memory may change unseen."""
    ordering = access.attributes.get("ordering")
    is_atomic = isinstance(ordering, ir.IntegerAttr) and ordering.value > 0
    return is_atomic or "volatile_" in access.attributes


def as_i64(number: ir.Value) -> ir.Value:
    """Widen an unsigned integer."""
    wide = types.integer(64)
    return number if number.type == wide else build.value("arith.extui", [number], wide)


def address(handle: ir.Value) -> ir.Value:
    return build.value("llvm.ptrtoint", [handle], types.integer(64))


def address_of(symbol: str) -> ir.Value:
    name = {"global_name": ir.FlatSymbolRefAttr.get(symbol)}
    return build.value("llvm.mlir.addressof", [], pointer(), name)


def element_pointer(base: ir.Value, element: ir.Type, indices: Sequence[build.Extent]) -> ir.Value:
    """Build an `llvm.getelementptr`."""
    static = [index if isinstance(index, int) else DYNAMIC_INDEX for index in indices]
    attributes = {
        "elem_type": ir.TypeAttr.get(element),
        "rawConstantIndices": ir.DenseI32ArrayAttr.get(static),
    }
    dynamic = [index for index in indices if not isinstance(index, int)]
    return build.value("llvm.getelementptr", [base, *dynamic], attributes=attributes)


def size_of(element: ir.Type, count: ir.Value) -> ir.Value:
    """Return the bytes that `count` elements take, in whatever data layout the target has."""
    return address(element_pointer(build.value("llvm.mlir.zero", [], pointer()), element, [count]))


def alloca(element: ir.Type) -> ir.Value:
    one = build.value("llvm.mlir.constant", [], types.integer(64), {"value": build.i64(1)})
    return build.value("llvm.alloca", [one], pointer(), {"elem_type": ir.TypeAttr.get(element)})


def load(source: ir.Value, type_: ir.Type, attributes: build.Attributes | None = None) -> ir.Value:
    return build.value("llvm.load", [source], type_, attributes)


def store(stored: ir.Value, target: ir.Value, attributes: build.Attributes | None = None) -> None:
    build.op("llvm.store", [stored, target], attributes=attributes)


def clear(target: ir.Value, size: ir.Value) -> None:
    operands = [target, build.constant(0, types.integer(8)), size]
    build.op("llvm.intr.memset", operands, attributes={"isVolatile": ir.BoolAttr.get(False)})


def member(aggregate: ir.Value, position: int) -> ir.Value:
    type_, where = types.members(aggregate.type)[position], {"position": build.i64s([position])}
    return build.value("llvm.extractvalue", [aggregate], type_, where)


def aggregate(members: Sequence[ir.Value], type_: ir.Type) -> ir.Value:
    made = build.constant(0, type_)
    for position, part in enumerate(members):
        where = {"position": build.i64s([position])}
        made = build.value("llvm.insertvalue", [made, part], attributes=where)
    return made


def call_c(name: str, operands: Sequence[ir.Value]) -> ir.Operation:
    """Call `calloc` or `free`, having declared it if the module does not."""
    type_ = ir.TypeAttr.get(ir.Type.parse(f"!llvm.func<{_C_TYPES[name]}>"))
    module = ir.InsertionPoint.current.block.owner.operation
    while not module.name.endswith(".module"):
        module = module.block.owner.operation
    table = ir.SymbolTable(module)
    if name not in table:
        with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
            declaration = {"sym_name": ir.StringAttr.get(name), "function_type": type_}
            build.op("llvm.func", attributes=declaration, regions=1)
    elif table[name].attributes.get("function_type") != type_:
        problem = f"shadow memory needs @{name} to be an llvm.func of type {_C_TYPES[name]}"
        raise Error(problem, position_of(table[name].location))
    return call(name, operands, [pointer()] * (name == "calloc"))


def call(name: str, operands: Sequence[ir.Value], results: Sequence[ir.Type]) -> ir.Operation:
    attributes = {
        "callee": ir.FlatSymbolRefAttr.get(name),
        "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
        **build.segment_sizes(len(operands), 0),
    }
    return build.op("llvm.call", operands, results, attributes)
