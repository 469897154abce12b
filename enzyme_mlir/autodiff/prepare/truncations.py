"""MLIR folds a cast from `index` and back to nothing, even where the first one drops bits.

%byte = arith.index_cast %i : index to i8   ==>   %long = arith.index_cast %i : index to i64
                                                  %byte = arith.trunci %long : i64 to i8
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.ir import build, rewrite, types, walk

_CASTS = ("arith.index_cast", "arith.index_castui")


def keep_truncations(root: ir.Operation) -> None:
    for op in walk.named(root, *_CASTS):
        type_ = op.result.type
        if (
            isinstance(element := types.element_or_self(type_), ir.IntegerType)
            and element.width < 64
        ):
            with build.before(op):
                long = build.value(
                    op.name, op.operands, types.with_element(type_, types.integer(64))
                )
                rewrite.replace(op, [build.value("arith.trunci", [long], type_)])
