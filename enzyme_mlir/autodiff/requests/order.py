"""The limit on how deeply requests nest. Each level may double the code, or worse."""

from __future__ import annotations

from collections.abc import Collection

from mlir import ir

from enzyme_mlir.autodiff.references import reachable, referenced_names
from enzyme_mlir.dialect.callees import symbols_of
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import walk

MAX_ORDER = 16


def check_order(module: ir.Operation, requests: Collection[str]) -> None:
    """Refuse ops named in `requests` that nest too deeply, before any work is spent on them."""
    if len(walk.named(module, *requests)) <= MAX_ORDER:
        return
    orders: dict[str, int] = {}
    for symbol in reachable(module, symbols_of(module).values()):
        order = max((orders.get(name, 0) for name in referenced_names(symbol)), default=0)
        for op in walk.named(symbol, *requests):
            order = max(order, 1 + orders.get(walk.text(op, "fn"), 0))
            if order > MAX_ORDER:
                raise error_at(op, f"requests are nested more than {MAX_ORDER} deep")
        orders[walk.symbol_name(symbol)] = order
