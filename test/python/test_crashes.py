"""A command outlives a crash of native code, and leaves no process behind."""

import signal
import subprocess
import sys

import pytest


def start(tool, *words):
    script = f"from enzyme_mlir.cli.{tool} import main; raise SystemExit(main())"
    command = [sys.executable, "-c", script, *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_stock_pass_that_crashes(tmp_path):
    source, output = tmp_path / "in.mlir", tmp_path / "out.mlir"
    # This pass takes for granted that the math dialect is loaded.
    source.write_text('func.func @f() { "other.op"() : () -> () return }')
    output.write_text("as it was")
    flags = ["--allow-unregistered-dialect", "--math-extend-to-supported-types"]
    command = start("opt", source, *flags, "-o", output)
    errors = command.communicate()[1]
    assert errors.endswith("in the pass 'math-extend-to-supported-types'\n")
    assert "enzyme-opt: error: crashed (" in errors
    assert (command.returncode, output.read_text()) == (1, "as it was")


def test_a_program_that_crashes(tmp_path):
    (source := tmp_path / "in.mlir").write_text("""
    func.func @f(%m: memref<?xf64>, %i: index) -> f64 {
      %x = memref.load %m[%i] : memref<?xf64>
      return %x : f64
    }""")
    command = start("run", source, "[1]", 2**58)
    assert "in the call of @f; --check-bounds" in command.communicate()[1]
    assert command.returncode == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_ends_the_work_too(tmp_path, number, status):
    (plugin := tmp_path / "wait.py").write_text("import time; print(flush=True); time.sleep(600)")
    command = start("opt", "--plugin", plugin)
    command.stdout.readline()
    command.send_signal(number)
    assert command.communicate(timeout=60) == ("", "")
    assert command.returncode == status
