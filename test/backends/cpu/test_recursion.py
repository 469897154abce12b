"""Recursive functions, whose last levels are inlined, and the stacks that their derivatives use."""

import itertools

import numpy as np
import pytest

import enzyme_mlir

CONSTANTS = """
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
"""
STACK = "!enzyme.Cache<index>"
SOURCE = f"""
!reals = !enzyme.Cache<f64>

// Logs each visit before the test and after the branch. A level has as many calls as its depth.
func.func private @log(%log: memref<?xindex>, %entry: index) {{ {CONSTANTS}
  %count = memref.load %log[%c0] : memref<?xindex>
  %next = arith.addi %count, %c1 : index
  memref.store %next, %log[%c0] : memref<?xindex>
  memref.store %entry, %log[%next] : memref<?xindex>
  return
}}
func.func @visit(%log: memref<?xindex>, %depth: index, %path: index) -> index {{ {CONSTANTS}
  func.call @log(%log, %path) : (memref<?xindex>, index) -> ()
  %goes_on = arith.cmpi sgt, %depth, %c0 : index
  %leaves = scf.if %goes_on -> index {{
    %less = arith.subi %depth, %c1 : index
    %sum = scf.for %i = %c0 to %depth step %c1 iter_args(%s = %c0) -> index {{
      %doubled = arith.muli %path, %c2 : index
      %longer = arith.addi %doubled, %i : index
      %n = func.call @visit(%log, %less, %longer) : (memref<?xindex>, index, index) -> index
      %t = arith.addi %s, %n : index
      scf.yield %t : index
    }}
    scf.yield %sum : index
  }} else {{
    scf.yield %c1 : index
  }}
  func.call @log(%log, %leaves) : (memref<?xindex>, index) -> ()
  return %leaves : index
}}

// The two calls have different tests.
func.func @chebyshev(%x: f64, %n: index) -> f64 {{ {CONSTANTS}
  %is_small = arith.cmpi ult, %n, %c2 : index
  %r = scf.if %is_small -> f64 {{
    %one = arith.constant 1.0 : f64
    %is_zero = arith.cmpi eq, %n, %c0 : index
    %low = arith.select %is_zero, %one, %x : f64
    scf.yield %low : f64
  }} else {{
    %n1 = arith.subi %n, %c1 : index
    %n2 = arith.subi %n, %c2 : index
    %t1 = func.call @chebyshev(%x, %n1) : (f64, index) -> f64
    %t2 = func.call @chebyshev(%x, %n2) : (f64, index) -> f64
    %twice = arith.addf %x, %x : f64
    %product = arith.mulf %twice, %t1 : f64
    %high = arith.subf %product, %t2 : f64
    scf.yield %high : f64
  }}
  return %r : f64
}}
func.func @slope(%x: f64, %n: index) -> f64 {{
  %one = arith.constant 1.0 : f64
  %dx = enzyme.autodiff @chebyshev(%x, %n, %one) {{
    activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  }} : (f64, index, f64) -> f64
  return %dx : f64
}}

// Counts the nodes of a tree. Its test reads memory, which is there only for a node that exists.
func.func @size(%children: memref<?x2xindex>, %node: index) -> index {{ {CONSTANTS}
  %first = memref.load %children[%node, %c0] : memref<?x2xindex>
  %end = memref.load %children[%node, %c1] : memref<?x2xindex>
  %is_sane = arith.cmpi sge, %end, %first : index
  cf.assert %is_sane, "the children are out of order"
  %is_leaf = arith.cmpi eq, %first, %c0 : index
  %r = scf.if %is_leaf -> index {{
    scf.yield %c1 : index
  }} else {{
    %sum = scf.for %i = %first to %end step %c1 iter_args(%s = %c1) -> index {{
      %n = func.call @size(%children, %i) : (memref<?x2xindex>, index) -> index
      %t = arith.addi %s, %n : index
      scf.yield %t : index
    }}
    scf.yield %sum : index
  }}
  return %r : index
}}

// Pushes each positive move, and pops for any other. Reports what was popped, and the depth.
func.func @play(%moves: memref<?xindex>, %seen: memref<?x2xindex>) {{ {CONSTANTS}
  %s = "enzyme.init"() : () -> {STACK}
  %n = memref.dim %moves, %c0 : memref<?xindex>
  scf.for %i = %c0 to %n step %c1 {{
    %move = memref.load %moves[%i] : memref<?xindex>
    %is_push = arith.cmpi sgt, %move, %c0 : index
    scf.if %is_push {{
      "enzyme.push"(%s, %move) : ({STACK}, index) -> ()
    }} else {{
      %top = "enzyme.pop"(%s) : ({STACK}) -> index
      memref.store %top, %seen[%i, %c0] : memref<?x2xindex>
    }}
    %depth = "enzyme.depth"(%s) : ({STACK}) -> index
    memref.store %depth, %seen[%i, %c1] : memref<?x2xindex>
  }}
  return
}}

// %a and %b go together, though popped in the other order. %c has one more entry than they do.
func.func private @fill(%a: {STACK}, %b: !reals, %c: {STACK}, %n: index) {{ {CONSTANTS}
  %more = arith.cmpi sgt, %n, %c0 : index
  scf.if %more {{
    %less = arith.subi %n, %c1 : index
    func.call @fill(%a, %b, %c, %less) : ({STACK}, !reals, {STACK}, index) -> ()
    "enzyme.push"(%a, %n) : ({STACK}, index) -> ()
    "enzyme.push"(%c, %less) : ({STACK}, index) -> ()
    %whole = arith.index_cast %n : index to i64
    %real = arith.sitofp %whole : i64 to f64
    %root = math.sqrt %real : f64
    "enzyme.push"(%b, %root) : (!reals, f64) -> ()
  }}
  return
}}
func.func @records(%numbers: memref<?x2xindex>, %roots: memref<?xf64>) {{ {CONSTANTS}
  %n = memref.dim %roots, %c0 : memref<?xf64>
  %a = "enzyme.init"() : () -> {STACK}
  %b = "enzyme.init"() : () -> !reals
  %c = "enzyme.init"() : () -> {STACK}
  func.call @fill(%a, %b, %c, %n) : ({STACK}, !reals, {STACK}, index) -> ()
  "enzyme.push"(%c, %c0) : ({STACK}, index) -> ()
  scf.for %i = %c0 to %n step %c1 {{
    %root = "enzyme.pop"(%b) : (!reals) -> f64
    memref.store %root, %roots[%i] : memref<?xf64>
    %late = "enzyme.pop"(%c) : ({STACK}) -> index
    %number = "enzyme.pop"(%a) : ({STACK}) -> index
    memref.store %number, %numbers[%i, %c0] : memref<?x2xindex>
    memref.store %late, %numbers[%i, %c1] : memref<?x2xindex>
  }}
  return
}}

// The two stacks change places at each call.
func.func private @deal(%a: {STACK}, %b: {STACK}, %n: index) {{ {CONSTANTS}
  %more = arith.cmpi sgt, %n, %c0 : index
  scf.if %more {{
    %less = arith.subi %n, %c1 : index
    "enzyme.push"(%a, %n) : ({STACK}, index) -> ()
    "enzyme.push"(%b, %c0) : ({STACK}, index) -> ()
    func.call @deal(%b, %a, %less) : ({STACK}, {STACK}, index) -> ()
  }}
  return
}}
func.func @dealt(%n: index) -> (index, index) {{
  %a = "enzyme.init"() : () -> {STACK}
  %b = "enzyme.init"() : () -> {STACK}
  func.call @deal(%a, %b, %n) : ({STACK}, {STACK}, index) -> ()
  %first = "enzyme.pop"(%a) : ({STACK}) -> index
  %second = "enzyme.pop"(%b) : ({STACK}) -> index
  return %first, %second : index, index
}}
"""


@pytest.fixture(scope="module")
def program():
    return enzyme_mlir.compile(SOURCE)


@pytest.mark.parametrize("depth", range(7))
def test_effects_keep_their_order(program, depth):
    wanted = []

    def visit(depth, path):
        wanted.append(path)
        wanted.append(leaves := sum(visit(depth - 1, 2 * path + i) for i in range(depth)) or 1)
        return leaves

    log = np.zeros(5000, np.int64)
    assert program["visit"](log, depth, 1) == visit(depth, 1)
    assert log[1 : 1 + log[0]].tolist() == wanted


@pytest.mark.parametrize("n", [0, 1, 2, 3, 4, 17])
def test_calls_with_different_tests(program, n):
    polynomial = np.polynomial.Chebyshev.basis(n)
    assert program["chebyshev"](0.3, n) == pytest.approx(polynomial(0.3))
    assert program["slope"](0.3, n) == pytest.approx(polynomial.deriv()(0.3))


def test_a_test_that_reads_memory(program):
    children = np.array([[1, 4], [0, 0], [4, 6], [1 << 40, 1 << 40], [6, 7], [0, 0], [0, 0]])
    assert [program["size"](children, node) for node in range(7)] == [7, 1, 4, 1, 2, 1, 1]
    children[6] = 1, 0
    with pytest.raises(enzyme_mlir.Error, match="out of order"):
        program["size"](children, 0)


def test_a_stack_crosses_its_segments_both_ways(program):
    runs = [4, -4, 5, -2, 2, -1, 8, -1, 2, -13, 300, -177, 3000, -3123]
    counter = itertools.count(1)
    moves = [next(counter) if run > 0 else 0 for run in runs for _ in range(abs(run))]
    stack, wanted = [], []
    for move in moves:
        popped = stack.append(move) if move else stack.pop()
        wanted.append([popped or 0, len(stack)])
    seen = np.zeros((len(moves) + 1, 2), np.int64)
    with pytest.raises(enzyme_mlir.Error, match="the stack is empty"):
        program["play"](np.array([*moves, 0]), seen)
    assert seen[:-1].tolist() == wanted


def test_only_stacks_that_go_together_are_merged(program):
    numbers, roots = np.zeros((70, 2), np.int64), np.zeros(70)
    program["records"](numbers, roots)
    assert numbers.tolist() == [[70, 0], *([k, k] for k in range(69, 0, -1))]
    assert np.array_equal(roots, np.sqrt(numbers[:, 0]))
    assert [program["dealt"](n) for n in (5, 6)] == [(1, 0), (0, 1)]
