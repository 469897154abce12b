"""Write a folder that checks and times a GPU, and needs only NumPy and `cuda-bindings` there."""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import enzyme_mlir
from benchmarks.problems import ba
from enzyme_mlir.cli.console import run_command

HERE = Path(__file__).parent
SOURCES = {
    "cases": HERE / "cases.mlir",
    "ensemble": HERE.parents[1] / "examples" / "lorenz96_ensemble.mlir",
    "ba": HERE.parent / "problems" / "ba.mlir",
}
_LAUNCHER = (
    "__init__.py",
    *(f"{name}.py" for name in ("compiling", "errors", "files", "pickling")),
    "launcher/*.py",
    *(f"runtime/{name}.py" for name in ("__init__", "arguments", "signature")),
)


class Case(NamedTuple):
    name: str
    program: str
    function: str
    arguments: list[Any]
    batched: tuple[int, ...] = ()
    """The arguments whose elements the GPU machine repeats, up to `elements` of them."""
    elements: int = 0
    error: str = ""
    """Part of the message with which the call must fail."""


def cases() -> list[Case]:
    random = np.random.default_rng(0).random
    line, keys = random(1021), np.arange(9001) * 7
    states, directions = 8 * random((101, 8)), np.eye(8).reshape(4, 2, 8)
    layer = [random((300, 50)) / 9, random((50, 7)) / 9, random((300, 7))]
    # Up to 2^60, with subnormals among the dividends. Sums of the terms are exact in any order.
    x, y = (np.ldexp(random(999) + 1, np.arange(999) % n - n + 60).astype("f4") for n in (209, 119))
    terms, sums = np.ldexp(keys[:999] % 100, -149).astype("f4"), np.zeros(2000, "f4")
    scene = [*ba.inputs(99)]
    scene[2][50] = 1 << 40
    return [
        Case("rounding", "cases", "rounding", [x, y]),
        Case("subnormal_sums", "cases", "subnormal_sums", [terms, keys[:999] % 300, sums]),
        Case("out_of_bounds", "ba", "jacobian", scene, error="is out of bounds"),
        Case("tapes", "cases", "tapes", [line, 100], (0,), 1_000_000),
        Case("ragged_tapes", "cases", "ragged_tapes", [line, keys[:1021] % 300], (0, 1), 1_000_000),
        *(
            Case(name, "cases", "shared_gradient", [*random((2, n)), keys % n, random(9001)])
            for name, n in (("small_shared_gradient", 10), ("large_shared_gradient", 2000))
        ),
        Case("parallel_tapes", "cases", "parallel_tapes", [*random((2, 301)), keys[:301] % 50]),
        Case("long_rows", "cases", "long_rows", [random((70, 37))]),
        Case("linalg", "cases", "linalg", layer),
        Case("barriers", "cases", "barriers", [*random((4, 320))]),
        Case("lorenz96", "ensemble", "jacobians", [states, directions, 1000], (0,), 100_000),
        Case("ba", "ba", "jacobian", [*ba.inputs(4001)], (2, 3, 4, 5), 1_255_268),
        Case("elementwise", "cases", "elementwise", [line, random(1021)], (0, 1), 1 << 26),
    ]


def prepare(folder: Path) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    on_cpu = {name: enzyme_mlir.compile(path) for name, path in SOURCES.items()}
    for name, path in SOURCES.items():
        enzyme_mlir.compile(path, target="cuda").save(folder / f"{name}.cuda")
    listed = []
    for case in cases():
        function = on_cpu[case.program][case.function]
        arrays = {f"argument{k}": np.array(x) for k, x in enumerate(case.arguments)}
        returned = None if case.error else function(*case.arguments)
        results = returned if isinstance(returned, tuple) else [returned] * (returned is not None)
        expected = [*results, *(case.arguments[k] for k in sorted(function._written))]
        arrays |= {f"expected{k}": x for k, x in enumerate(expected)}
        np.savez_compressed(folder / f"{case.name}.npz", **arrays)
        listed.append({**case._asdict(), "arguments": len(case.arguments)})
    (folder / "cases.json").write_text(json.dumps(listed, indent=1))
    package = Path(enzyme_mlir.__file__).parent
    for path in (path for pattern in _LAUNCHER for path in package.glob(pattern)):
        target = folder / path.relative_to(package.parent)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)
    shutil.copyfile(HERE / "run.py", folder / "__main__.py")
    shutil.copyfile(HERE / "rivals.py", folder / "rivals.py")
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="gpu-check prepare", description=__doc__)
    parser.add_argument("folder", type=Path)
    raise SystemExit(run_command("gpu-check", lambda argv: prepare(parser.parse_args(argv).folder)))
