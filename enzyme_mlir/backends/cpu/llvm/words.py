"""Building checks, functions and arithmetic on 64-bit words in the LLVM dialect."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mlir import ir

from enzyme_mlir.ir import build, types

PREDICATES = "eq ne slt sle sgt sge ult ule ugt uge".split()


def constant(number: int, type_: ir.Type) -> ir.Value:
    """Build an integer, or a vector that has it in every element."""
    value = build.number_attribute(number, types.element_or_self(type_))
    if isinstance(type_, ir.VectorType):
        value = ir.DenseElementsAttr.get_splat(type_, value)
    return build.value("llvm.mlir.constant", [], type_, {"value": value})


def icmp(predicate: str, a: ir.Value, b: ir.Value) -> ir.Value:
    result = types.with_element(a.type, types.integer(1))
    return build.value(
        "llvm.icmp", [a, b], result, {"predicate": build.i64(PREDICATES.index(predicate))}
    )


def refuse(is_wrong: ir.Value, message: str) -> None:
    """Build a run-time check."""
    build.require(binary("xor", is_wrong, constant(1, is_wrong.type)), message)


def word(number: int) -> ir.Value:
    return constant(number, types.integer(64))


def binary(name: str, a: ir.Value, b: ir.Value) -> ir.Value:
    return build.value(f"llvm.{name}", [a, b])


def select(condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    return build.value("llvm.select", [condition, a, b], a.type)


def widened(number: ir.Value) -> ir.Value:
    wide = types.integer(64)
    return number if number.type == wide else build.value("llvm.zext", [number], wide)


def element_of(vector: ir.Value, position: int) -> ir.Value:
    return build.value(
        "llvm.extractelement", [vector, word(position)], types.element_or_self(vector.type)
    )


def struct(members: Iterable[ir.Type]) -> ir.Type:
    return ir.Type.parse(f"!llvm.struct<({', '.join(map(str, members))})>")


def function(name: str, inputs: Sequence[ir.Type], result: str = "void") -> ir.Operation:
    """Build a function with an empty entry block."""
    type_ = ir.Attribute.parse(f"!llvm.func<{result} ({', '.join(map(str, inputs))})>")
    attributes = {"sym_name": ir.StringAttr.get(name), "function_type": type_}
    made = build.op("llvm.func", attributes=attributes, regions=1)
    build.block(made, inputs)
    return made


def make_internal(symbol: ir.Operation) -> None:
    symbol.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
