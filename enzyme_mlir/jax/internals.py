"""All that we take from `jax._src`, because JAX's public modules lack it in some version."""

from __future__ import annotations

import sys

from jax._src.ad_checkpoint import RematTraced as RematTraced
from jax._src.checkify import checkify_jaxpr as checkify_jaxpr
from jax._src.checkify import error_checks as error_checks
from jax._src.core import NamedAxisEffect as NamedAxisEffect
from jax._src.effects import ordered_effects as ordered_effects
from jax._src.interpreters.ad import jvp_jaxpr as jvp_jaxpr
from jax._src.interpreters.batching import BatchTracer as BatchTracer
from jax.extend.core import Primitive

NAMES: dict[Primitive, str] = {
    value: value.name
    for name, module in list(sys.modules.items())
    if name.startswith("jax._src.") and not name.startswith("jax._src.pallas")
    for value in vars(module).values()
    if isinstance(value, Primitive)
}
"""JAX's own primitives. A library's may have the same names, and are not among these."""
