"""Lets linalg's named products and convolutions round once for each term, as every BLAS does.

    linalg.matmul   =>   linalg.generic { mulf fastmath<contract>, addf fastmath<contract> }

Their author writes no body, and so has nowhere to put the flag. The sums keep their order.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import linalg, walk


def allow_fused_products(module: ir.Operation) -> None:
    flags, changed = ir.Attribute.parse("#arith.fastmath<contract>"), False
    for op in walk.named(module, "arith.mulf"):
        owner, users = op.block.owner.operation, walk.users(op.result)
        is_named = owner.name.startswith("linalg.") and owner.name not in _WRITTEN_BODIES
        is_wide = isinstance(op.result.type, (ir.F32Type, ir.F64Type))
        if is_named and is_wide and [x.name for x in users] == ["arith.addf"]:
            op.attributes["fastmath"] = users[0].attributes["fastmath"] = flags
            changed = True
    if changed:  # The text of a named op would not show the flags.
        run_passes(module, "linalg-generalize-named-ops")


_WRITTEN_BODIES = frozenset({linalg.GENERIC, "linalg.map", "linalg.reduce"})
