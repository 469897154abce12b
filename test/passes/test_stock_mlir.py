"""Another build of MLIR, which has never heard of enzyme ops, accepts what we expand."""

import shutil
import subprocess
from pathlib import Path

import pytest

from enzyme_mlir.cli.opt import main

MLIR_OPT = shutil.which("mlir-opt-22")
EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.mlir"))


@pytest.mark.skipif(MLIR_OPT is None, reason="needs mlir-opt-22, from Debian's mlir-22-tools")
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_mlir_opt_accepts_an_expanded_example(example, tmp_path):
    expanded = tmp_path / "expanded.mlir"
    assert main([str(example), "--enzyme-expand", "-o", str(expanded)]) == 0
    run = subprocess.run([MLIR_OPT, expanded], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
