"""The table of what becomes of each attribute of each op. The modules beside this one fill it.

An entry covers all the rules, expansions and lowerings of its op. Ops are given as their dialect
and their names, as in "memref: load store", where the name `*` stands for all that have the
attribute.
"""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass


class Consumer(enum.Enum):
    """What rewrites ops, and so may drop an attribute. Each value says what it does with an op."""

    TRANSFORM = "differentiate or batch {}"
    DERIVATIVE = "differentiate {}"
    """Sees only the ops that are active."""
    CPU = "compile {} for the CPU"
    CUDA = "compile {} for the GPU"
    XLA = "compile {} for XLA"


@dataclass(frozen=True)
class Account:
    reason: str
    refused_by: tuple[Consumer, ...] = ()
    refused_values: re.Pattern[str] = re.compile("")
    is_promise: bool = False
    neutral: str | None = None
    """What stands for no promise, where MLIR requires the attribute."""


ACCOUNTS: dict[str, dict[str, Account]] = {}
"""By op name, or `dialect.*`, and then by attribute."""

COPIED: set[str] = set()
"""The ops for which we have no code. They keep all their attributes, or are refused by name."""


def _names(ops: str) -> list[str]:
    dialect, _, names = ops.partition(": ")
    return [f"{dialect}.{name}" for name in names.split()]


def _add(ops: str, attributes: str, account: Account) -> None:
    for name in _names(ops):
        ACCOUNTS.setdefault(name, {}).update(dict.fromkeys(attributes.split(), account))


def honoured(ops: str, attributes: str, how: str = "it is read or passed on") -> None:
    _add(ops, attributes, Account(how))


def harmless(ops: str, attributes: str, why: str) -> None:
    """No value changes if a consumer drops these."""
    _add(ops, attributes, Account(why))


def promised(ops: str, attributes: str, why: str, neutral: str | None = None) -> None:
    """These need not hold for a shadow, a lane or inlined code, so the transforms forget them."""
    _add(ops, attributes, Account(why, is_promise=True, neutral=neutral))


def refused(ops: str, attributes: str, why: str, *by: Consumer, values: str = "") -> None:
    """`by` refuse the `values` that match as they are printed. Other consumers honour them."""
    _add(ops, attributes, Account(why, by, re.compile(values)))


def copied(ops: str) -> None:
    COPIED.update(_names(ops))


def account_of(op_name: str, attribute: str) -> Account | None:
    keys = (op_name, f"{op_name.partition('.')[0]}.*")
    return next((ACCOUNTS[x][attribute] for x in keys if attribute in ACCOUNTS.get(x, ())), None)
