"""Loads a user's TableGen rules, through the generator that made ours."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from mlir import ir

from enzyme_mlir.analysis.generated_inactive import INACTIVE_OPS
from enzyme_mlir.autodiff.algebra import Algebra
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.autodiff.rules.elementwise import batch_elements
from enzyme_mlir.compiling import compiling
from enzyme_mlir.custom.handlers import describe_op, guarded
from enzyme_mlir.errors import Error, error_at, expect
from enzyme_mlir.generator import records, rule_code
from enzyme_mlir.generator.records import Record
from enzyme_mlir.ir import types
from enzyme_mlir.pickling import remember

_Helper = TypeVar("_Helper")

_INCLUDE = Path(records.__file__).with_name("include")


@compiling()
def load_rules(path: str | os.PathLike[str]) -> None:
    """Add the rules in a `.td` file, which may include "Common.td". They replace any that exist."""
    expect("path", path, (str, os.PathLike), "a path")
    _add_rules(records.load(Path(path), _INCLUDE), os.fspath(path))


def _add_rules(found: records.Records, path: str) -> None:
    elementwise, inactive = found.of("Elementwise"), found.of("Inactive")
    if not elementwise and not inactive:
        raise Error(f"'{path}' defines no rule")
    for helper in found.of("Helper"):
        for method in filter(None, (helper["method"], helper["linearMethod"])):
            if method.startswith("_") or not hasattr(Algebra, method):
                raise helper.error(f"names '{method}', which is not a method of Algebra")
    source = rule_code.python(found)
    for record in elementwise:
        try:
            describe_op(record["opName"])
        except Error as error:
            raise Error(error.message, record.position) from None
    # The generator writes every name of the user's as a string, or checks it against a pattern.
    exec(compile(source, f"<rules of {path}>", "exec"), {})
    for name, record in {record["opName"]: record for record in elementwise}.items():
        Forward.rules[name] = _checked(Forward.rules[name], record)
        Reverse.rules[name] = _checked(Reverse.rules[name], record)
        if f"{name.partition('.')[0]}.*" not in Batch.rules:
            Batch.rules.setdefault(name, _batch)
    INACTIVE_OPS.update(record["opName"] for record in inactive)
    remember(partial(_add_rules, found, path))


def _checked(
    rule: Callable[[_Helper, ir.Operation], None], record: Record
) -> Callable[[_Helper, ir.Operation], None]:
    count = len(record["operands"].arguments)

    def checked(helper: _Helper, op: ir.Operation) -> None:
        kinds = [value.type for value in [*op.operands, *op.results]]
        if (len(op.operands), len(op.results)) != (count, 1) or any(map(types.is_handle, kinds)):
            fits = f"is for an op that takes {count} and returns 1 number, vector or tensor"
            raise error_at(op, f"the rule of '{op.name}' at {record.position} {fits}")
        rule(helper, op)

    return guarded(checked)


def _batch(b: Batch, op: ir.Operation) -> None:
    """Give an op only what it has been seen to take: tensors for tensors, and elements for
    elements.
    """
    given = [types.is_tensor(b.single_type(value)) for value in [*op.operands, *op.results]]
    if all(given):
        b.widen_operands(op, range(len(op.operands)))
        b.retype(op.results)
    elif any(given):
        b.lane_by_lane(op)
    else:
        batch_elements(b, op)
