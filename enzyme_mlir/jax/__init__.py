"""JAX's transformations, done by our passes on StableHLO and put back into the caller's program."""

from enzyme_mlir.dialect.jaxlib import require as _require

_require()

from enzyme_mlir.jax import checkify_rule, opaque_rules  # noqa: E402, F401 (register rules)
from enzyme_mlir.jax.derivatives import grad, jacfwd, jacrev, jvp, value_and_grad, vjp  # noqa: E402
from enzyme_mlir.jax.mapping import apply_passes, vmap  # noqa: E402

__all__ = ["apply_passes", "grad", "jacfwd", "jacrev", "jvp", "value_and_grad", "vjp", "vmap"]
