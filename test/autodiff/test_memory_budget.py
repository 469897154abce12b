"""Time loops are checkpointed when their tape would exceed the memory budget, and only then."""

import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from asking import ask, program
from llvm_effort import unoptimised
from numpy.testing import assert_allclose

import enzyme_mlir
from enzyme_mlir.passes import memory_budget

STEP = """scf.for %i = %c0 to %n step %c1 {
    %old = memref.load %u[%i] : memref<?xf64>
    %rate = memref.load %k[%i] : memref<?xf64>
    %sine = math.sin %old : f64
    %new = math.fma %sine, %rate, %old : f64
    memref.store %new, %u[%i] : memref<?xf64>
  }"""
SIGNATURE = "(%u: memref<?xf64>, %k: memref<?xf64>, %steps: index)"
BUFFERS = "(memref<?xf64>, memref<?xf64>, index) -> ()"
FOR = f"scf.for %t = %c0 to %steps step %c1 {{\n{STEP}\n}}"
WHILE = f"""scf.while (%t = %c0) : (index) -> index {{
    %more = arith.cmpi slt, %t, %steps : index
    %next = arith.addi %t, %c1 : index
    scf.condition(%more) %next : index
  }} do {{
  ^bb0(%next: index):
    {STEP}
    scf.yield %next : index
  }}"""
ITERATED = program("""func.func @f(%x: f64, %steps: index) -> f64 {
  %last = affine.for %t = 0 to %steps iter_args(%y = %x) -> f64 {
    %next = math.sin %y : f64
    affine.yield %next : f64
  }
  return %last : f64
}""")


def stepping(name, body, attributes=""):
    return program(f"""func.func private @{name}{SIGNATURE} {attributes}{{
      %n = memref.dim %u, %c0 : memref<?xf64>
      {body}
      return
    }}\n""")


def gradient(source, width=1):
    return ask(source, "autodiff", "dup const const", width=width)


def check(main, steps, runs=1, lanes=(), n=5):
    u, k = np.linspace(0.5, 1.5, n), np.linspace(0.001, 0.002, n)
    k.flags.writeable = False
    wanted, seed = u + 1e-30j, np.random.default_rng(0).random((*lanes, n))
    for _ in range(steps * runs):
        wanted += np.sin(wanted) * k
    main(u, du := seed.copy(), k, steps)
    assert_allclose(u, wanted.real, rtol=1e-13)
    assert_allclose(du, seed * wanted.imag * 1e30, rtol=1e-12)


def variants(function):
    """Count the times that the module of `function` has been lowered."""
    return len(function._compiler._lowered)


def peak():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def test_checkpoints_are_compiled_by_the_first_call_that_needs_them():
    main = enzyme_mlir.compile(gradient(stepping("f", FOR), 2), memory_budget="1K")["main"]
    for steps in (0, 25):
        check(main, steps, lanes=[2])
    assert variants(main) == 1
    # The first two run each iteration twice, and the last takes more replays.
    for steps in (26, 49, 3, 1000):
        check(main, steps, lanes=[2])
    assert variants(main) == 2
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
        before, n, steps = peak(), 8192, 1024
        main(np.ones(n), np.ones((2, n)), np.zeros(n), steps)
        assert peak() - before < 8 * n * steps / 8


@unoptimised()
def test_a_while_loop_and_a_callee_after_a_store_that_must_not_be_repeated():
    body = f"{WHILE}\nfunc.call @g(%u, %k, %steps) : {BUFFERS}"
    source = stepping("g", FOR, "attributes {no_inline} ") + stepping("f", body)
    count = """%calls = memref.load %counter[] : memref<index>
      %one = arith.constant 1 : index
      %more = arith.addi %calls, %one : index
      memref.store %more, %counter[] : memref<index>
      enzyme.autodiff"""
    source = gradient(source).replace("%a3: index", "%a3: index, %counter: memref<index>")
    compiled = enzyme_mlir.compile(source.replace("enzyme.autodiff", count), memory_budget=2000)
    counter = np.array(0)
    for steps in (0, 24, 25, 300):
        check(lambda *given: compiled["main"](*given, counter), steps, runs=2)
    assert counter == 4


@unoptimised()
def test_loops_whose_bounds_do_not_tell_their_trip_counts():
    """Each tapes about 8 KB in a step, and far less or more if a count is taken for 32."""
    rows = """%starts = memref.alloca() : memref<101xindex>
      affine.for %row = 0 to 101 {
        %start = affine.apply affine_map<(r) -> (10 * r)>(%row)
        memref.store %start, %starts[%row] : memref<101xindex>
      }
      scf.for %t = %c0 to %steps step %c1 {
        %rows = arith.constant 100 : index
        scf.for %row = %c0 to %rows step %c1 {
          %below = arith.addi %row, %c1 : index
          %start = memref.load %starts[%row] : memref<101xindex>
          %end = memref.load %starts[%below] : memref<101xindex>
      """ + STEP.replace("%c0 to %n", "%start to %end")
    loaded = """%ends = memref.alloc(%steps) : memref<?xindex>
      linalg.fill ins(%n : index) outs(%ends : memref<?xindex>)
      scf.for %t = %c0 to %steps step %c1 {
        %end = memref.load %ends[%t] : memref<?xindex>
      """ + STEP.replace("to %n", "to %end")
    branch = f"%any = arith.cmpi sgt, %n, %c1 : index\nscf.if %any {{\n{WHILE}"
    for body in (rows + "}}", loaded + "}", branch + "}"):
        main = enzyme_mlir.compile(gradient(stepping("f", body)), memory_budget="64K")["main"]
        for steps, count in ((5, 1), (10, 2)):
            check(main, steps, n=1000)
            assert variants(main) == count


@unoptimised()
def test_second_derivatives_of_a_carry():
    f = enzyme_mlir.compile(ITERATED, memory_budget=256)["f"]
    hvp, (y, slope, curvature) = enzyme_mlir.hvp(f), (0.7, 1.0, 0.0)
    for _ in range(500):
        y, slope, curvature = (
            np.sin(y),
            np.cos(y) * slope,
            np.cos(y) * curvature - np.sin(y) * slope**2,
        )
    assert_allclose(hvp(0.7, 500, 2.0), 2 * curvature)
    assert "memory budget of 128 bytes" in hvp.text("remarks")
    assert pickle.loads(pickle.dumps(f))._build.settings.memory_budget == "256"


@pytest.mark.parametrize(
    ("text", "size"), [("4096", 4096), ("1.5K", 1536), ("2GiB", 2 << 30), ("1e6", 10**6)]
)
def test_spellings(text, size):
    assert memory_budget.budget_in_bytes(text) == size


def test_the_default_is_a_quarter_of_what_the_container_allows(tmp_path, monkeypatch):
    (limit := tmp_path / "memory.max").write_text("4000\n")
    (unlimited := tmp_path / "other").write_text("max\n")
    monkeypatch.setattr(memory_budget, "_CONTAINER_LIMITS", (unlimited, limit, tmp_path / "none"))
    monkeypatch.setattr(memory_budget, "machine_memory", memory_budget.machine_memory.__wrapped__)
    assert memory_budget.budget_in_bytes(None) == 1000


@pytest.mark.parametrize(
    "budget", [0, -1, "", "0.1", float("nan"), True, "much", "1X", "1} cse{", [1]]
)
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(enzyme_mlir.Error, match=r"memory.budget must be"):
        enzyme_mlir.compile(ITERATED, memory_budget=budget)
