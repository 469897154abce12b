"""What a run was measured on."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from benchmarks.contenders.cpp import COMPILER


def _processor() -> str:
    with suppress(OSError):
        info = Path("/proc/cpuinfo").read_text()
        if found := re.search(r"model name\s*: (.+)", info):
            return found[1] + ", AVX-512" * (" avx512f " in info)
    return platform.machine()


def describe() -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    facts = {"processor": _processor(), "cores": str(cores), "Python": platform.python_version()}
    for package in ("enzyme-mlir", "jax", "enzyme-ad"):
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    with suppress(OSError):
        version = subprocess.run([COMPILER, "--version"], capture_output=True, text=True)
        facts["C++"] = version.stdout.partition("\n")[0]
    return facts
