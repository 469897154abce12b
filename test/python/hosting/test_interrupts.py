"""Ctrl-C, in a call and in a compilation."""

import os
import subprocess
import sys
from pathlib import Path


def test_a_call_is_interrupted():
    command = [sys.executable, Path(__file__).with_name("interrupted_calls.py")]
    environment = os.environ | {"ENZYME_MLIR_NUM_THREADS": "3"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stdout + run.stderr
