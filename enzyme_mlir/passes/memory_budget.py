"""The option that says how large a tape may be, and its default on this machine."""

from __future__ import annotations

import os
import re
import resource
from contextlib import suppress
from functools import cache
from pathlib import Path

from enzyme_mlir.dialect.checkpoints import UNLIMITED
from enzyme_mlir.errors import Error

_DEFAULT = "25%"
_NUMBER = re.compile(r"(\d+\.?\d*(?:e[+-]?\d+)?|inf) ?(%|[kmgt](?:i?b)?|b?)", re.IGNORECASE)
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def budget_in_bytes(text: str | None) -> int:
    """Read bytes, as in `4096`, `512M` or `1.5GiB`, a share, as in `50%`, or `inf`."""
    if match := _NUMBER.fullmatch(_DEFAULT if text is None else text):
        unit = match[2][:1].lower()
        scale = machine_memory() / 100 if unit == "%" else 1024 ** "bkmgt".index(unit)
        if size := int(min(float(match[1]) * scale, UNLIMITED)):
            return size
    raise Error(
        f"the memory budget must be a byte or more, as 512M, 2G, 50% or inf are, not '{text}'"
    )


@cache
def machine_memory() -> int:
    """Return the least of the physical memory, the container's limit and that of the process."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)
