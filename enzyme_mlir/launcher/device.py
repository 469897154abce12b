"""What running a plan needs from a device."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from enzyme_mlir.runtime.arguments import Array


class Device(Protocol):
    """One program's code on one device. Operations take effect in the order of their calls."""

    ordinal: int
    max_blocks: int
    """A grid of this many blocks keeps the device busy."""

    def working(self, *used: object) -> AbstractContextManager[None]:
        """Surround all other calls. The device has finished them when this ends.

        An interrupt ends it at once, and what the calls `used` lives until they have finished.
        """

    def wait_for(self, streams: Collection[int]) -> None:
        """Order what follows after the work that these streams have now."""

    def wait_for_all(self) -> None:
        """Wait for the work of every stream, other libraries' too."""

    def holds(self, address: int) -> bool: ...

    def available(self) -> int:
        """Return the bytes that are free."""

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def upload(self, address: int, source: Array) -> None: ...

    def download(self, target: Array, address: int) -> None: ...

    def copy(self, target: int, source: int, size: int) -> None: ...

    def locate(self, symbol: str) -> int: ...

    def launch(self, kernel: str, blocks: int, threads: int, words: Sequence[int]) -> None: ...
