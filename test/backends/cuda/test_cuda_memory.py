"""What warps do to memory: whole sectors, no races, and a tape for each parallel iteration."""

import cuda_traces
import numpy as np
import pytest
from cuda_support import ANY, Emulated, batch, caller, random, request, with_constants
from emulator.trace import ATOMIC, FIELDS, LOAD, STORE

from benchmarks.gpu.prepare import SOURCES
from benchmarks.problems import ba
from enzyme_mlir import Error

ANY_LAYOUT = "strided<[?], offset: ?>"
ROWS = with_constants(f"""
func.func private @f(%x: memref<?xf32, {ANY_LAYOUT}>) {{
  %n = memref.dim %x, %c0 : memref<?xf32, {ANY_LAYOUT}>
  %one = arith.constant 1.0 : f32
  %last = scf.for %i = %c0 to %n step %c1 iter_args(%before = %one) -> f32 {{
    %a = memref.load %x[%i] : memref<?xf32, {ANY_LAYOUT}>
    %ok = arith.cmpf olt, %a, %one : f32
    cf.assert %ok, "too large"
    memref.store %before, %x[%i] : memref<?xf32, {ANY_LAYOUT}>
    scf.yield %a : f32
  }}
  return
}}
func.func private @pick(%x: tensor<200xf64>, %k: index) -> f64 {{
  %y = tensor.extract %x[%k] : tensor<200xf64>
  return %y : f64
}}
func.func @main_sums(%x: tensor<?x?xf64>, %y: tensor<?xf64>) -> tensor<?xf64> {{
  %sums = linalg.reduce {{ arith.addf }} ins(%x : tensor<?x?xf64>) outs(%y : tensor<?xf64>)
      dimensions = [1]
  return %sums : tensor<?xf64>
}}
func.func @main_halves(%x: memref<?x4xf64>, %n: index) {{
  scf.parallel (%i) = (%c0) to (%n) step (%c1) {{
    %row = arith.divui %i, %c2 : index
    %half = arith.remui %i, %c2 : index
    scf.for %j = %half to %c4 step %c2 {{
      %a = memref.load %x[%row, %j] : memref<?x4xf64>
      %b = math.exp %a : f64
      memref.store %b, %x[%row, %j] : memref<?x4xf64>
    }}
    %own = memref.load %x[%row, %half] : memref<?x4xf64>
    %negated = arith.negf %own : f64
    memref.store %negated, %x[%row, %half] : memref<?x4xf64>
  }}
  return
}}
""")

# Each element grows in place until it passes a limit, and then makes a ragged number of calls.
GROW = with_constants("""
func.func private @step(%a: f64) -> f64 attributes {no_inline} {
  %s = math.sin %a : f64
  %p = arith.mulf %s, %a : f64
  return %p : f64
}
func.func private @once(%x: memref<?x3xf64>) {
  %n = memref.dim %x, %c0 : memref<?x3xf64>
  %limit = arith.constant 2.0 : f64
  scf.parallel (%i, %j) = (%c1, %c0) to (%n, %c3) step (%c1, %c1) {
    scf.while : () -> () {
      %a = memref.load %x[%i, %j] : memref<?x3xf64>
      %more = arith.cmpf olt, %a, %limit : f64
      scf.condition(%more)
    } do {
      %a = memref.load %x[%i, %j] : memref<?x3xf64>
      %b = math.sqrt %a : f64
      %c = arith.addf %a, %b : f64
      memref.store %c, %x[%i, %j] : memref<?x3xf64>
      scf.yield
    }
    %a = memref.load %x[%i, %j] : memref<?x3xf64>
    %r = scf.for %k = %c0 to %j step %c1 iter_args(%b = %a) -> f64 {
      %c = func.call @step(%b) : (f64) -> f64
      scf.yield %c : f64
    }
    %s = math.absf %r : f64
    memref.store %s, %x[%i, %j] : memref<?x3xf64>
  }
  return
}
func.func private @often(%x: memref<?x3xf64>, %times: index) {
  scf.for %t = %c0 to %times step %c1 {
    func.call @once(%x) : (memref<?x3xf64>) -> ()
  }
  return
}
""")


def accesses(*rows, **common):
    """Return a trace of 8-byte accesses. A row has what differs from a load by thread 0."""
    plain = dict.fromkeys(FIELDS, 0) | {"size": 8, "alignment": 8} | common
    return {name: np.array([(plain | row)[name] for row in rows]) for name in FIELDS}


def test_the_checks_of_a_trace_find_waste_and_races():
    for pitch, sectors in [(8, 8), (16, 16), (88, 32)]:
        warp = accesses(*({"thread": k, "address": pitch * k} for k in range(32)))
        assert cuda_traces.traffic(warp) == (sectors, 8)
    for other, problem in [
        ({"block": 1, "block_barriers": 1}, "two blocks"),
        ({"thread": 32, "warp_barriers": 1}, "two warps"),
        ({"thread": 1, "kind": ATOMIC}, "two threads"),
        ({"address": 12}, "misaligned"),
    ]:
        with pytest.raises(AssertionError, match=problem):
            cuda_traces.check(accesses({"kind": STORE}, other), is_shared=False)
    later = {"thread": 1, "warp_barriers": 1}, {"thread": 32, "block_barriers": 1}, {"block": 1}
    cuda_traces.check(accesses({"kind": STORE}, *later, kind=LOAD), is_shared=True)


def test_the_ba_jacobian_moves_whole_sectors():
    gpu = Emulated(SOURCES["ba"], traced=True, max_blocks=1)
    gpu.agrees(*ba.inputs(150), name="jacobian")
    assert gpu.threads == [128]
    assert gpu.waste < 1.15


def shifted(x):
    return np.insert(x[:, :-1], 0, 1, axis=1)


@pytest.fixture(scope="module")
def rows():
    return Emulated(
        ROWS
        + caller("main", batch("f", ANY), ["memref<?x?xf32, strided<[?, ?]>>"])
        + caller("main_columns", batch("f", ANY), ["memref<?x?xf32, strided<[1, ?]>>"])
        + caller(
            "main_pick", batch("pick", ANY), ["tensor<?x200xf64>", "index"], ["tensor<?xf64>"]
        ),
        traced=True,
        max_blocks=1,
    )


@pytest.mark.parametrize(("order", "name"), [("C", "main"), ("F", "main"), ("F", "main_columns")])
def test_long_rows_of_a_device_array_are_coalesced_in_either_layout(rows, order, name):
    x = random(40, 48, dtype="f4")
    stored = rows.program.to_device(x.ravel(order))
    interface = stored.__cuda_array_interface__ | {
        "shape": x.shape,
        "strides": x.copy(order).strides,
    }
    rows.forget()
    rows.program[name](type("View", (), {"__cuda_array_interface__": interface}))
    np.testing.assert_array_equal(stored.numpy().reshape(x.shape, order=order), shifted(x))
    assert rows.waste < 1.1


def test_a_thread_that_fails_still_serves_its_warp(rows):
    x = random(35, 3, dtype="f4")
    x[33, 1] = 2
    stored = rows.program.to_device(x)
    with pytest.raises(Error, match="too large"):
        rows.program["main"](stored)
    np.testing.assert_array_equal(stored.numpy(), np.where(x[:, 1:2] > 1, x, shifted(x)))


def test_a_row_is_not_copied_for_one_element_or_if_iterations_share_it(rows):
    rows.agrees(random(64, 200), 7, name="main_pick")
    assert rows.sectors == 64 + 16
    rows.agrees(random(20, 4), 40, name="main_halves")


def test_threads_share_a_row_that_is_summed(rows):
    rows.agrees(random(16, 40), random(16), name="main_sums")
    assert rows.waste < 1.1


@pytest.mark.parametrize(("callee", "lanes"), [("once", ()), ("often", (2,))])
def test_the_iterations_of_a_parallel_loop_have_their_own_tapes(callee, lanes):
    times = [2] * len(lanes)
    gradient = request("autodiff", callee, "dup" + " const" * len(times), width=1 + len(lanes))
    kinds = ["memref<?x3xf64>", f"memref<{'2x' * len(lanes)}?x3xf64>", *["index"] * len(times)]
    gpu = Emulated(GROW + caller("main", gradient, kinds), traced=True, max_blocks=2)
    gpu.agrees(random(1, 3), random(*lanes, 1, 3), *times)
    gpu.agrees(random(50, 3), random(*lanes, 50, 3), *times)
    serial = zip(gpu.threads, gpu.accesses, strict=True)
    assert max(count for threads, count in serial if threads == 1) < 49
    assert 256 in gpu.threads


def test_a_dry_run_that_needs_a_long_buffer_itself_gets_more_room():
    source = with_constants("""
    func.func private @f(%n: index) -> index {
      %first = memref.alloc(%n) : memref<?xindex>
      linalg.fill ins(%n : index) outs(%first : memref<?xindex>)
      %half = arith.divui %n, %c2 : index
      %m = memref.load %first[%half] : memref<?xindex>
      %second = memref.alloc(%m) : memref<?xindex>
      linalg.fill ins(%half : index) outs(%second : memref<?xindex>)
      %r = memref.load %second[%half] : memref<?xindex>
      memref.dealloc %first : memref<?xindex>
      memref.dealloc %second : memref<?xindex>
      return %r : index
    }
    """)
    gpu = Emulated(source + caller("main", batch("f", ANY), *[["tensor<?xindex>"]] * 2))
    assert gpu(np.array([2, 1000, 30])).tolist() == [1, 500, 15]
    *dry_runs, kernel = gpu.device.launches
    assert 1 < len(dry_runs) <= 3
    assert kernel.scratch == 8 * (1000 + 2)  # The second buffer takes the place of the first.
