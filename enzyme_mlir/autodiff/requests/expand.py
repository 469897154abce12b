"""From any mix of enzyme ops to stock MLIR."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.lower import LOWERED, lower_to_stock
from enzyme_mlir.autodiff.prepare.truncations import keep_truncations
from enzyme_mlir.autodiff.requests.expander import REQUESTS, Target, expand_requests
from enzyme_mlir.autodiff.requests.regions import outline_regions
from enzyme_mlir.autodiff.stablehlo import raise_module
from enzyme_mlir.autodiff.tidy.allocas import place_allocas
from enzyme_mlir.autodiff.tidy.simplify import simplify
from enzyme_mlir.dialect.callees import FUNCTIONS
from enzyme_mlir.dialect.diagnostics import mlir_errors
from enzyme_mlir.dialect.generated_ops import VIEWS
from enzyme_mlir.errors import error_at
from enzyme_mlir.frontends.llvm.c_interface import refuse_c_interface
from enzyme_mlir.ir import hlo, walk

__all__ = ["REQUESTS", "expand", "expand_all_requests"]


def expand_all_requests(module: ir.Operation, target: Target = None) -> list[ir.Operation]:
    """Expand every request in a valid module, and leave only enzyme ops that can be lowered.

    Return the functions that the requests became calls of.
    """
    refuse_c_interface(module)
    with module.context, module.location, mlir_errors():
        outline_regions(module)
        made = expand_requests(module, REQUESTS, target=target)
    for op in walk.named(module, *(VIEWS.keys() - LOWERED)):
        raise error_at(op, f"'{op.name}' has no expansion into stock ops")
    return made


def expand(module: ir.Operation) -> None:
    """Expand every request in a valid module, and leave only ops that stock `mlir-opt` knows."""
    has_stablehlo = hlo.holds_hlo(module)
    keep_truncations(module)
    made = expand_all_requests(module)
    # A new function is simplified already, and stays so unless something in it is rewritten here.
    finished = {x for x in made if not has_stablehlo and not walk.named(x, *LOWERED)}
    with module.context, module.location, mlir_errors():
        for inner in walk.named(module, "builtin.module") if has_stablehlo else ():
            raise_module(inner)
        lower_to_stock(module)
        for function in walk.named(module, *FUNCTIONS, "gpu.func"):
            if function not in finished:
                simplify(function)
        place_allocas(module)
