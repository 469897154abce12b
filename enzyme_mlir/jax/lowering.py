"""Lowers a traced function to `Code`, keeping what JAX's own lowering erases."""

from __future__ import annotations

import json
from collections.abc import Collection, Hashable, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import mlir
from mlir import ir

from enzyme_mlir.analysis.choices import CHOOSES
from enzyme_mlir.autodiff.rules.stablehlo.rematerialization import SAVED
from enzyme_mlir.autodiff.stablehlo.shardings import drop_scalar_constraints
from enzyme_mlir.dialect import io, jaxlib
from enzyme_mlir.dialect.checkpoints import UNROLL
from enzyme_mlir.dialect.jaxlib import JaxlibObject
from enzyme_mlir.dialect.marks import ADDITIVE, BARRIER, RECOMPUTE
from enzyme_mlir.ir import build, hlo, rewrite, types, walk
from enzyme_mlir.jax import internals
from enzyme_mlir.jax.code import Body, Code, code_p, custom_calls, numbers_of, parsed
from enzyme_mlir.jax.devices.placing import as_whole
from enzyme_mlir.jax.devices.uneven_flow import hoist_sums
from enzyme_mlir.jax.equations import closures, opaque
from enzyme_mlir.jax.equations.opaque import Opaque
from enzyme_mlir.jax.jaxprs import keys, primitives, rewriting
from enzyme_mlir.jax.jaxprs.keys import Key
from enzyme_mlir.jax.jaxprs.rewriting import Lowering
from enzyme_mlir.jax.jaxprs.tracing import (
    Traced,
    bind,
    is_complex,
    is_inexact,
    side_effects,
    tensor_type,
)
from enzyme_mlir.jax.remat import Checkpoint, is_name, save_products

_TIES = [f"stablehlo.{name}" for name in "abs maximum minimum reduce scatter".split()]
_INDEXING = ("gather", "scatter", "scatter-add", "scatter-sub")
_CUSTOM_CALL = "stablehlo.custom_call"
_LINKED = "enzyme.code"
"""The target of the custom calls that stand for other code, until that is linked in."""

Values = Sequence[JaxlibObject]
Ids = Collection[int]


def lower(closed: Any) -> tuple[Code, list[Any]]:
    """Return the code of a jaxpr, and the jaxpr's constants, which are its first operands."""
    return _lower(hoist_sums(closed, _lower))


def _lower(closed: Any) -> tuple[Code, list[Any]]:
    separated, constants = internals.separate_consts(closed)
    function, survey = Traced(separated), _survey(separated.jaxpr)
    numbers: dict[Opaque, int] = {}
    uses = {
        id(equation): tuple(numbers.setdefault(call, len(numbers)) for call in calls)
        for equation, calls in survey.holes
    }
    # The subject is needed only if the key is new, and must not stay in the cache.
    key = Key(survey.key, *(uses[id(x)] for x, _ in survey.holes), subject=(function, uses))
    try:
        body = _body(key)
    finally:
        key.subject = None
    return Code(body, list(numbers), function.inputs, function.outputs, function.call), constants


class _Survey(NamedTuple):
    key: Key
    """All that decides the lowering, but for the numbers of the opaque calls."""
    holes: Sequence[tuple[JaxprEqn, Sequence[Opaque]]]
    """The equations at any depth that are opaque or are code, each with its opaque calls."""


@internals.weakref_lru_cache
def _survey(jaxpr: Jaxpr) -> _Survey:
    holes: list[tuple[JaxprEqn, Sequence[Opaque]]] = []

    def of_body(inner: Jaxpr) -> Key:
        holes.extend(_survey(inner).holes)
        return _survey(inner).key

    def of_equation(equation: JaxprEqn) -> Hashable:
        closures.refuse_embedded(equation)
        if equation.primitive is code_p:
            holes.append((equation, equation.params["code"].calls))
            return equation.params["code"].body
        if (checkpoint := Checkpoint.of(equation)) is not None:
            return keys.of_value(tuple(checkpoint), of_body)
        if is_name(equation):
            return is_name
        if equation.primitive is rewriting.replaced_p or primitives.is_transparent(equation):
            frame = internals.user_frame(equation.source_info.traceback)
            place = frame and (frame.file_name, frame.start_line, equation.source_info.name_stack)
            return keys.of_operation(equation, of_body), place
        holes.append((equation, [call := Opaque(equation)]))
        return call.acts, call.does_io, call.has_own_primal, *_marks(equation)

    return _Survey(keys.of_jaxpr(jaxpr, of_equation), holes)


def _chooses(equation: JaxprEqn) -> bool:
    inside = (x.params["code"] for x in primitives.nested(equation) if x.primitive is code_p)
    return primitives.chooses(equation) or any(code.body.chooses for code in inside)


def _marks(equation: JaxprEqn) -> list[str]:
    """Return what our passes must know of an opaque equation before they ask for its rules."""
    tests = {CHOOSES: _chooses, ADDITIVE: primitives.is_additive}
    return [mark for mark, holds in tests.items() if holds(equation)]


@internals.cache(max_size=1024)
def _body(key: Key) -> Body:
    lowerer = _Lowerer(key.subject[1])
    with parsed(io.from_jaxlib(lowerer.text(key.subject[0]), "<jax>")) as module:
        drop_scalar_constraints(module)
        _share_ties(module)
        for op in custom_calls(module, _LINKED):
            body, numbers = lowerer.linked[numbers_of(op)[0]]
            *_, main = body.link(module, numbers)
            save_products(main, lowerer.products.get(numbers_of(op)[0], ()))
            with build.before(op):
                rewrite.replace(op, list(build.call(main, list(op.operands)).results))
        _fix_conditions(module)
        return Body(io.to_bytecode(module))


def _share_ties(module: ir.Operation) -> None:
    for op in walk.named(module, *_TIES):
        if op.parent is not None and op.parent.name != "stablehlo.reduce_window":
            op.attributes[hlo.SHARED_TIES] = ir.UnitAttr.get()


def _fix_conditions(module: ir.Operation) -> None:
    """JAX does not differentiate the condition of a loop, so no rule gives a result there."""
    for loop in walk.named(module, "stablehlo.while"):
        test = walk.body(loop)
        calls = (x for op in walk.ops(test) for x in walk.named(op, "func.call", _CUSTOM_CALL))
        for call in calls:
            with build.before(call):
                for position, x in enumerate(list(call.operands)):
                    if types.is_differentiable(x.type):
                        call.operands[position] = build.value("enzyme.ignore_derivatives", [x])


class _Lowerer:
    """Has JAX lower a function, but for the equations whose lowering is ours."""

    def __init__(self, uses: dict[int, Sequence[int]]) -> None:
        self.uses = uses
        """The numbers of the opaque calls of each hole, by the `id` of its equation."""
        self.linked: list[tuple[Body, Sequence[int]]] = []
        self.products: dict[int, Sequence[bool]] = {}
        """For what is `linked` into a checkpoint, the products that the innermost one saves."""
        self.checkpoints: dict[Hashable, str] = {}

    def text(self, function: Traced) -> str:
        ctx = _context()
        with ctx.module_context.context, mlir.ir.Location.unknown():
            ctx.module_context.context.allow_unregistered_dialects = True
            kinds = list(map(tensor_type, function.inputs))
            jaxlib.define(ctx, "main", kinds, lambda given: self.inline(function, ctx, *given))
            module = ctx.module_context.module.operation
            return module.get_asm(print_generic_op_form=True, enable_debug_info=True)

    def inline(
        self, function: Traced, ctx: JaxlibObject, *operands: JaxlibObject, saved: Ids = ()
    ) -> Values:
        ours = Traced(rewriting.rewrite(function.closed, partial(self.choose, saved)))
        inputs = list(map(as_whole, function.inputs))
        ctx = ctx.replace(avals_in=inputs, avals_out=function.outputs, tokens_out=None)
        return mlir.lower_fun(ours.call)(ctx, *operands)

    def checkpoint(self, asked: Checkpoint, ctx: JaxlibObject, *operands: JaxlibObject) -> Values:
        body = partial(self.inline, Traced(asked.closed), ctx)
        if asked.decisions and all(asked.decisions):
            return body(*operands)
        if (key := (asked.closed.jaxpr, asked.decisions, asked.products)) not in self.checkpoints:
            kinds, saved, known = [x.type for x in operands], asked.saved(), len(self.linked)
            name = jaxlib.define(ctx, "checkpoint", kinds, lambda x: body(*x, saved=saved))
            self.checkpoints[key] = name
            for number in range(known, len(self.linked)):
                self.products.setdefault(number, asked.products)
        flags = {RECOMPUTE: asked.prevents_cse, BARRIER: asked.prevents_cse and asked.is_replay}
        marks = {name: json.dumps(bool(flag)) for name, flag in flags.items()}
        marks |= {"callee": self.checkpoints[key], "no_inline": "unit"}
        return jaxlib.create("func.call", operands, list(map(tensor_type, ctx.avals_out)), marks)

    def loop(
        self, scan: JaxprEqn, saved: Ids, ctx: JaxlibObject, *operands: JaxlibObject
    ) -> Values:
        """Put off the unrolling. Until then, rules see a carry alike in all iterations."""
        body = rewriting.rewrite(scan.params["jaxpr"], partial(self.choose, saved))
        params = {**scan.params, "jaxpr": body, "unroll": 1}
        results = _by_jax(scan.primitive, params, ctx, *operands)
        ops = mlir.ir.InsertionPoint.current.block.operations
        *_, loop = (x for x in ops if x.operation.name == "stablehlo.while")
        factor = min(scan.params["unroll"] or scan.params["length"], scan.params["length"])
        loop.attributes[UNROLL] = mlir.ir.Attribute.parse(str(int(factor)))
        return results

    def choose(self, saved: Ids, equation: JaxprEqn) -> Lowering | None:
        """Return our lowering of an equation, if any. It marks the results of those in `saved`."""
        own = self.own_lowering(equation, saved)
        if id(equation) not in saved or (own is None and any(primitives.nested(equation))):
            return own
        lowering = own or partial(_by_jax, equation.primitive, equation.params)
        marks = {"call_target_name": json.dumps(SAVED)}
        return lambda *given: [
            jaxlib.create(_CUSTOM_CALL, [x], [x.type], marks)[0] for x in lowering(*given)
        ]

    def own_lowering(self, equation: JaxprEqn, saved: Ids) -> Lowering | None:
        name, params = primitives.name_in_jax(equation.primitive), equation.params
        if equation.primitive is code_p:
            self.linked.append((params["code"].body, self.uses[id(equation)]))
            return partial(_custom_call, _LINKED, len(self.linked) - 1, True)
        if id(equation) in self.uses:
            acts, number = bool(side_effects(equation.effects)), self.uses[id(equation)][0]
            marks = dict.fromkeys(_marks(equation), "unit")
            return partial(_custom_call, opaque.TARGET, number, acts, **marks)
        if is_name(equation):
            return lambda _, x: [x]
        # JAX replaces references by values while it lowers, which it can do only in its own ops.
        if all(isinstance(x.aval, jax.core.ShapedArray) for x in equation.invars):
            if (checkpoint := Checkpoint.of(equation)) is not None:
                return partial(self.checkpoint, checkpoint)
            if name == "scan" and (params["unroll"] != 1 or params["length"] == 1):
                return partial(self.loop, equation, saved) if params["length"] else None
        elif (checkpoint := Checkpoint.of(equation)) is not None and name != "remat2":
            return partial(self.inline, Traced(checkpoint.closed))
        if name in primitives.OPS and is_inexact(equation.outvars[0].aval):
            return partial(_elementwise, primitives.OPS[name])
        if name in _INDEXING and params["mode"] is jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS:
            return partial(_in_bounds, equation)
        return partial(_triangular_solve, **params) if name == "triangular_solve" else None


def _context() -> JaxlibObject:
    """Return a context for lowering to an empty module. All that needs a device is opaque."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes:
        axes = mlir.SPMDAxisContext(mesh, frozenset(mesh.manual_axes))
    else:
        axes = mlir.ShardingContext(max(mesh.size, 1))
    module = mlir.ModuleContext(
        platforms=[internals.canonicalize_platform(jax.default_backend())],
        backend=None,
        axis_context=axes,
        keepalives=[],
        channel_iterator=count(1),
        host_callbacks=[],
        lowering_parameters=mlir.LoweringParameters(),
    )
    return mlir.LoweringRuleContext(
        module_context=module,
        name_stack=source_info_util.new_name_stack(),
        traceback=None,
        primitive=None,
        avals_in=(),
        avals_out=(),
        tokens_in=mlir.TokenSet(),
        tokens_out=None,
        const_lowering={},
    )


def _by_jax(
    primitive: Primitive, params: dict[str, Any], ctx: JaxlibObject, *operands: JaxlibObject
) -> Values:
    lowering = mlir.lower_fun(lambda *given: bind(primitive, given, params))
    return lowering(ctx.replace(tokens_out=None), *operands)


def _custom_call(
    target: str, number: int, acts: bool, ctx: JaxlibObject, *operands: JaxlibObject, **marks: str
) -> Values:
    given = {"call_target_name": target, "backend_config": str(number), "has_side_effect": acts}
    attributes = {name: json.dumps(value) for name, value in given.items()} | marks
    return jaxlib.create(_CUSTOM_CALL, operands, list(map(tensor_type, ctx.avals_out)), attributes)


def _elementwise(name: str, ctx: JaxlibObject, *operands: JaxlibObject) -> Values:
    """An operand may have extents of 1, or be a scalar, where the result has more."""
    (result,), spread = ctx.avals_out, []
    for operand, aval in zip(operands, ctx.avals_in, strict=True):
        if aval.shape != result.shape:
            axes = ", ".join(map(str, range(aval.ndim)))
            attributes = {"broadcast_dimensions": f"array<i64{': ' * bool(axes)}{axes}>"}
            wide = [jaxlib.tensor_type(result.shape, aval.dtype)]
            (operand,) = jaxlib.create("stablehlo.broadcast_in_dim", [operand], wide, attributes)
        spread.append(operand)
    return jaxlib.create(name, spread, [tensor_type(result)], {})


def _in_bounds(equation: JaxprEqn, ctx: JaxlibObject, *operands: JaxlibObject) -> Values:
    """Note the promise, which JAX's transposes rely on even where it is broken."""
    results = _by_jax(equation.primitive, equation.params, ctx, *operands)
    op = results[0].owner
    while getattr(op, "name", None) == "sdy.sharding_constraint":
        op = op.operands[0].owner
    if getattr(op, "name", None) in ("stablehlo.gather", "stablehlo.scatter"):
        op.attributes[hlo.PROMISED] = mlir.ir.UnitAttr.get()
    return results


def _triangular_solve(
    ctx: JaxlibObject, a: JaxlibObject, b: JaxlibObject, **options: bool
) -> Values:
    if options["conjugate_a"] and is_complex(ctx.avals_in[0]):
        (a,) = jaxlib.create("chlo.conj", [a], [a.type], {})
    attributes = {x: json.dumps(bool(options[x])) for x in ("left_side", "lower", "unit_diagonal")}
    how = "TRANSPOSE" if options["transpose_a"] else "NO_TRANSPOSE"
    attributes["transpose_a"] = f"#stablehlo<transpose {how}>"
    return jaxlib.create("stablehlo.triangular_solve", [a, b], [b.type], attributes)
