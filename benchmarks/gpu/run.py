"""Check the values of the prepared programs on a GPU, and time them against their targets.

A time is the least of several calls on device arrays, each until its results are complete.
The exit status is 1 for a wrong value or an error, and does not depend on the times.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from enzyme_mlir import launcher
from enzyme_mlir.errors import Error
from enzyme_mlir.launcher import driver

_REPEATS = 5
_TOLERANCE = 1e-9
_AGAINST_JAX = {"lorenz96": 5.0, "ba": 1.0}
"""How many times faster than JAX each should be."""
_OF_COPY = 0.8


def least_time(call: Callable[[], object]) -> float:
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def repeated(array: Any, count: int) -> Any:
    return np.resize(array, (count, *array.shape[1:]))


def agree(found: Sequence[Any], expected: Sequence[Any]) -> bool:
    """The cases in single precision are those that must be exact."""
    return all(
        x.shape == y.shape
        and (
            x.tobytes() == y.tobytes()
            if y.dtype == np.float32
            else np.allclose(x, y, rtol=_TOLERANCE, atol=_TOLERANCE)
        )
        for x, y in zip(found, expected, strict=True)
    )


def fails(call: Callable[[], object], message: str) -> bool:
    try:
        call()
    except Error as error:
        return message in error.message
    return False


def against_jax(name: str, arguments: Sequence[Any], expected: Sequence[Any], ours: float) -> str:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        import jax
        from rivals import RIVALS
    except ImportError:
        return "JAX is not installed: not compared"
    if jax.default_backend() != "gpu":
        return "JAX has no GPU: not compared"
    jax.config.update("jax_enable_x64", True)
    given = [jax.device_put(x) if x.ndim else x.item() for x in arguments]
    if not agree([np.asarray(x) for x in RIVALS[name](*given)], expected):
        return "JAX gives other values: not compared"
    ratio = least_time(lambda: jax.block_until_ready(RIVALS[name](*given))) / ours
    target = _AGAINST_JAX[name]
    return f"{ratio:.2f} times as fast as JAX; target {target:g}: {_verdict(ratio >= target)}"


def against_copy(program: launcher.Program, array: Any, moved: int, ours: float) -> str:
    """Compare bytes per second, read and written, with those of the driver's own copy."""
    copies = [program.to_device(array) for _ in range(2)]
    target, source = (x.__cuda_array_interface__["data"][0] for x in copies)
    gpu = driver.Gpu(program.text(), 0)

    def copy() -> None:
        with gpu.working():
            gpu.copy(target, source, array.nbytes)

    rate, best = moved / ours, 2 * array.nbytes / least_time(copy)
    share = f"{rate / best:.0%} of a copy's {best / 1e9:.0f} GB/s"
    return f"{share}; target {_OF_COPY:.0%}: {_verdict(rate >= _OF_COPY * best)}"


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def check(folder: Path, case: dict[str, Any], most: int) -> bool:
    """Print one line about a case, and return whether its values are right."""
    name, count = case["name"], min(case["elements"], most)
    program = launcher.load(folder / f"{case['program']}.cuda")
    function = program[case["function"]]
    with np.load(folder / f"{name}.npz") as stored:
        arguments = [stored[f"argument{k}"] for k in range(case["arguments"])]
        expected = [stored[f"expected{k}"] for k in range(len(stored) - len(arguments))]
    if count:
        arguments = [
            repeated(x, count) if k in case["batched"] else x for k, x in enumerate(arguments)
        ]
        expected = [repeated(x, count) for x in expected]
    given = [program.to_device(x) if x.ndim else x.item() for x in arguments]
    if case["error"]:
        is_right = fails(lambda: function(*given), case["error"])
        print(f"{name:22} {'right' if is_right else 'WRONG'}", flush=True)
        return is_right
    returned = function(*given)
    results = returned if isinstance(returned, tuple) else [returned] * (returned is not None)
    is_right = agree(
        [x.numpy() for x in (*results, *(given[k] for k in function._written))], expected
    )
    line = f"{name:22} {'right' if is_right else 'WRONG'}"
    if count and is_right:
        del returned, results
        seconds = least_time(lambda: function(*given))
        line += f" {count:>10,} elements {1e3 * seconds:9.3f} ms  "
        if name in _AGAINST_JAX:
            line += against_jax(name, arguments, expected, seconds)
        elif name == "elementwise":
            moved = sum(x.nbytes for x in (*arguments, *expected))
            line += against_copy(program, arguments[0], moved, seconds)
    print(line.rstrip(), flush=True)
    return is_right


def main(folder: Path, argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--elements", type=int, default=sys.maxsize, help="the most in a batch")
    most = max(parser.parse_args(argv).elements, 1)
    try:
        driver.call("cuInit", 0)
        name = driver.call("cuDeviceGetName", 256, driver.call("cuDeviceGet", 0))
        print(name.partition(b"\0")[0].decode())
        cases = json.loads((folder / "cases.json").read_text())
        outcomes = [check(folder, case, most) for case in cases]
    except Error as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 1
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main(Path(__file__).parent, sys.argv[1:]))
