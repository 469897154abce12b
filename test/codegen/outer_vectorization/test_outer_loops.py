"""Sequential loops whose iterations run on vectors and threads. `random_nests` has more."""

import re
from unittest import mock

import numpy as np
import pytest
from pinning import vector_registers

import enzyme_mlir
from enzyme_mlir.codegen.outer_vectorization import cost_model
from enzyme_mlir.passes.manager import run_pipeline
from enzyme_mlir.passes.pipelines import TO_LOOPS

CONSTANTS = """
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f32"""

DISTANCES = f"""
!matrix = memref<?x?xf32>
!any = memref<?x?xf32, strided<[?, ?], offset: ?>>
// out[i] is the sum of (x[i, j] - w[c, j])^2 over j and c, and the result is the sum of out.
func.func @distances(%x: !matrix, %w: !any, %out: memref<?xf32>, %n: index) -> f32 {{{CONSTANTS}
  %k = memref.dim %w, %c0 : !any
  %d = memref.dim %w, %c1 : !any
  %total = scf.for %i = %c0 to %n step %c1 iter_args(%before = %zero) -> f32 {{
    %all = scf.for %c = %c0 to %k step %c1 iter_args(%partial = %zero) -> f32 {{
      %more = scf.for %j = %c0 to %d step %c1 iter_args(%sum = %partial) -> f32 {{
        %a = memref.load %x[%i, %j] : !matrix
        %b = memref.load %w[%c, %j] : !any
        %gap = arith.subf %a, %b : f32
        %square = arith.mulf %gap, %gap : f32
        %next = arith.addf %sum, %square : f32
        scf.yield %next : f32
      }}
      scf.yield %more : f32
    }}
    %is_number = arith.cmpf ord, %all, %all : f32
    cf.assert %is_number, "not a number"
    memref.store %all, %out[%i] : memref<?xf32>
    %next = arith.addf %before, %all : f32
    scf.yield %next : f32
  }}
  return %total : f32
}}"""

SOURCE = f"""{DISTANCES}
// The same with three rows of x for w, and its first elements for out.
func.func @overlapping(%elements: memref<?xf32>, %n: index) -> f32 {{
  %x = memref.reinterpret_cast %elements to offset: [0], sizes: [%n, 4], strides: [4, 1]
      : memref<?xf32> to memref<?x4xf32>
  %w = memref.subview %x[1, 0] [3, 4] [1, 1]
      : memref<?x4xf32> to memref<3x4xf32, strided<[4, 1], offset: 4>>
  %xs = memref.cast %x : memref<?x4xf32> to !matrix
  %ws = memref.cast %w : memref<3x4xf32, strided<[4, 1], offset: 4>> to !any
  %y = func.call @distances(%xs, %ws, %elements, %n) : (!matrix, !any, memref<?xf32>, index) -> f32
  return %y : f32
}}

// Adds t[i]^(j + 1) to sums[row, j], in any order.
func.func @powers(%t: memref<?xf32>, %sums: !any, %row: index) {{{CONSTANTS}
  %n = memref.dim %t, %c0 : memref<?xf32>
  %m = memref.dim %sums, %c1 : !any
  scf.for %i = %c0 to %n step %c1 {{
    %point = memref.load %t[%i] : memref<?xf32>
    %last = scf.for %j = %c0 to %m step %c1 iter_args(%power = %point) -> f32 {{
      %old = memref.load %sums[%row, %j] : !any
      %new = arith.addf %old, %power fastmath<reassoc> : f32
      memref.store %new, %sums[%row, %j] : !any
      %higher = arith.mulf %power, %point : f32
      scf.yield %higher : f32
    }}
  }}
  return
}}

// Takes differences down each column of 8 rows, which start `step` elements apart.
func.func @windows(%elements: memref<?xf32>, %n: index, %step: index) {{{CONSTANTS}
  %c8 = arith.constant 8 : index
  %one = arith.constant 1.0 : f32
  %rows = memref.reinterpret_cast %elements to offset: [0], sizes: [8, %n], strides: [%step, 1]
      : memref<?xf32> to memref<8x?xf32, strided<[?, 1]>>
  scf.for %i = %c0 to %n step %c1 {{
    %last = scf.for %j = %c0 to %c8 step %c1 iter_args(%before = %one) -> f32 {{
      %old = memref.load %rows[%j, %i] : memref<8x?xf32, strided<[?, 1]>>
      %new = arith.subf %before, %old : f32
      memref.store %new, %rows[%j, %i] : memref<8x?xf32, strided<[?, 1]>>
      scf.yield %old : f32
    }}
  }}
  return
}}

// Counts each iteration, in a region that is the same for all of them.
func.func @count(%sums: memref<?xf32>, %t: memref<?xf32>, %which: index) -> f32 {{{CONSTANTS}
  %one = arith.constant 1.0 : f32
  %n = memref.dim %t, %c0 : memref<?xf32>
  %total = scf.for %i = %c0 to %n step %c1 iter_args(%before = %zero) -> f32 {{
    scf.index_switch %which case 0 {{
      %old = memref.load %sums[%c0] : memref<?xf32>
      %new = arith.addf %old, %one fastmath<reassoc> : f32
      memref.store %new, %sums[%c0] : memref<?xf32>
      scf.yield
    }} default {{
    }}
    %point = memref.load %t[%i] : memref<?xf32>
    %c99 = arith.constant 99 : index
    %power = scf.for %j = %c0 to %c99 step %c1 iter_args(%lower = %one) -> f32 {{
      %higher = arith.mulf %lower, %point : f32
      scf.yield %higher : f32
    }}
    %next = arith.addf %before, %power : f32
    scf.yield %next : f32
  }}
  return %total : f32
}}

// Sets x[i, 0] to 99 times the sum of two integers: the extent of axis i % 2, and max(i, 1)^-1.
func.func @integers(%x: !matrix) {{{CONSTANTS}
  %minus = arith.constant -1 : i64
  %c99 = arith.constant 99 : index
  %n = memref.dim %x, %c0 : !matrix
  scf.for %i = %c0 to %n step %c1 {{
    %axis = arith.andi %i, %c1 : index
    %extent = memref.dim %x, %axis : !matrix
    %is_first = arith.cmpi eq, %i, %c0 : index
    %inverse = scf.if %is_first -> index {{
      scf.yield %c1 : index
    }} else {{
      %base = arith.index_cast %i : index to i64
      %power = math.ipowi %base, %minus : i64
      %whole = arith.index_cast %power : i64 to index
      scf.yield %whole : index
    }}
    %both = arith.addi %extent, %inverse : index
    %word = arith.index_cast %both : index to i64
    %term = arith.sitofp %word : i64 to f32
    %total = scf.for %j = %c0 to %c99 step %c1 iter_args(%sum = %zero) -> f32 {{
      %next = arith.addf %sum, %term : f32
      scf.yield %next : f32
    }}
    memref.store %total, %x[%i, %c0] : !matrix
  }}
  return
}}

// y[i] is the sum of the polynomial p[i, 1] at the points t, if that is positive.
func.func @polynomials(%p: memref<?x2x?xf32>, %t: memref<?xf32>, %y: memref<?xf32>) {{{CONSTANTS}
  %c2 = arith.constant 2 : index
  %n = memref.dim %p, %c0 : memref<?x2x?xf32>
  %d = memref.dim %p, %c2 : memref<?x2x?xf32>
  %m = memref.dim %t, %c0 : memref<?xf32>
  %top = arith.subi %d, %c1 : index
  scf.for %i = %c0 to %n step %c1 {{
    %total = scf.for %k = %c0 to %m step %c1 iter_args(%sum = %zero) -> f32 {{
      %point = memref.load %t[%k] : memref<?xf32>
      %value = scf.for %j = %c0 to %d step %c1 iter_args(%high = %zero) -> f32 {{
        %degree = arith.subi %top, %j : index
        %a = memref.load %p[%i, %c1, %degree] : memref<?x2x?xf32>
        %shifted = arith.mulf %high, %point : f32
        %next = arith.addf %shifted, %a : f32
        scf.yield %next : f32
      }}
      %more = arith.addf %sum, %value : f32
      scf.yield %more : f32
    }}
    %is_positive = arith.cmpf ogt, %total, %zero : f32
    scf.if %is_positive {{
      memref.store %total, %y[%i] : memref<?xf32>
    }}
  }}
  return
}}

// Counts, for each key, the words that agree with it in more than two places.
func.func @matches(%words: memref<?x?xi8>, %keys: memref<?x?xi8>, %counts: memref<?xf32>)
    {{{CONSTANTS}
  %c2 = arith.constant 2 : index
  %one = arith.constant 1.0 : f32
  %n = memref.dim %words, %c0 : memref<?x?xi8>
  %m = memref.dim %keys, %c0 : memref<?x?xi8>
  %d = memref.dim %keys, %c1 : memref<?x?xi8>
  scf.for %i = %c0 to %n step %c1 {{
    scf.for %k = %c0 to %m step %c1 {{
      %score = scf.for %j = %c0 to %d step %c1 iter_args(%same = %c0) -> index {{
        %a = memref.load %words[%i, %j] : memref<?x?xi8>
        %b = memref.load %keys[%k, %j] : memref<?x?xi8>
        %is_same = arith.cmpi eq, %a, %b : i8
        %more = arith.addi %same, %c1 : index
        %next = arith.select %is_same, %more, %same : index
        scf.yield %next : index
      }}
      %is_match = arith.cmpi ugt, %score, %c2 : index
      scf.if %is_match {{
        %old = memref.load %counts[%k] : memref<?xf32>
        %new = arith.addf %old, %one fastmath<reassoc> : f32
        memref.store %new, %counts[%k] : memref<?xf32>
      }}
    }}
  }}
  return
}}

func.func @each_row(%t: memref<?xf32>, %sums: !any) {{{CONSTANTS}
  %rows = memref.dim %sums, %c0 : !any
  scf.parallel (%row) = (%c0) to (%rows) step (%c1) {{
    func.call @powers(%t, %sums, %row) : (memref<?xf32>, !any, index) -> ()
  }}
  return
}}"""


@pytest.fixture(scope="module", autouse=True)
def wide_registers():
    with vector_registers(512):
        yield


@pytest.fixture(scope="module", params=[512, 128])
def program(request):
    # The cost model would leave most of these loops scalar on the narrow registers.
    bar = cost_model._WORTHWHILE * 512 / request.param
    with vector_registers(request.param), mock.patch.object(cost_model, "_WORTHWHILE", bar):
        return enzyme_mlir.compile(SOURCE)


def numbers(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def in_order(terms):
    return np.cumsum(terms, axis=-1, dtype=np.float32)[..., -1]


def lowered(source):
    module = enzyme_mlir.parse(source)
    with module.context, module.operation.location:
        run_pipeline(module.operation, TO_LOOPS)
    return str(module)


def test_the_iterations_share_vectors_and_threads():
    text = lowered(DISTANCES)
    assert "arith.mulf" in text.partition("attributes {enzyme.task")[2]
    assert any("arith.mulf" in line and "vector<32xf32>" in line for line in text.splitlines())


def test_an_iteration_that_reads_what_another_wrote_stays_in_order():
    chained = DISTANCES.replace(
        "%b = memref.load %w[%c, %j] : !any", "%b = memref.load %out[%j] : memref<?xf32>"
    )
    assert "vector<" not in lowered(chained)


@pytest.mark.parametrize("n", [1, 31, 64, 1003, 2**18 + 77])
def test_every_sum_keeps_its_bits(program, n):
    x, w, out = numbers(n, 5), numbers(5, 3).T, np.zeros(n, np.float32)
    wanted = in_order(((x[:, None] - w) ** 2).reshape(n, -1))
    assert program["distances"](x, w, out, n) == in_order(wanted)
    np.testing.assert_array_equal(out, wanted)


def test_buffers_that_overlap_run_in_order(program):
    n = 500
    elements = numbers(4 * n) / 8
    wanted = elements.copy()
    for i in range(n):
        rows = wanted.reshape(n, 4)
        wanted[i] = in_order(((rows[i] - rows[1:4]) ** 2).ravel())
    program["overlapping"](elements, n)
    np.testing.assert_array_equal(elements, wanted)


@pytest.mark.parametrize("step", [0, 3, 999, 1000])
def test_rows_that_overlap_run_in_order(program, step):
    elements = numbers(8000)
    wanted = elements.copy()
    for i in range(1000):
        before = np.float32(1)
        for at in i + step * np.arange(8):
            before, wanted[at] = wanted[at], before - wanted[at]
    program["windows"](elements, 1000, step)
    np.testing.assert_array_equal(elements, wanted)


def test_what_is_the_same_in_all_lanes_still_adds_once_for_each(program):
    sums = np.zeros(1, np.float32)
    assert program["count"](sums, -np.ones(1000, np.float32), 0) == -1000
    assert sums == 1000


def test_lanes_ask_for_their_own_extents_and_skip_a_guarded_power(program):
    x, i = np.zeros((1000, 9), np.float32), np.arange(1000)
    program["integers"](x)
    np.testing.assert_array_equal(x[:, 0], 99 * (np.take(x.shape, i % 2) + (i < 2)))


def test_a_row_that_no_iteration_reads_need_not_exist(program):
    n, nothing = 1 << 20, np.zeros((0, 4096), np.float32)
    assert program["distances"](nothing, nothing[:, :8], np.ones(n, np.float32), n) == 0


def test_a_check_fails_in_any_lane(program):
    x = numbers(640, 8)
    x[77, 3] = np.nan
    with pytest.raises(enzyme_mlir.Error, match="not a number"):
        program["distances"](x, numbers(9, 8), np.zeros(640, np.float32), 640)


@pytest.mark.parametrize("view", [np.s_[:, :], np.s_[::-1, ::2]], ids=["dense", "strided"])
def test_shared_sums_are_right_and_repeatable(program, view):
    t, first, second = numbers(100_001), np.ones((4, 12), np.float32), np.ones((4, 12), np.float32)
    program["powers"](t, first[view], 1)
    program["each_row"](t, second[view])
    wanted = np.ones((4, 12))
    wanted[view][1] += [np.sum(t.astype(float) ** (j + 1)) for j in range(len(wanted[view][1]))]
    np.testing.assert_allclose(first, wanted, rtol=1e-5, atol=2e-3)
    np.testing.assert_array_equal(second[view], [first[view][1]] * 4)


def test_rows_are_packed_and_only_chosen_lanes_take_a_branch():
    module = enzyme_mlir.parse(SOURCE)
    run_pipeline(module.operation, ["enzyme-parallelize-loops"])
    functions = {x.name.value: str(x) for x in module.body}
    for name in ("distances", "polynomials", "matches"):
        assert re.search(r"vector.load .* memref<\?x32x", functions[name]), name
    for name in ("integers", "polynomials", "matches"):
        assert "math.cttz" in functions[name], name


def test_a_row_that_is_read_backwards_and_a_store_under_a_condition(program):
    p, t, y = numbers(1003, 2, 4), numbers(5), np.ones(1003, np.float32)
    program["polynomials"](p, t, y)
    totals = in_order(np.stack([np.polyval(p[:, 1, ::-1].T, x) for x in t], 1))
    np.testing.assert_array_equal(y, np.where(totals > 0, totals, 1))


def test_rows_of_bytes_and_a_shared_sum_under_a_condition(program):
    words, counts = (3 * numbers(20_003, 6)).astype(np.int8), np.zeros(7, np.float32)
    program["matches"](words, words[:7].copy(), counts)
    np.testing.assert_array_equal(counts, ((words[:, None] == words[:7]).sum(2) > 2).sum(0))
