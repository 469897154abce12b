"""MLIR folds a cast from `index` and back to nothing, even where the first one drops bits.

%byte = arith.index_cast %i : index to i8   ==>   %long = arith.index_cast %i : index to i64
                                                  %byte = arith.trunci %long : i64 to i8
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.ir import build, rewrite, types


def keep_truncations(root: ir.Operation) -> None:
    rewrite.apply_to_values(root, ("arith.index_cast", "arith.index_castui"), _through_i64)


def _through_i64(op: ir.Operation) -> ir.Value | None:
    element = types.element_or_self(type_ := op.result.type)
    if not isinstance(element, ir.IntegerType) or element.width >= 64:
        return None
    long = build.value(op.name, op.operands, types.with_element(type_, types.integer(64)))
    return build.value("arith.trunci", [long], type_)
