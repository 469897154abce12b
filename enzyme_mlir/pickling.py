"""Pickling what holds machine code: it travels as a recipe, which each process follows once."""

from __future__ import annotations

import os
import pickle
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any, Self
from weakref import WeakValueDictionary

from enzyme_mlir.compiling import compiling
from enzyme_mlir.errors import Error

Recipe = Callable[[], Any]

_TOKEN_BYTES = 16
_KEPT = 64
"""How many restored objects outlive their last use. A pool drops a task's function after it."""

_alive: WeakValueDictionary[bytes, Picklable] = WeakValueDictionary()
_restored: deque[Picklable] = deque(maxlen=_KEPT)
_registrations: dict[bytes, bytes] = {}
"""The pickled recipe of each custom rule, in order, by its token."""


def remember(registration: Recipe) -> None:
    """Record how to register a custom rule again, where something is restored that may need it."""
    _registrations[os.urandom(_TOKEN_BYTES)] = pickle.dumps(registration)


class Picklable:
    """A process that has the object already, having forked or restored it, gets that one."""

    _token: bytes
    _registered: int
    """How many custom rules had been registered when it was made."""

    def __new__(cls, *_: Any, **__: Any) -> Self:
        made = super().__new__(cls)
        made._token, made._registered = os.urandom(_TOKEN_BYTES), len(_registrations)
        _alive[made._token] = made
        return made

    def _recipe(self) -> Recipe:
        """Return what makes it again."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        rules = dict(islice(_registrations.items(), self._registered))
        return _restore, (self._token, rules, pickle.dumps(self._recipe()))


def _restore(token: bytes, rules: dict[bytes, bytes], recipe: bytes) -> Picklable:
    if (found := _alive.get(token)) is not None:
        return found
    with compiling():
        for name, registration in rules.items():
            if name not in _registrations:
                _register_again(registration)
                _registrations[name] = registration
        made = _alive[token] = pickle.loads(recipe)()
    _restored.append(made)
    return made


def _register_again(registration: bytes) -> None:
    """A plugin may be missing here. Its handlers then refuse any program that needs them."""
    count = len(_registrations)
    with suppress(Error):
        pickle.loads(registration)()
    while len(_registrations) > count:
        _registrations.popitem()
