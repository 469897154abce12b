"""Registering a user's handlers again, in a process to which a program is sent.

A function goes by its name, as with `pickle`. But one that cannot be found must fail only the
programs that use it, and a forked process has even those that have no name.
"""

from __future__ import annotations

import pickle
import pkgutil
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import FunctionType
from typing import Any

from mlir import ir

from enzyme_mlir.errors import error_at
from enzyme_mlir.pickling import remember

Handler = Callable[[Any, ir.Operation], None]

_registered: dict[object, list[Handler]] = defaultdict(list)
"""By rule and definition. Both processes may have run the code that registers a handler."""


def remember_handler(rule: partial[Any], handler: Handler) -> None:
    """`rule` is the call of `forward` or `reverse` that decorated `handler`."""
    if isinstance(handler, FunctionType):
        module, pickled = handler.__module__, b""
    else:
        module, pickled = type(handler).__module__, _pickled(handler)
    known = _registered[_key(rule, _definition(handler))]
    if handler not in known:
        known.append(handler)
    remember(partial(_register, rule, module, _definition(handler), known.index(handler), pickled))


def _definition(handler: object) -> tuple[str, int]:
    if isinstance(handler, FunctionType):
        return handler.__qualname__, handler.__code__.co_firstlineno
    return type(handler).__qualname__, 0


def _key(rule: partial[Any], definition: tuple[str, int]) -> object:
    return rule.func, rule.keywords["op"], rule.keywords["callee"], definition


def _pickled(handler: Handler) -> bytes:
    with suppress(Exception):
        return pickle.dumps(handler)
    return b""


def _register(
    rule: partial[Any], module: str, definition: tuple[str, int], earlier: int, pickled: bytes
) -> None:
    def missing(_: object, op: ir.Operation) -> None:
        problem = f"the handler '{definition[0]}' did not reach this process"
        raise error_at(op, f"{problem}: define it at the top level of a module")

    handler: Handler = missing
    with suppress(Exception):
        import_module(module)
    with suppress(Exception):
        if known := _registered[_key(rule, definition)][earlier:]:
            handler = known[0]
        elif pickled:
            handler = pickle.loads(pickled)
        elif _definition(named := pkgutil.resolve_name(f"{module}:{definition[0]}")) == definition:
            handler = named
    rule()(handler)
