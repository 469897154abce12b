"""Lets linalg's named products and convolutions round once for each term, as every BLAS does.

    linalg.matmul   =>   linalg.generic { mulf fastmath<contract>, addf fastmath<contract> }

Their author writes no body, and so has nowhere to put the flag. The sums keep their order.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import linalg, walk

_WRITTEN_BODIES = frozenset({linalg.GENERIC, "linalg.map", "linalg.reduce"})


def allow_fused_products(module: ir.Operation) -> None:
    products = list(filter(_is_term_of_named_op, walk.named(module, "arith.mulf")))
    for op in (x for product in products for x in (product, *walk.users(product.result))):
        if not walk.has_fastmath(op, "contract"):
            op.attributes["fastmath"] = ir.Attribute.parse("#arith.fastmath<contract>")
    if products:  # The text of a named op would not show the flags.
        run_passes(module, "linalg-generalize-named-ops")


def _is_term_of_named_op(product: ir.Operation) -> bool:
    owner = product.block.owner.operation.name
    return (
        owner.startswith("linalg.")
        and owner not in _WRITTEN_BODIES
        and isinstance(product.result.type, (ir.F32Type, ir.F64Type))
        and [x.name for x in walk.users(product.result)] == ["arith.addf"]
    )
