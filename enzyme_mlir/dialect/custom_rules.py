"""The attributes that give a function derivative rules of its own, and the rules' signatures."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.dialect.callees import Callees
from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import types, walk

FORWARD = "enzyme.forward_rule"
AUGMENTED = "enzyme.augmented_rule"
REVERSE = "enzyme.reverse_rule"
ATTRIBUTES = (FORWARD, AUGMENTED, REVERSE)

READONLY = "enzyme.readonly"
"""Marks an argument whose buffer nothing writes. On a call, it lists such operands."""

HANDLED: dict[Mode, set[str]] = {mode: set() for mode in Mode}
"""The names of the functions that have a handler in Python."""


def has_rule(function: ir.Operation, mode: Mode | None = None) -> bool:
    """Whether a rule takes the place of the body of `function` in `mode`, or in some mode."""
    attributes, name = function.attributes, walk.symbol_name(function)
    if FORWARD in attributes or (REVERSE in attributes and mode is not Mode.FORWARD):
        return True
    return any(name in HANDLED[each] for each in ([mode] if mode else Mode))


def readonly_arguments(function: ir.Operation) -> list[int]:
    if "arg_attrs" not in function.attributes:
        return []
    marks = ir.ArrayAttr(function.attributes["arg_attrs"])
    return [position for position, mark in enumerate(marks) if READONLY in ir.DictAttr(mark)]


def with_shadows(kinds: Sequence[ir.Type]) -> list[tuple[int, bool]]:
    """Return the arguments or results of a forward rule: each position, and if it is a shadow."""
    return [
        (position, is_shadow)
        for position, type_ in enumerate(kinds)
        for is_shadow in (False, True)[: 1 + types.is_differentiable(type_)]
    ]


def float_buffers(kinds: Sequence[ir.Type]) -> list[int]:
    """Return the positions whose shadows a reverse rule is given."""
    return [i for i, x in enumerate(kinds) if types.is_differentiable(x) and types.is_handle(x)]


def float_values(kinds: Sequence[ir.Type]) -> list[int]:
    """Return the positions that have a seed or a gradient in a reverse rule."""
    return [i for i, x in enumerate(kinds) if types.is_differentiable(x) and not types.is_handle(x)]


def verify_rules(op: ir.Operation, callees: Callees) -> None:
    """Check the rules that `op` names against its own type."""
    named = [name for name in ATTRIBUTES if name in op.attributes]
    if not named:
        return
    if (AUGMENTED in named) != (REVERSE in named):
        raise error_at(op, f"a reverse rule is a pair: give both {AUGMENTED} and {REVERSE}")
    found = {name: _rule_type(op, name, callees) for name in named}
    type_ = walk.function_type(op)
    inputs, results = list(type_.inputs), list(type_.results)

    def expect(name: str, takes: list[ir.Type], returns: list[ir.Type], note: str = "") -> None:
        expected = ir.FunctionType.get(takes, returns)
        if found[name] != expected:
            wrong = f"{name} {op.attributes[name]} has the type {found[name]}"
            raise error_at(op, f"{wrong}; expected the signature {expected}{note}")

    if FORWARD in found:
        takes, returns = ([x[i] for i, _ in with_shadows(x)] for x in (inputs, results))
        expect(FORWARD, takes, returns)
    if REVERSE in found:
        saved = list(found[AUGMENTED].results)[len(results) :]
        expect(AUGMENTED, inputs, results + saved, ", with what it saves after the results")
        for kind in saved:
            if types.is_stack(kind) or types.holds_handles(kind) or types.is_unranked(kind):
                raise error_at(op, f"{AUGMENTED} {op.attributes[AUGMENTED]} cannot save a {kind}")
        shadows = [inputs[i] for i in float_buffers(inputs)]
        seeds = [results[i] for i in float_values(results)]
        expect(REVERSE, saved + shadows + seeds, [inputs[i] for i in float_values(inputs)])


def _rule_type(function: ir.Operation, name: str, callees: Callees) -> ir.FunctionType:
    reference = function.attributes[name]
    if isinstance(reference, ir.FlatSymbolRefAttr):
        rule = callees.find(function, reference.value)
        if rule.name == "func.func" and rule != function:
            return walk.function_type(rule)
    raise error_at(function, f"{name} must name another 'func.func', as in {name} = @rule")
