"""Opaque equations, which cross our passes as custom calls and are lowered by JAX afterwards.

%y = stablehlo.custom_call @enzyme.jax(%x) {backend_config = "0"}
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import count

import jax
from jax.dtypes import extended, issubdtype, prng_key
from jax.extend.core import JaxprEqn
from jax.interpreters import mlir
from mlir import ir

from enzyme_mlir.dialect import jaxlib
from enzyme_mlir.dialect.jaxlib import JaxlibObject
from enzyme_mlir.errors import Error
from enzyme_mlir.ir import walk
from enzyme_mlir.jax import rules, tracing
from enzyme_mlir.jax.internals import ordered_effects
from enzyme_mlir.jax.primitives import name_in_jax
from enzyme_mlir.jax.rewriting import Lowering
from enzyme_mlir.jax.rules import Batched, Positions
from enzyme_mlir.jax.tracing import Traced

TARGET = "enzyme.jax"


@dataclass(frozen=True)
class Opaque:
    equation: JaxprEqn
    in_batch: bool
    """Whether a `vmap` is around it."""
    variations: tuple[Positions, ...] = ()
    """The operands that vary in each derivative around it, from the innermost out."""

    def function(self) -> Traced:
        """Return what it computes, which inside a derivative is for its rule to say."""
        try:
            return reduce(rules.primal, self.variations, tracing.applied(self.equation))
        except TypeError as error:
            problem = f"cannot differentiate '{tracing.title(self.equation)}': {error}"
            raise Error(problem, tracing.users_position(self.equation)) from error


@dataclass
class Table:
    """The opaque equations of one outermost request, by the numbers that their ops carry."""

    ctx: JaxlibObject
    entries: list[Opaque] = field(default_factory=list)
    numbers: Iterator[int] = field(default_factory=count)
    """For naming the functions of their rules."""
    batches: dict[tuple[object, ...], Batched | Exception] = field(default_factory=dict)
    """What their batching rules gave, since both the analysis of lanes and the batch ask."""

    def __getitem__(self, op: ir.Operation) -> Opaque:
        return self.entries[int(walk.text(op, "backend_config"))]

    def __setitem__(self, op: ir.Operation, entry: Opaque) -> None:
        op.attributes["backend_config"] = ir.StringAttr.get(str(len(self.entries)))
        self.entries.append(entry)

    def lower(self, op: JaxlibObject) -> Sequence[JaxlibObject]:
        """Build a call of JAX's own lowering of one of our custom calls, once back in jaxlib."""
        function = self.entries[int(op.attributes["backend_config"].value)].function()
        ctx = self.ctx.replace(
            avals_in=function.inputs, avals_out=function.outputs, tokens_out=None, const_lowering={}
        )
        operands, body = list(op.operands), mlir.lower_fun(function.call)
        name = jaxlib.define(ctx, "opaque", [x.type for x in operands], lambda x: body(ctx, *x))
        return jaxlib.create("func.call", operands, [x.type for x in op.results], {"callee": name})


current: ContextVar[Table] = ContextVar("opaque equations")


@contextmanager
def new_table(ctx: JaxlibObject) -> Iterator[Table]:
    token = current.set(Table(ctx))
    try:
        yield current.get()
    finally:
        current.reset(token)


def is_on_arrays(equation: JaxprEqn) -> bool:
    values = [*equation.invars, *equation.outvars]
    return all(isinstance(x.aval, jax.core.ShapedArray) for x in values)


def _obstacle(equation: JaxprEqn) -> str | None:
    name = name_in_jax(equation.primitive)
    if not is_on_arrays(equation):
        return "it takes or gives more than arrays"
    for dtype in (x.aval.dtype for x in [*equation.invars, *equation.outvars]):
        if issubdtype(dtype, extended) and not issubdtype(dtype, prng_key):
            return f"the dtype {dtype} has rules of its own"
    if name == "check" or ordered_effects.filter_in(equation.effects):
        return "a rule may have no checks and no ordered effects"
    devices = getattr(current.get().ctx.module_context.axis_context, "num_devices", None)
    if name == "shard_map" and devices not in (None, equation.params["mesh"].size):
        return "no argument is sharded over its mesh"
    return None


def lowering(equation: JaxprEqn, in_batch: bool) -> Lowering:
    """Return the lowering of an equation to the custom call that stands for it."""
    if obstacle := _obstacle(equation):
        problem = f"cannot transform '{tracing.title(equation)}': {obstacle}"
        raise Error(problem, tracing.users_position(equation))
    return partial(_emit, Opaque(equation, in_batch))


def _emit(entry: Opaque, _: JaxlibObject, *operands: JaxlibObject) -> Sequence[JaxlibObject]:
    equation, entries = entry.equation, current.get().entries
    attributes = {
        "call_target_name": json.dumps(TARGET),
        "backend_config": json.dumps(str(len(entries))),
        "has_side_effect": json.dumps(bool(tracing.side_effects(equation.effects))),
    }
    entries.append(entry)
    results = [tracing.tensor_type(x.aval) for x in equation.outvars]
    return jaxlib.create("stablehlo.custom_call", operands, results, attributes)
