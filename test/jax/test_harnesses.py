"""A sample of JAX's primitive harnesses. Importing those changes JAX, so they get a process."""

import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_a_sample_agrees():
    command = [sys.executable, HERE / "run_harnesses.py", "--sample", "80"]
    paths = [str(HERE.parent / "support"), *filter(None, [os.getenv("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^harnesses +0 +80 +0 +0$", done.stdout, re.MULTILINE), done.stdout
