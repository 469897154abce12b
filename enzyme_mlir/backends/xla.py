"""The stages that make pure StableHLO of `@main` and what it calls, which is what XLA compiles."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.attributes import Consumer, refuse_attributes
from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.rules.stablehlo.common import is_on_elements
from enzyme_mlir.autodiff.rules.stablehlo.reduce import depends_on_schedule
from enzyme_mlir.autodiff.stablehlo import raise_functions
from enzyme_mlir.autodiff.stablehlo.lane_max import drop_lane_maxima
from enzyme_mlir.dialect import custom_rules
from enzyme_mlir.dialect.callees import symbols_of
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, hlo, rewrite, walk

_OUR_ATTRIBUTES = (*custom_rules.ATTRIBUTES, "no_inline", hlo.SHARED_TIES, hlo.PROMISED)


def prepare_for_xla(module: ir.Operation) -> None:
    """Refuse what XLA cannot run, and drop what only a derivative would read."""
    functions = (op for op in walk.ops(walk.body(module)) if op.name == "func.func")
    defined = {walk.symbol_name(op) for op in functions if walk.has_body(op)}
    drop_lane_maxima(module)
    for op in walk.nested(module):
        refuse_attributes(op, Consumer.XLA)
        rewrite.discard(op, *_OUR_ATTRIBUTES)
        if op.name.startswith("check."):
            raise error_at(op, f"XLA cannot run '{op.name}'")
        if op.name == "func.call" and walk.text(op, "callee") not in defined:
            raise error_at(op, f"XLA cannot call {op.attributes['callee']}, which has no body")
        if op.name == "enzyme.ignore_derivatives":
            rewrite.replace(op, list(op.operands))


def fix_reduction_order(module: ir.Operation) -> None:
    """Reduce as the derivatives of a function do, wherever XLA's own way could differ.

    stablehlo.reduce(%x init: %k) add   ==>   stablehlo.add %k, (stablehlo.reduce(%x init: 0) add)
    """
    symbols = Symbols(module)
    for op in walk.named(module, "stablehlo.reduce", "stablehlo.reduce_window"):
        is_plain = hlo.is_static(op) and all(map(is_on_elements, walk.ops(walk.body(op))[:-1]))
        if is_plain and depends_on_schedule(op):
            with build.before(op):
                registry.expansion[op.name](symbols, op)


def raise_to_stablehlo(module: ir.Operation) -> None:
    """Leave only StableHLO in `@main` and its callees, and no other function.

    scf.for { arith.mulf }   ==>   stablehlo.while { stablehlo.multiply }
    """
    main, symbols = symbols_of(module).get("main"), Symbols(module)
    if main is None or main.name != "func.func" or not walk.has_body(main):
        raise error_at(module, "XLA needs a 'func.func' @main with a body")
    raise_functions(symbols, main, lambda root: post_order([root], symbols.definitions))
    needed = set(post_order([main], symbols.definitions))
    for function in walk.named(module, "func.func"):
        if function not in needed:
            function.erase()
