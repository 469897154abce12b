"""A command outlives a crash of native code, keeps its limits and leaves no process behind."""

import resource
import signal
import subprocess
import sys

import pytest


def start(tool, *words, **options):
    script = f"from enzyme_mlir.cli.{tool} import main; raise SystemExit(main())"
    command = [sys.executable, "-c", script, *map(str, words)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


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


def test_input_beyond_the_limits_is_refused_in_little_time_and_memory(tmp_path):
    request = """
    func.func @f{0}(%x: f64, %d: {2}) -> {2} {{
      %y = enzyme.fwddiff @f{1}(%x, %d{3}) {{activity = [#enzyme<activity enzyme_dup>{4}],
          ret_activity = [#enzyme<activity enzyme_dupnoneed>], width = {5}}} : ({6}) -> {2}
      return %y : {2}
    }}"""
    const, wide = ", #enzyme<activity enzyme_const>", "tensor<1000000000xf64>"
    orders = (request.format(n + 1, n, "f64", ", %d", const, 1, "f64, f64, f64") for n in range(99))
    parts = {
        "nesting is deeper": "module {" * 100_000,
        "uses more than": "#a0 = 1" + "".join(f" #a{n + 1} = [#a{n}, #a{n}]" for n in range(99)),
        "it must be from 1 to 65536": "func.func private @f0(f64) -> f64"
        + request.format(1, 0, wide, "", "", 10**9, f"f64, {wide}"),
        "nested more than": "func.func private @f0(f64, f64) -> f64" + "".join(orders),
    }
    (source := tmp_path / "in.mlir").write_text("\n// -----\n".join(parts.values()))

    def cap():
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))

    command = start("opt", source, "--split-input-file", "--enzyme-expand", preexec_fn=cap)
    errors = command.communicate()[1]
    assert [message for message in parts if message not in errors] == []
    assert command.returncode == 1


def test_a_program_that_crashes(tmp_path):
    (source := tmp_path / "in.mlir").write_text("""
    func.func @f(%m: memref<?xf64>, %i: index) -> f64 {
      %x = memref.load %m[%i] : memref<?xf64>
      return %x : f64
    }""")
    command = start("run", source, "[1]", 2**58, "--no-check-bounds")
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
