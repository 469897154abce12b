"""JAX's transformations, done by our passes on StableHLO and put back into the caller's program."""

from enzyme_mlir.dialect.jaxlib import require as _require

_require()

from enzyme_mlir.jax import execution  # noqa: E402, F401 (rules)
from enzyme_mlir.jax.api import (  # noqa: E402
    apply_passes,
    grad,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    linearize,
    value_and_grad,
    vjp,
    vmap,
)
from enzyme_mlir.jax.effects import checkify_rule  # noqa: E402, F401 (rules)
from enzyme_mlir.jax.transforms import composition  # noqa: E402, F401 (rules)

__all__ = [
    "apply_passes",
    "grad",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "linearize",
    "value_and_grad",
    "vjp",
    "vmap",
]
