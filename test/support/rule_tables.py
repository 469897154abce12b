"""Every table of rules, by the name that the tests know it by."""

import enzyme_mlir.autodiff.rules  # noqa: F401 (fills the tables)
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse

TABLES = {name: x for name, x in vars(registry).items() if isinstance(x, registry.Table)}
TABLES |= {"forward": Forward.rules, "reverse": Reverse.rules, "batch": Batch.rules}
