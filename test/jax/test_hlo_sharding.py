"""Several devices. JAX fixes their number at its start, so the checks run in new processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).with_name("sharded_programs.py")


def launch(*arguments, devices, **variables):
    variables |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    command = [sys.executable, SCRIPT, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def last_lines(*processes):
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * len(processes)
        return [output.splitlines()[-1] for output in outputs]
    finally:
        for process in processes:
            process.kill()


def test_on_four_devices():
    assert last_lines(launch(devices=4)) == ["agreed"]


def test_two_processes_lower_and_run_the_same_program():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    ranks = (launch(address, i, devices=2, PYTHONHASHSEED=str(i + 1)) for i in range(2))
    one, other = last_lines(*ranks)
    assert one == other
