"""The pipeline keeps all its state in the IR, and says what it did."""

import numpy as np
import pytest
from cuda_support import ANY, Emulated, batch, caller, random, request, with_constants

import enzyme_mlir
from enzyme_mlir import launcher
from enzyme_mlir.dialect import io
from enzyme_mlir.ir import remarks
from enzyme_mlir.passes import pipelines
from enzyme_mlir.passes.manager import OURS, run_pipeline
from enzyme_mlir.passes.syntax import parse_pipeline
from enzyme_mlir.program import cuda, load

LINE, KEYS = "memref<?xf64>", "memref<?xindex>"

# Between them, these functions give every stage work.
SOURCE = with_constants(f"""
memref.global "private" constant @scale : memref<f64> = dense<0.5>
func.func private @ragged(%table: {LINE}, %row: memref<4xf64>, %n: index) {{
  scf.for %i = %c0 to %n step %c1 {{
    %j = arith.remui %i, %c4 : index
    %a = memref.load %table[%j] : {LINE} // table
    %b = memref.load %row[%j] : memref<4xf64>
    %p = arith.mulf %a, %b : f64
    memref.store %p, %row[%j] : memref<4xf64>
  }}
  return
}}
func.func private @parallel(%x: {LINE}, %steps: {KEYS}) {{
  %n = memref.dim %steps, %c0 : {KEYS}
  scf.parallel (%i) = (%c0) to (%n) step (%c1) {{ // parallel
    %m = memref.load %steps[%i] : {KEYS}
    %a = memref.load %x[%i] : {LINE}
    %r = scf.for %j = %c0 to %m step %c1 iter_args(%b = %a) -> f64 {{
      %c = math.rsqrt %b : f64
      scf.yield %c : f64
    }}
    memref.store %r, %x[%i] : {LINE}
  }}
  return
}}
func.func @main(%x: memref<16xf64>, %t: tensor<?xf64>, %k: index) -> (tensor<?xf64>, index) {{
  %global = memref.get_global @scale : memref<f64>
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c2, %gy = %c1, %gz = %c1) // launch
             threads(%tx, %ty, %tz) in (%sx = %c8, %sy = %c1, %sz = %c1)
             workgroup(%tile : memref<8xf64, 3>) {{
    %i = gpu.global_id x
    %a = memref.load %x[%i] : memref<16xf64>
    memref.store %a, %tile[%tx] : memref<8xf64, 3>
    gpu.barrier
    %b = memref.load %tile[%k] : memref<8xf64, 3>
    %scale = memref.load %global[] : memref<f64>
    %p = arith.mulf %b, %scale : f64
    memref.store %p, %x[%i] : memref<16xf64>
    gpu.terminator
  }}
  scf.for %i = %c0 to %c3 step %c1 {{ // short
    %a = memref.load %x[%c7] : memref<16xf64>
    memref.store %a, %x[%i] : memref<16xf64>
  }}
  %y = math.exp %t : tensor<?xf64> // elementwise
  %q = arith.divui %c8, %k : index
  return %y, %q : tensor<?xf64>, index
}}
""")
ONE = [LINE, LINE, "memref<4xf64>", "memref<4xf64>", "index"]
SOURCE += caller("one", request("autodiff", "ragged", "dup dup const"), ONE)
SOURCE += caller(
    "main_ragged", batch("one", ANY), [LINE, LINE, *["memref<?x4xf64>"] * 2, "tensor<?xindex>"]
)
SOURCE += caller("main_parallel", request("autodiff", "parallel", "dup const"), [LINE, LINE, KEYS])

STAGES = parse_pipeline(",".join(pipelines.to_nvvm(check_bounds=True)))


@pytest.fixture(scope="module")
def straight():
    with remarks.collecting() as made:
        return cuda.plan_of(cuda.lowered(load(SOURCE))), made


def test_going_on_from_the_text_after_each_stage_gives_the_same_plan(straight):
    module = load(SOURCE)
    for stage in STAGES:
        run_pipeline(module.operation, [str(stage)])
        module = io.parse(io.to_text(module, debug_info=True))
    plan, expected = cuda.plan_of(module), straight[0]
    assert plan.routines == expected.routines
    assert [*map(str, plan.checks)] == [*map(str, expected.checks)]
    assert plan.ptx == expected.ptx


def test_remarks_name_the_lines_that_the_user_wrote(straight):
    lines, found = SOURCE.splitlines(), {}
    for position, message in (x for x in straight[1] if "on a grid" in x.message):
        line = lines[position.line - 1]
        found.setdefault(line.partition("// ")[2] or line.split()[0], set()).add(message)
    usual = "on a grid of 128 threads per block"
    assert found == {
        "enzyme.batch": {usual, "on a grid, after a dry run that finds the sizes of its buffers"},
        "table": {
            "on a grid, with an atomic update",
            "on a grid, with its sum staged in shared memory if it has at most 1024 elements",
        },
        "parallel": {usual, f"{usual} (in the adjoint)"},
        "launch": {"on a grid of 32 threads per block"},
        "short": {"not on a grid: 3 iterations are too few for a launch"},
        "elementwise": {usual},
    }


def test_the_values_are_right_without_any_optimization(monkeypatch):
    is_optional = {name for name, x in OURS.items() if x.kind == "Optimization"}
    required = [str(x) for x in STAGES if x.name not in is_optional]
    monkeypatch.setattr(cuda, "to_nvvm", lambda _: required)
    gpu, steps = Emulated(SOURCE, max_blocks=1), np.arange(40) % 7
    gpu.agrees(*random(2, 4), *random(2, 40, 4), steps, name="main_ragged")
    gpu.agrees(*random(2, 40), steps, name="main_parallel")
    gpu.agrees(random(16), random(70), 2)


def test_a_program_has_remarks_until_it_is_saved(tmp_path):
    source = """func.func @f(%x: tensor<?xf64>) -> tensor<?xf64> {
      %y = math.sin %x : tensor<?xf64>
      return %y : tensor<?xf64>
    }"""
    program = enzyme_mlir.compile(source, target="cuda")
    assert program.text("remarks") == "<string>:2:12: remark: on a grid of 128 threads per block\n"
    program.save(tmp_path / "saved")
    with pytest.raises(enzyme_mlir.Error, match="another process has no remarks"):
        launcher.load(tmp_path / "saved").text("remarks")
