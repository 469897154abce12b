"""What a run was measured on."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks.contenders.cpp import COMPILER


def _cpu_info() -> str:
    with suppress(OSError):
        return Path("/proc/cpuinfo").read_text()
    return ""


def has_avx512() -> bool:
    return " avx512f " in _cpu_info()


def _processor() -> str:
    found = re.search(r"model name\s*: (.+)", _cpu_info())
    return found[1] + ", AVX-512" * has_avx512() if found else platform.machine()


def describe() -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    facts = {"processor": _processor(), "cores": str(cores), "Python": platform.python_version()}
    for package in ("enzyme-mlir", "jax", "enzyme-ad"):
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    blas = np.show_config("dicts")["Build Dependencies"]["blas"]
    facts["NumPy's BLAS"] = f"{blas['name']} {blas.get('version', '')}".strip()
    with suppress(OSError):
        version = subprocess.run([COMPILER, "--version"], capture_output=True, text=True)
        facts["C++"] = version.stdout.partition("\n")[0]
    return facts
