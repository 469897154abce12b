"""Lane accesses, stacks and the program's own buffers."""

import re
import resource
from functools import cache

import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir.autodiff.lower import raise_lane_ops
from enzyme_mlir.ir import walk
from enzyme_mlir.passes.manager import run_pipeline
from enzyme_mlir.program import load

INDICES = """
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
"""


def expanded(source):
    module = enzyme_mlir.parse(source)
    run_pipeline(module.operation, ["enzyme-expand"])
    return module


def directly(source):
    return enzyme_mlir.compile(source)


def through_stock_ops(source):
    text = enzyme_mlir.to_text(expanded(source))
    assert "enzyme" not in text.replace("@enzyme.grow", "")
    return enzyme_mlir.compile(text)


both_ways = pytest.mark.parametrize("compile_", [directly, through_stock_ops])


def swap_source(lanes, layout, element="f64"):
    """Return a function that swaps the lanes at two positions of a buffer."""
    prefix = "".join(f"{extent}x" for extent in lanes)
    buffer, tensor = f"memref<{prefix}?x{element}{layout}>", f"tensor<{prefix}{element}>"
    return f"""func.func @f(%m: {buffer}, %i: index, %j: index) {{
      %a = "enzyme.read"(%m, %i) : ({buffer}, index) -> {tensor}
      %b = "enzyme.read"(%m, %j) : ({buffer}, index) -> {tensor}
      "enzyme.write"(%b, %m, %i) : ({tensor}, {buffer}, index) -> ()
      "enzyme.write"(%a, %m, %j) : ({tensor}, {buffer}, index) -> ()
      return
    }}"""


def check_swap(function, array):
    wanted = array.copy()
    wanted[..., [1, 3]] = wanted[..., [3, 1]]
    function(array, 1, 3)
    np.testing.assert_array_equal(array, wanted)


LANES = [(), (1,), (3,), (8,), (28,), (300,), ("?",), (4, 8), (1, 3), (3, "?")]


@cache
def strided_swaps(compile_):
    layouts = (f", strided<[{', '.join('?' * (len(x) + 1))}], offset: ?>" for x in LANES)
    sources = map(swap_source, LANES, layouts)
    return compile_("".join(x.replace("@f", f"@f{k}") for k, x in enumerate(sources)))


@both_ways
@pytest.mark.parametrize("lanes", LANES)
def test_lanes_move_under_any_strides(compile_, lanes):
    function = strided_swaps(compile_)[f"f{LANES.index(lanes)}"]
    shape = [*(6 if extent == "?" else extent for extent in lanes), 5]
    values = np.arange(np.prod(shape), dtype=float).reshape(shape)
    check_swap(function, values.copy())
    check_swap(function, np.asfortranarray(values))
    check_swap(function, np.repeat(values, 2, axis=0)[::2])
    check_swap(function, np.flip(values.copy()))


@pytest.mark.parametrize(
    ("element", "dtype"),
    [("i1", bool), ("index", np.int64), ("f16", np.float16), ("complex<f32>", "F")],
)
@pytest.mark.parametrize(("layout", "order"), [("", "C"), (", strided<[1, 20]>", "F")])
def test_lanes_of_other_types(element, dtype, layout, order):
    values = np.random.default_rng(0).integers(0, 3, (20, 5)).astype(dtype, order=order)
    check_swap(directly(swap_source([20], layout, element))["f"], values)


@pytest.mark.parametrize("lanes", LANES[2:])
def test_expanded_accesses_are_raised_again(lanes):
    module = expanded(swap_source(lanes, ""))
    raise_lane_ops(module.operation)
    names = [op.name for op in walk.nested(module.operation)]
    assert (names.count("enzyme.read"), names.count("enzyme.write")) == (2, 2)
    assert "scf.for" not in names


def test_expansion_does_not_grow_with_the_width():
    sizes = {len(walk.nested(expanded(swap_source([n], "")).operation)) for n in (2, 64, 1000)}
    assert len(sizes) == 1


@both_ways
@pytest.mark.parametrize("extent", ["4", "400", "?"])
def test_a_read_is_a_copy(compile_, extent):
    buffer, tensor = f"memref<{extent}xf64>", f"tensor<{extent}xf64>"
    source = f"""func.func @f(%m: {buffer}, %n: index) -> (f64, {tensor}) {{ {INDICES}
      %zero = arith.constant 0.0 : f64
      %t = "enzyme.read"(%m) : ({buffer}) -> {tensor}
      %sum = scf.for %i = %c0 to %n step %c1 iter_args(%s = %zero) -> f64 {{
        %x = tensor.extract %t[%c1] : {tensor}
        %next = arith.addf %s, %x : f64
        memref.store %next, %m[%c1] : {buffer}
        scf.yield %next : f64
      }}
      %u = "enzyme.read"(%m) : ({buffer}) -> {tensor}
      enzyme.fill_zero %m : {buffer}
      %v = arith.negf %u : {tensor}
      return %sum, %v : f64, {tensor}
    }}"""
    values = np.ones(7 if extent == "?" else int(extent))
    total, negated = compile_(source)["f"](values, 3)
    assert (total, negated[:3].tolist(), values.any()) == (3, [-1, -3, -1], False)


@both_ways
def test_a_buffer_with_lanes_innermost(compile_):
    view = "memref<3x?xf64, strided<[1, 3]>>"
    source = f"""func.func @f(%x: f64, %out: memref<3x?xf64>) {{ {INDICES}
      %n = memref.dim %out, %c1 : memref<3x?xf64>
      %raw = memref.alloc(%n) : memref<?x3xf64>
      %m = memref.transpose %raw (i, j) -> (j, i) : memref<?x3xf64> to {view}
      enzyme.fill_zero %m : {view}
      %t = "enzyme.broadcast"(%x) {{shape = array<i64: 3>}} : (f64) -> tensor<3xf64>
      "enzyme.write"(%t, %m, %c1) : (tensor<3xf64>, {view}, index) -> ()
      %c2 = arith.constant 2 : index
      "enzyme.write"(%t, %m, %c2) : (tensor<3xf64>, {view}, index) -> ()
      %zeros = arith.constant dense<0.0> : tensor<3xf64>
      "enzyme.write"(%zeros, %m, %c2) : (tensor<3xf64>, {view}, index) -> ()
      memref.copy %m, %out : {view} to memref<3x?xf64>
      memref.dealloc %m : {view}
      return
    }}"""
    out = np.ones((3, 4))
    compile_(source)["f"](7.0, out)
    assert out.tolist() == [[0, 7, 0, 0]] * 3


@both_ways
@pytest.mark.parametrize(
    ("entry", "add", "value"),
    [
        ("f64", "arith.addf", 0.5),
        ("complex<f64>", "complex.add", 1 + 2j),
        ("vector<2xf64>", "arith.addf", np.array([1.0, 2.0])),
        ("tensor<f64>", "arith.addf", np.array(3.0)),
        ("tensor<2x3xf64>", "arith.addf", np.arange(6.0).reshape(2, 3)),
        ("tensor<300xf64>", "arith.addf", np.arange(300.0)),
        ("tensor<?x2xf64>", "arith.addf", np.arange(6.0).reshape(3, 2)),
    ],
)
def test_stacks_grow_and_pass_through_recursion(compile_, entry, add, value):
    stack, slot = f"!enzyme.Cache<{entry}>", f"!enzyme.Gradient<{entry}>"
    source = f"""
    func.func private @fill(%s: {stack}, %x: {entry}, %y: {entry}, %n: index) {{ {INDICES}
      %more = arith.cmpi sgt, %n, %c0 : index
      scf.if %more {{
        "enzyme.push"(%s, %y) : ({stack}, {entry}) -> ()
        %z = {add} %x, %y : {entry}
        %less = arith.subi %n, %c1 : index
        func.call @fill(%s, %x, %z, %less) : ({stack}, {entry}, {entry}, index) -> ()
      }}
      return
    }}
    func.func @f(%x: {entry}, %pushes: index, %pops: index) -> {entry} {{ {INDICES}
      %s = "enzyme.init"() : () -> {stack}
      %total = "enzyme.init"() : () -> {slot}
      "enzyme.set"(%total, %x) : ({slot}, {entry}) -> ()
      func.call @fill(%s, %x, %x, %pushes) : ({stack}, {entry}, {entry}, index) -> ()
      scf.for %i = %c0 to %pops step %c1 {{
        %top = "enzyme.pop"(%s) : ({stack}) -> {entry}
        %old = "enzyme.get"(%total) : ({slot}) -> {entry}
        %new = {add} %old, %top : {entry}
        "enzyme.set"(%total, %new) : ({slot}, {entry}) -> ()
      }}
      %r = "enzyme.get"(%total) : ({slot}) -> {entry}
      return %r : {entry}
    }}"""
    function = compile_(source)["f"]
    np.testing.assert_array_equal(function(value, 100, 90), value * (1 + sum(range(11, 101))))
    with pytest.raises(enzyme_mlir.Error, match="the stack is empty"):
        function(value, 1, 2)


def test_a_stack_cannot_be_yielded():
    source = """func.func @f(%c: i1) {
      %s = "enzyme.init"() : () -> !enzyme.Cache<f64>
      %t = arith.select %c, %s, %s : !enzyme.Cache<f64>
      return
    }"""
    with pytest.raises(
        enzyme_mlir.Error, match=r":3:12: error: 'arith.select' cannot take a stack"
    ):
        directly(source)


MIXED = f"""
func.func private @choose(%a: memref<?xf64>, %fresh: i1) -> memref<?xf64> {{ {INDICES}
  %r = scf.if %fresh -> memref<?xf64> {{
    %n = memref.dim %a, %c0 : memref<?xf64>
    %b = memref.alloc(%n) : memref<?xf64>
    memref.copy %a, %b : memref<?xf64> to memref<?xf64>
    scf.yield %b : memref<?xf64>
  }} else {{
    scf.yield %a : memref<?xf64>
  }}
  return %r : memref<?xf64>
}}
func.func @f(%a: memref<?xf64>, %steps: index) -> tensor<?xf64> {{ {INDICES}
  %true = arith.constant true
  %false = arith.constant false
  %handles = "enzyme.init"() : () -> !enzyme.Cache<memref<?xf64>>
  %first = func.call @choose(%a, %true) : (memref<?xf64>, i1) -> memref<?xf64>
  %start = "enzyme.read"(%a) : (memref<?xf64>) -> tensor<?xf64>
  %last, %sum = scf.for %i = %c0 to %steps step %c1 iter_args(%m = %first, %s = %start)
      -> (memref<?xf64>, tensor<?xf64>) {{
    "enzyme.push"(%handles, %m) : (!enzyme.Cache<memref<?xf64>>, memref<?xf64>) -> ()
    %next = func.call @choose(%m, %true) : (memref<?xf64>, i1) -> memref<?xf64>
    %same = func.call @choose(%next, %false) : (memref<?xf64>, i1) -> memref<?xf64>
    %t = "enzyme.read"(%m) : (memref<?xf64>) -> tensor<?xf64>
    %old = "enzyme.pop"(%handles) : (!enzyme.Cache<memref<?xf64>>) -> memref<?xf64>
    memref.dealloc %old : memref<?xf64>
    %u = arith.addf %t, %start : tensor<?xf64>
    "enzyme.write"(%u, %same) : (tensor<?xf64>, memref<?xf64>) -> ()
    %v = arith.subf %u, %s : tensor<?xf64>
    scf.yield %next, %v : memref<?xf64>, tensor<?xf64>
  }}
  memref.copy %last, %a : memref<?xf64> to memref<?xf64>
  memref.dealloc %last : memref<?xf64>
  return %sum : tensor<?xf64>
}}"""


@both_ways
def test_own_buffers_beside_tensors(compile_):
    values = np.arange(5.0)
    total = compile_(MIXED)["f"](values, 4)
    assert (values.tolist(), total.tolist()) == ([0, 5, 10, 15, 20], [0, 3, 6, 9, 12])


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def test_loops_free_what_they_allocate():
    function = directly(MIXED)["f"]
    function(np.ones(20_000), 2)
    before = peak_megabytes()
    assert function(np.ones(20_000), 5000)[0] == 2501  # One leak a step would be 800 MB.
    assert peak_megabytes() - before < 200


@pytest.mark.parametrize(
    "size", ["() : memref<100xf64>", "() : memref<4000000xf64>", "(%n) : memref<?xf64>"]
)
def test_allocas_neither_pile_up_nor_overflow(size):
    buffer = size.partition(" : ")[2]
    source = f"""func.func @f(%x: f64, %n: index, %steps: index) -> f64 {{ {INDICES}
      %r = scf.for %i = %c0 to %steps step %c1 iter_args(%s = %x) -> f64 {{
        %m = memref.alloca{size}
        %j = arith.remui %i, %n : index
        memref.store %x, %m[%c1] : {buffer}
        memref.store %x, %m[%j] : {buffer}
        %y = memref.load %m[%c1] : {buffer}
        %t = arith.addf %s, %y : f64
        scf.yield %t : f64
      }}
      return %r : f64
    }}"""
    assert directly(source)["f"](1.0, 100, 200_000) == 200_001


def test_realloc_strided_alloc_and_atomics():
    source = f"""func.func @f(%x: f64, %n: index) -> (f64, f64) {{ {INDICES}
      %small = memref.alloc(%c1) : memref<?xf64>
      memref.store %x, %small[%c0] : memref<?xf64>
      %large = memref.realloc %small(%n) : memref<?xf64> to memref<?xf64>
      %old = enzyme.atomic_rmw addf %x, %large[%c0] monotonic : (f64, memref<?xf64>) -> f64
      %y = enzyme.affine_atomic_rmw mulf %x, %large, (affine_map<(i) -> (i - 1)>) [%c1]
          : (f64, memref<?xf64>) -> f64
      %z = memref.load %large[%c0] : memref<?xf64>
      memref.dealloc %large : memref<?xf64>
      %odd = memref.alloc() : memref<2x3xf64, strided<[1, 4], offset: 2>>
      linalg.fill ins(%y : f64) outs(%odd : memref<2x3xf64, strided<[1, 4], offset: 2>>)
      %w = memref.load %odd[%c1, %c1] : memref<2x3xf64, strided<[1, 4], offset: 2>>
      return %w, %z : f64, f64
    }}"""
    assert directly(source)["f"](3.0, 1000) == (6, 18)


def test_functions_share_their_globals():
    program = directly("""
    memref.global @total : memref<f64> = dense<1.0>
    func.func @add(%x: f64) {
      %g = memref.get_global @total : memref<f64>
      %old = memref.atomic_rmw addf %x, %g[] : (f64, memref<f64>) -> f64
      return
    }
    func.func @read() -> memref<f64> {
      %g = memref.get_global @total : memref<f64>
      return %g : memref<f64>
    }""")
    program["add"](2.0)
    assert program["read"]() == 3


def test_binomial_progress_leaves_the_rest_within_reach():
    progress = directly("""func.func @f(%n: index, %s: index) -> index {
      %r = enzyme.binomial_progress %n, %s : index
      return %r : index
    }""")["f"]
    assert [progress(n, 2) for n in range(12)] == [0, 1, 1, 1, 3, 3, 3, 6, 6, 6, 6, 10]


MATRIX, TENSOR = "memref<?x?xf64>", "tensor<?x?xf64>"
UPDATES = {
    "add": (f"%r = arith.addf %a, %b : {TENSOR}", lambda a, b, c: a + b, 0),
    "accumulate": (f"%r = arith.addf %c, %a : {TENSOR}", lambda a, b, c: c + a, 0),
    "matmul": (
        f"%r = linalg.matmul ins(%a, %b : {TENSOR}, {TENSOR}) outs(%c : {TENSOR}) -> {TENSOR}",
        lambda a, b, c: c + a @ b,
        1,  # Only the panel.
    ),
    "matmul onto another": (
        f"""%s = arith.negf %b : {TENSOR}
        %r = linalg.matmul ins(%a, %b : {TENSOR}, {TENSOR}) outs(%s : {TENSOR}) -> {TENSOR}""",
        lambda a, b, c: a @ b - b,
        1,
    ),
    "transpose": (
        f"%r = linalg.transpose ins(%c : {TENSOR}) outs(%a : {TENSOR}) permutation = [1, 0]",
        lambda a, b, c: c.T,
        1,
    ),
    "stale content": (
        f"""enzyme.fill_zero %z : {MATRIX}
        %r = arith.subf %c, %a : {TENSOR}""",
        lambda a, b, c: c - a,
        1,
    ),
}


@pytest.mark.parametrize("name", UPDATES)
def test_large_updates_copy_only_what_they_must(name):
    body, reference, copies = UPDATES[name]
    marked = f"{MATRIX} {{llvm.noalias}}"
    source = f"""func.func @f(%x: {marked}, %y: {marked}, %z: {marked}) {{
      %a = "enzyme.read"(%x) : ({MATRIX}) -> {TENSOR}
      %b = "enzyme.read"(%y) : ({MATRIX}) -> {TENSOR}
      %c = "enzyme.read"(%z) : ({MATRIX}) -> {TENSOR}
      {body}
      "enzyme.write"(%r, %z) : ({TENSOR}, {MATRIX}) -> ()
      return
    }}"""
    program, lowered = directly(source), load(source)
    run_pipeline(lowered.operation, ["enzyme-lower-to-llvm"])
    assert len(re.findall(r"call @aligned_alloc", str(lowered))) == copies
    for picks in ([0, 1, 2], [0, 1, 0], [0, 0, 0]):
        arrays = list(np.random.default_rng(0).integers(0, 9, (3, 20, 20)).astype(float))
        a, b, c = (arrays[pick] for pick in picks)
        wanted = reference(a, b, c).copy()
        program["f"](a, b, c)
        np.testing.assert_array_equal(c, wanted)
