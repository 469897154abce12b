"""The functions of the runtime that compiled code may call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from enzyme_mlir.runtime import pool, stack, support

ALLOCATE = "_mlir_memref_to_llvm_aligned_alloc"
FREE = "_mlir_memref_to_llvm_free"
FAIL = "_mlir_enzyme_fail"
SHIELD = "_mlir_enzyme_shield"
UNSHIELD = "_mlir_enzyme_unshield"
SHARE = "_mlir_enzyme_share"
STACK_LIMIT = "_mlir_enzyme_stack_limit"


def _from_support(name: str) -> int:
    return support.support().symbols[name]


FUNCTIONS: dict[str, Callable[[], int]] = {
    **{name: partial(_from_support, name) for name in (ALLOCATE, FREE, FAIL, SHIELD, UNSHIELD)},
    SHARE: lambda: pool.pool().share,
    STACK_LIMIT: stack.limit_address,
}
"""How to find the address of each. A part of the runtime is compiled when first asked for."""
