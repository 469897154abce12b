"""Refuses the attributes that a consumer would drop, by the `attribute_table`.

That concerns those which the definition of an op names. Any other is discardable, to MLIR's passes
and to ours. `dialect.marks` checks those of our own.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from importlib import import_module

from mlir import ir

from enzyme_mlir.analysis.attributes.attribute_table import ACCOUNTS, COPIED, Account, account_of
from enzyme_mlir.analysis.attributes.attribute_table import Consumer as Consumer
from enzyme_mlir.dialect.marks import verify_marks
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.ir import hlo, rewrite, walk

DIALECTS = frozenset(name.partition(".")[0] for name in ACCOUNTS)
"""We have no code for the ops of any other."""

SEGMENT_SIZES = ("operandSegmentSizes", "resultSegmentSizes")
"""These only group the values of an op, and the verifier holds them to their number."""

_UNKNOWN = Account("its meaning is unknown", tuple(Consumer))
_HARMLESS = Account("nothing depends on it")
_PROMISING = [name for name, x in ACCOUNTS.items() if any(y.is_promise for y in x.values())]

_accounts: dict[tuple[str, str], Account] = {}


def _is_inherent(op: ir.Operation, name: str) -> bool:
    if hlo.is_hlo(op):
        return name in _jaxlib_members(op.name)
    text = op.get_asm(print_generic_op_form=True, use_local_scope=True, skip_regions=True)
    properties = re.search(r" <\{(.*?)\}> (?:\(|\{|: )", str(text))
    return properties is not None and bool(re.search(rf"(^|, ){name}($|,| =)", properties[1]))


def _jaxlib_members(op_name: str) -> set[str]:
    module = import_module(f"jaxlib.mlir.dialects.{op_name.partition('.')[0]}")
    views = [x for x in vars(module).values() if getattr(x, "OPERATION_NAME", None) == op_name]
    return {member for view in views for member in vars(view)}


def _account(op: ir.Operation, name: str) -> Account:
    key = op.name, name
    if key not in _accounts:
        account = account_of(*key)
        if account is None:
            is_ours = op.name.partition(".")[0] in DIALECTS and op.name not in COPIED
            is_open = is_ours and name.isidentifier() and name not in SEGMENT_SIZES
            account = _UNKNOWN if is_open and _is_inherent(op, name) else _HARMLESS
        _accounts[key] = account
    return _accounts[key]


def _refuse(op: ir.Operation, names: Iterable[str], consumer: Consumer) -> None:
    for name in names:
        account = _account(op, name)
        is_refused = consumer in account.refused_by
        if is_refused and account.refused_values.search(str(op.attributes[name])):
            task = consumer.value.format(f"'{op.name}'")
            raise error_at(op, f"cannot {task}, for its attribute '{name}': {account.reason}")


def refuse_attributes(op: ir.Operation, consumer: Consumer) -> None:
    """Raise an error if `consumer` would drop an attribute of `op` that matters."""
    _refuse(op, op.attributes.keys(), consumer)


def refuse_attributes_in(root: ir.Operation, consumer: Consumer) -> None:
    for op in walk.nested(root):
        refuse_attributes(op, consumer)


def check_attributes(module: ir.Operation, machine: str = "") -> None:
    """Refuse misspelt or misplaced marks, and what the back end for `machine` would drop."""
    if machine not in ("", "cpu", "cuda"):
        raise Error(f"enzyme-check-attributes: the machine '{machine}' is unknown; use cpu, cuda")
    for op in walk.nested(module):
        verify_marks(op, names := op.attributes.keys())
        if machine:
            _refuse(op, names, Consumer[machine.upper()])


def forget_promises(root: ir.Operation) -> None:
    for op in walk.named(root, *_PROMISING):
        for name in walk.attributes(op):
            if (account := _account(op, name)).neutral is not None:
                op.attributes[name] = ir.Attribute.parse(account.neutral)
            elif account.is_promise:
                rewrite.discard(op, name)
