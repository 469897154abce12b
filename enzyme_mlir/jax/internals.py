"""All that we take from `jax._src`, because JAX's public modules lack it in some version."""

from __future__ import annotations

import sys
from typing import Any

from jax._src.ad_checkpoint import CheckpointName as CheckpointName
from jax._src.ad_checkpoint import RematTraced as RematTraced
from jax._src.api_util import InternalFloatingPointError as InternalFloatingPointError
from jax._src.callback import IOEffect as IOEffect
from jax._src.callback import OrderedIOEffect as OrderedIOEffect
from jax._src.checkify import ErrorEffect as ErrorEffect
from jax._src.checkify import checkify_jaxpr as checkify_jaxpr
from jax._src.checkify import error_checks as error_checks
from jax._src.config import _check_vma
from jax._src.config import traceback_filtering as traceback_filtering
from jax._src.core import DropVar as DropVar
from jax._src.core import InternalMutableArrayEffect
from jax._src.core import NamedAxisEffect as NamedAxisEffect
from jax._src.core import extend_axis_env_nd as extend_axis_env_nd
from jax._src.core import get_axis_env as get_axis_env
from jax._src.core import no_axis_name as no_axis_name
from jax._src.core import unsafe_get_trace_stack as unsafe_get_trace_stack
from jax._src.debugging import debug_effect as debug_effect
from jax._src.dispatch import (
    prim_requires_devices_during_lowering as prim_requires_devices_during_lowering,
)
from jax._src.effects import remat_allowed_effects as remat_allowed_effects
from jax._src.interpreters.ad import LinearizeTracer as LinearizeTracer
from jax._src.interpreters.ad import fallback_linearize_rule as fallback_linearize_rule
from jax._src.interpreters.ad import jvp_jaxpr as jvp_jaxpr
from jax._src.interpreters.ad import primitive_linearizations as primitive_linearizations
from jax._src.interpreters.batching import BatchTracer as BatchTracer
from jax._src.interpreters.batching import batch_jaxpr2 as batch_jaxpr2
from jax._src.interpreters.partial_eval import DynamicJaxprTracer
from jax._src.interpreters.partial_eval import (
    partial_eval_jaxpr_nounits as partial_eval_jaxpr_nounits,
)
from jax._src.interpreters.partial_eval import separate_consts as separate_consts
from jax._src.source_info_util import user_frame as user_frame
from jax._src.state.discharge import register_discharge_rule as register_discharge_rule
from jax._src.state.types import AccumEffect, ReadEffect, WriteEffect
from jax._src.util import cache as cache
from jax._src.util import weakref_cache_key_types as weakref_cache_key_types
from jax._src.util import weakref_lru_cache as weakref_lru_cache
from jax._src.xla_bridge import canonicalize_platform as canonicalize_platform
from jax.extend.core import Primitive

checks_variance = _check_vma
"""Whether the types under this `shard_map` say over which axes a value varies."""

WRITE_EFFECTS = WriteEffect, AccumEffect
REF_EFFECTS = *WRITE_EFFECTS, ReadEffect, InternalMutableArrayEffect

NAMES: dict[Primitive, str] = {
    value: value.name
    for name, module in list(sys.modules.items())
    if name.startswith("jax._src.") and not name.startswith("jax._src.pallas")
    for value in vars(module).values()
    if isinstance(value, Primitive)
}
"""JAX's own primitives. A library's may have the same names, and are not among these."""


def has_ended(value: Any) -> bool:
    """Whether it is a tracer of a finished jaxpr, whose weak table JAX swaps for an empty dict."""
    is_staged = isinstance(value, DynamicJaxprTracer)
    return is_staged and type(value._trace.frame.constid_to_tracer) is dict
