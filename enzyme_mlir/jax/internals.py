"""All that we take from `jax._src`, because JAX's public modules lack it in some version."""

from __future__ import annotations

import sys

from jax._src.ad_checkpoint import RematTraced
from jax._src.checkify import checkify_jaxpr, error_checks
from jax._src.core import NamedAxisEffect
from jax._src.effects import ordered_effects
from jax._src.interpreters.ad import jvp_jaxpr
from jax._src.interpreters.batching import BatchTracer
from jax.extend.core import Primitive

__all__ = [
    "NAMES",
    "BatchTracer",
    "NamedAxisEffect",
    "RematTraced",
    "checkify_jaxpr",
    "error_checks",
    "jvp_jaxpr",
    "ordered_effects",
]

NAMES: dict[Primitive, str] = {
    value: value.name
    for name, module in list(sys.modules.items())
    if name.startswith("jax._src.") and not name.startswith("jax._src.pallas")
    for value in vars(module).values()
    if isinstance(value, Primitive)
}
"""JAX's own primitives. A library's may have the same names, and are not among these."""
