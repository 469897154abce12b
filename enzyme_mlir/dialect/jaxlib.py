"""Every use of jaxlib. Its MLIR knows StableHLO, and generic form crosses to it and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from enzyme_mlir.dialect.diagnostics import Locate
from enzyme_mlir.errors import Error, Position

DIALECTS = ("stablehlo", "chlo", "sdy")

JaxlibObject = Any
"""A module, op, type or value of jaxlib's MLIR, none of which fits our own bindings."""


def require(position: Position | None = None) -> None:
    if find_spec("jax") is None:
        raise Error("StableHLO needs JAX: pip install 'enzyme-mlir[jax]'", position)


def _position(location: JaxlibObject, locate: Locate) -> Position | None:
    from mlir import ir

    with ir.Context():
        return locate(ir.Location.from_attr(ir.Attribute.parse(str(location))))


def _parse(text: str, locate: Locate, context: JaxlibObject = None) -> JaxlibObject:
    """Parse and verify. Without a `context`, ops that jaxlib does not know may pass."""
    from jax.interpreters import mlir

    if context is None:
        context = mlir.make_ir_context()
        context.allow_unregistered_dialects = True
    try:
        return mlir.ir.Module.parse(text, context)
    except mlir.ir.MLIRError as error:
        first = error.error_diagnostics[0]
        raise Error(first.message, _position(first.location, locate)) from None


def reprint(
    text: str, locate: Locate, *, generic: bool, debug_info: bool, local_scope: bool = False
) -> str:
    """Verify a text that holds StableHLO, and return it as jaxlib prints it."""
    return _parse(text, locate).operation.get_asm(
        print_generic_op_form=generic, enable_debug_info=debug_info, use_local_scope=local_scope
    )


def call_text(
    ctx: JaxlibObject,
    text: str,
    locate: Locate,
    operands: Sequence[JaxlibObject],
    targets: Mapping[str, Callable[[JaxlibObject], Sequence[JaxlibObject]]] | None = None,
) -> list[JaxlibObject]:
    """Within one of JAX's lowering rules, add a module to the program and call its `@main`.

    An op that has a name in `targets`, or a custom call of that, is replaced by what that builds.
    """
    from jax.interpreters import mlir

    outer = ctx.module_context
    module = _parse(text, locate, outer.context)
    results = mlir.ir.SymbolTable(module.operation)["main"].type.results
    calls = []

    def visit(op: JaxlibObject) -> JaxlibObject:
        is_call = op.name == "stablehlo.custom_call"
        name = op.attributes["call_target_name"].value if is_call else op.name
        if targets and name in targets:
            calls.append((op, targets[name]))
        return mlir.ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    name = mlir.merge_mlir_modules(outer.module, "enzyme", module, dst_symtab=outer.symbol_table)
    for op, build in calls:
        with mlir.ir.InsertionPoint(op), op.location:
            for result, value in zip(op.results, build(op), strict=True):
                result.replace_all_uses_with(value)
        op.erase()
    return create("func.call", operands, results, {"callee": f"@{name}"})


def tensor_type(shape: Sequence[int], dtype: Any) -> JaxlibObject:
    from jax.interpreters import mlir

    return mlir.ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(dtype))


def create(
    name: str,
    operands: Sequence[JaxlibObject],
    results: Sequence[JaxlibObject],
    attributes: dict[str, str],
) -> list[JaxlibObject]:
    """Within one of JAX's lowering rules, build an op whose attributes are given as text."""
    from jax.interpreters.mlir import ir

    parsed = {key: ir.Attribute.parse(text) for key, text in attributes.items()}
    return list(ir.Operation.create(name, list(results), list(operands), parsed).results)


def define(
    ctx: JaxlibObject,
    name: str,
    arguments: Sequence[JaxlibObject],
    body: Callable[[list[JaxlibObject]], Sequence[JaxlibObject]],
) -> str:
    """Add a function to the module that JAX is lowering. Return `@name`, made unique if need be."""
    from jax.interpreters.mlir import ir

    outer = ctx.module_context
    given = {"sym_name": ir.StringAttr.get(name)}
    given["sym_visibility"] = ir.StringAttr.get("public" if name == "main" else "private")
    function = ir.Operation.create("func.func", attributes=given, regions=1, ip=outer.ip)
    symbol = outer.symbol_table.insert(function)
    block = function.regions[0].blocks.append(*arguments)
    with ir.InsertionPoint(block):
        results = body(list(block.arguments))
        create("func.return", results, [], {})
    type_ = ir.FunctionType.get(list(arguments), [result.type for result in results])
    function.attributes["function_type"] = ir.TypeAttr.get(type_)
    return f"@{symbol.value}"


def executable(
    text: str,
    locate: Locate,
    arguments: Sequence[tuple[Any, Any]],
    results: Sequence[tuple[Any, Any]],
) -> Callable[..., list[Any]]:
    """Compile `@main` for JAX's default device, given the shapes and dtypes in and out."""
    import jax
    from jax.extend.core import Primitive
    from jax.interpreters import mlir

    primitive = Primitive("enzyme_module")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_: [jax.core.ShapedArray(*each) for each in results])
    mlir.register_lowering(primitive, lambda ctx, *given: call_text(ctx, text, locate, given))
    try:
        with jax.enable_x64():
            kinds = [jax.ShapeDtypeStruct(*each) for each in arguments]
            lowered = jax.jit(lambda *given: primitive.bind(*given)).lower(*kinds)
            # By default XLA leaves out the rounding of a half that is then widened.
            compiled = lowered.compile({"xla_allow_excess_precision": False})
    except jax.errors.JaxRuntimeError as error:
        raise Error(f"XLA cannot compile this: {error}") from None

    def run(*given: Any) -> list[Any]:
        with jax.enable_x64():
            return compiled(*given)

    return run
