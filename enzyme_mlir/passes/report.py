"""Shell of `--print-activity-analysis`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.autodiff.requests.activity_report import activity_report
from enzyme_mlir.dialect.callees import FUNCTIONS, Callees, symbols_of
from enzyme_mlir.dialect.requests import ACTIVE, DUPLICATED, Mode, derivative_of
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import walk


class _Subject(NamedTuple):
    function: ir.Operation
    constant_arguments: set[int]
    results_active: bool = True


def _requested(module: ir.Operation) -> Iterator[_Subject]:
    callees, varied = Callees(), ACTIVE | DUPLICATED
    for request in walk.named(module, *(mode.value for mode in Mode)):
        derivative = derivative_of(request)
        callee = callees.find(request, derivative.callee)
        constant = {i for i, activity in enumerate(derivative.activity) if activity not in varied}
        yield _Subject(callee, constant, not varied.isdisjoint(derivative.ret_activity))


def _constant_arguments(function: ir.Operation, all_of_them: bool) -> set[int]:
    if all_of_them:
        return {i for block in walk.blocks(function)[:1] for i in range(len(block.arguments))}
    if "arg_attrs" not in function.attributes:
        return set()
    marks = map(ir.DictAttr, ir.ArrayAttr(function.attributes["arg_attrs"]))
    return {position for position, mark in enumerate(marks) if "enzyme.const" in mark}


def _chosen(
    module: ir.Operation, names: tuple[str, ...], inactive_arguments: bool
) -> Iterator[_Subject]:
    functions = {name: op for name, op in symbols_of(module).items() if op.name in FUNCTIONS}
    public = [name for name, op in functions.items() if "sym_visibility" not in op.attributes]
    for name in names or public:
        if name not in functions:
            raise error_at(module, f"print-activity-analysis: there is no function '{name}'")
        constant = _constant_arguments(functions[name], inactive_arguments)
        yield _Subject(functions[name], constant)


def _annotate(function: ir.Operation, report: dict[str, bool]) -> None:
    for op in walk.nested(function):
        tag = op.attributes.get("tag")
        if isinstance(tag, ir.StringAttr) and tag.value in report:
            op.attributes["enzyme.icv"] = ir.BoolAttr.get(not report[tag.value])


def print_activity(
    module: ir.Operation,
    functions: tuple[str, ...],
    inactive_arguments: bool,
    infer: bool,
    annotate: bool,
) -> None:
    for subject in _requested(module) if infer else _chosen(module, functions, inactive_arguments):
        if not walk.has_body(subject.function):
            continue
        report = activity_report(*subject)
        print(f"{ir.FlatSymbolRefAttr.get(walk.symbol_name(subject.function))}:")
        for tag, is_active in report:
            print(f"  {ir.StringAttr.get(tag)}: {'Active' if is_active else 'Constant'}")
        if annotate:
            _annotate(subject.function, dict(report))
