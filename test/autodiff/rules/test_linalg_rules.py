"""Linalg ops in both modes, at width 7 and batched, on tensors and on buffers."""

import re

import numpy as np
import pytest
from asking import ask, ask_batch, expanded, forward, program, reverse, run

import enzyme_mlir

WIDTH = 7


def draw(*shape):
    return np.random.default_rng(sum(shape)).uniform(0.5, 1.5, shape)


def type_of(value, kind, dynamic):
    element = {"f64": "f64", "f32": "f32", "c128": "complex<f64>", "i64": "i64"}
    name = element[f"{value.dtype.kind}{8 * value.itemsize}"]
    return f"{kind}<{''.join('?x' if dynamic else f'{n}x' for n in value.shape)}{name}>"


def function(head, arrays, tail="", outputs=1, kind="tensor", dynamic=False):
    """Return `@f` of `%a0, %a1, …, %x: f64`: one op, whose last operands are its outputs."""
    names = [f"%a{i}" for i in range(len(arrays))]
    kinds = [type_of(array, kind, dynamic) for array in arrays]
    parameters = ", ".join(f"{name}: {type_}" for name, type_ in zip(names, kinds, strict=True))
    groups = [
        f"{word}({', '.join(names[part])} : {', '.join(kinds[part])})"
        for word, part in (("ins", slice(-outputs)), ("outs", slice(-outputs, None)))
        if names[part]
    ]
    op, results = f"linalg.{head} {' '.join(groups)} {tail}", ", ".join(kinds[-outputs:])
    if kind == "memref":
        return program(f"func.func @f({parameters}, %x: f64) {{\n{op}\nreturn\n}}")
    arrow = (
        "" if head.startswith(("reduce", "map", "transpose", "broadcast")) else f"-> ({results})"
    )
    arrow = f"-> {results}" if head.startswith("softmax") else arrow
    values = ", ".join(f"%r{i}" for i in range(outputs))
    body = f"{values} = {op} {arrow}\nreturn {values} : {results}"
    return program(f"func.func @f({parameters}, %x: f64) -> ({results}) {{\n{body}\n}}")


def generic(loops, maps, arguments, body):
    """Return the head and tail of a generic. An upper-case loop is a reduction."""
    dims = ", ".join(loops.lower())
    indexing = ", ".join(f"affine_map<({dims}) -> ({x})>" for x in maps.split("|"))
    kinds = ", ".join('"reduction"' if loop.isupper() else '"parallel"' for loop in loops)
    elements = ", ".join(f"%{x}" if ":" in x else f"%{x}: f64" for x in arguments.split())
    head = f"generic {{indexing_maps = [{indexing}], iterator_types = [{kinds}]}}"
    return head, f"{{ ^bb0({elements}):\n{body}\n}}"


def case(op, shapes, outputs=1):
    head, tail = (op, "") if isinstance(op, str) else op
    arrays = [draw(*x) if isinstance(x, tuple) else x for x in shapes]
    return head, arrays, tail, outputs


def window(strides):
    return (
        f"{{strides = dense<{strides}> : tensor<2xi64>, dilations = dense<[1, 2]> : tensor<2xi64>}}"
    )


PRODUCT_SUM = "%p = arith.mulf %a, %b : f64 %s = arith.addf %o, %p : f64 linalg.yield %s : f64"
TRANSPOSED = "[affine_map<(i,j,k)->(k,i)>, affine_map<(i,j,k)->(j,k)>, affine_map<(i,j,k)->(i,j)>]"
COMPLEX = [draw(2, 3) + 1j * draw(3, 2).T, draw(3, 4) - 0.5j, draw(2, 4) * 1j]

CASES = {
    "matmul": case("matmul", [(2, 3), (3, 4), (2, 4)]),
    "matmul with maps and a cast": case(
        f"matmul indexing_maps = {TRANSPOSED}", [draw(3, 2).astype(np.float32), (4, 3), (2, 4)]
    ),
    "complex matmul": case("matmul", COMPLEX),
    "batch_matmul": case("batch_matmul", [(2, 3, 4), (2, 4, 5), (2, 3, 5)]),
    "contract": case(f"contract indexing_maps = {TRANSPOSED}", [(3, 2), (4, 3), (2, 4)]),
    "dot": case("dot", [(5,), (5,), ()]),
    "transpose": case(("transpose", "permutation = [2, 0, 1]"), [(2, 3, 4), (4, 2, 3)]),
    "broadcast": case(("broadcast", "dimensions = [0, 2]"), [(3,), (2, 3, 4)]),
    "map": case("map { arith.divf }", [(2, 3)] * 3),
    "copy": case("copy", [(2, 3)] * 2),
    "rank 0": case("elementwise kind=#linalg.elementwise_kind<tanh>", [(), ()]),
    "softmax": case("softmax dimension(0)", [(4, 3), (4, 3)]),
    "convolution": case(
        f"conv_2d_nhwc_hwcf {window([2, 1])}", [(1, 6, 5, 2), (3, 2, 2, 3), (1, 2, 3, 3)]
    ),
    "sum pooling": case(f"pooling_nchw_sum {window([1, 2])}", [(1, 2, 4, 5), (3, 2), (1, 2, 2, 2)]),
    "max pooling": case(f"pooling_nchw_max {window([1, 1])}", [(1, 2, 4, 5), (3, 2), (1, 2, 2, 3)]),
    "product": case(("reduce { arith.mulf }", "dimensions = [0, 2]"), [(2, 3, 2), (3,)]),
    "diagonal and constant indices": case(
        generic("iJ", "i, i|j, 1|i", "a b o", PRODUCT_SUM), [(3, 3), (4, 2), (3,)]
    ),
    "quotient and remainder": case(
        generic("i", "i floordiv 2, i mod 2|i|i", "a b o", PRODUCT_SUM), [(3, 2), (6,), (6,)]
    ),
    "sums that overlap": case(generic("IJ", "i|j|i + j", "a b o", PRODUCT_SUM), [(3,), (2,), (5,)]),
    "a diagonal written": case(
        generic("i", "i|i, i", "a o", "%s = math.sin %a : f64 linalg.yield %s : f64"),
        [(3,), (3, 3)],
    ),
    "two outputs, an index and a captured value": case(
        generic(
            "iJ",
            "i, j|j, i|i, 0",
            "a o s",
            """%j = linalg.index 1 : index
               %k = arith.index_cast %j : index to i64
               %w = arith.sitofp %k : i64 to f64
               %u = math.fma %w, %x, %a : f64
               %e = math.exp %u : f64
               %t = math.fma %e, %o, %s : f64
               linalg.yield %e, %t : f64, f64""",
        ),
        [(2, 3), (3, 2), (2, 1)],
        outputs=2,
    ),
    "outputs that feed one another": case(
        generic(
            "I",
            "i||",
            "a m s",
            """%n = arith.maximumf %a, %m : f64
               %d = arith.subf %m, %n : f64
               %e = math.exp %d : f64
               %t = math.fma %s, %e, %a : f64
               linalg.yield %n, %t : f64, f64""",
        ),
        [np.array([0.7, 1.9, 1.2, 2.4]), (), ()],
        outputs=2,
    ),
    "a minimum and its index": case(
        generic(
            "iJ",
            "i, j|i|i",
            "a m k:i64",
            """%t = arith.mulf %a, %x : f64
               %less = arith.cmpf olt, %t, %m : f64
               %j = linalg.index 1 : index
               %here = arith.index_cast %j : index to i64
               %n = arith.minnumf %t, %m : f64
               %l = arith.select %less, %here, %k : i64
               linalg.yield %n, %l : f64, i64""",
        ),
        [(3, 4), np.array([9.0, 0.1, 9.0]), np.zeros(3, np.int64)],
        outputs=2,
    ),
    "a branch and a loop": case(
        generic(
            "i",
            "i|i",
            "a o",
            """%big = arith.cmpf ogt, %a, %f1 : f64
               %i = linalg.index 0 : index
               %y = scf.if %big -> f64 {
                 %p = scf.for %k = %c0 to %i step %c1 iter_args(%q = %a) -> f64 {
                   %n = arith.mulf %q, %x : f64
                   scf.yield %n : f64
                 }
                 scf.yield %p : f64
               } else {
                 scf.yield %o : f64
               }
               linalg.yield %y : f64""",
        ),
        [np.array([1.4, 0.6, 1.2, 1.7]), (4,)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_on_tensors(name):
    head, arrays, tail, outputs = CASES[name]
    source = function(head, arrays, tail, outputs)
    enzyme_mlir.check_derivatives(source, "f", *arrays, 0.8, width=WIDTH)


@pytest.mark.parametrize(
    "name", ["dot", "rank 0", "softmax", "product", "sums that overlap", "a diagonal written"]
)
def test_on_buffers_of_dynamic_shape(name):
    head, arrays, tail, outputs = CASES[name]
    source = function(head, arrays, tail, outputs, "memref", dynamic=True)
    enzyme_mlir.check_derivatives(source, "f", *arrays, 0.8, width=WIDTH)


@pytest.mark.parametrize(
    "name", ["two outputs, an index and a captured value", "a minimum and its index"]
)
def test_second_order(name):
    head, arrays, tail, outputs = CASES[name]
    source = function(head, arrays, tail, outputs)
    enzyme_mlir.check_derivatives(source, "f", *arrays, 0.8, width=1, order=2)


def test_matmul_gradients_are_the_two_products():
    a, b, c, seed = draw(20, 30), draw(30, 9), draw(20, 9), draw(9, 20).T.copy()
    gradient = reverse(function("matmul", [a, b, c]), "active active active const", "activenoneed")
    for got, wanted in zip(
        gradient(a, b, c, 0.0, seed), [seed @ b.T, a.T @ seed, seed], strict=True
    ):
        np.testing.assert_allclose(got, wanted)


def jacobian_both_ways(source, x, *rest):
    """Return the derivative of the sum of the result in the first argument, by each mode."""
    others, n = " const" * (len(rest) + 1), len(x)
    tangents = forward(source, "dup" + others, "dupnoneed", width=n)(x, np.eye(n), *rest, 0.0)
    seed = np.ones(tangents.shape[1:])
    gradient = reverse(source, "active" + others, "activenoneed")(x, *rest, 0.0, seed)
    return [tangents.reshape(n, -1).sum(1).tolist(), gradient.tolist()]


@pytest.mark.parametrize(
    ("combiner", "elements", "start", "wanted"),
    [
        ("maximumf %a, %o", [1, 5, 5, 2], 0, [0, 1, 0, 0]),
        ("maxnumf %o, %a", [np.nan, 5, 5, 2], 0, [0, 1, 0, 0]),
        ("minimumf %a, %o", [3, 1, 2, 1], 9, [0, 1, 0, 0]),
        ("minnumf %a, %o", [3, 1, 2, 1], 1, [0, 0, 0, 0]),
        ("mulf %a, %o", [2, 0, 5], 1, [0, 10, 0]),
        ("mulf %o, %a", [0, 0, 5], 1, [0, 0, 0]),
        ("subf %a, %o", [1, 2, 3], 0, [1, -1, 1]),
    ],
)
def test_reductions_with_ties_and_zeros(combiner, elements, start, wanted):
    x, init = np.array(elements, float), np.array(float(start))
    head, tail = generic("I", "i|", "a o", f"%r = arith.{combiner} : f64 linalg.yield %r : f64")
    assert jacobian_both_ways(function(head, [x, init], tail), x, init) == [wanted] * 2


@pytest.mark.parametrize(("elements", "wanted"), [([1, 5, 2], [0, 2, 0]), ([3, 3, 3], [1, 1, 0])])
def test_a_window_sends_its_seed_to_the_first_maximum(elements, wanted):
    arrays = [np.array(elements, float), np.zeros(2), np.full(2, -np.inf)]
    body = "%r = arith.maximumf %a, %o : f64 linalg.yield %r : f64"
    head, tail = generic("iJ", "i + j|j|i", "a w o", body)
    assert jacobian_both_ways(function(head, arrays, tail), *arrays) == [wanted] * 2


def test_an_empty_reduction_passes_its_seed_to_the_initial_value():
    m, init, seed = np.zeros((2, 0)), draw(2), np.array([2.0, 3.0])
    source = function("reduce { arith.maximumf }", [m, init], "dimensions = [1]", dynamic=True)
    gradients = reverse(source, "active active const", "activenoneed")(m, init, 0.0, seed)
    assert [x.tolist() for x in gradients] == [[[], []], [2, 3]]


def test_fill_scalar_inputs_loads_and_vector_elements():
    source = program("""
    #each = affine_map<(i) -> (i)>
    #none = affine_map<(i) -> ()>
    func.func @f(%t: tensor<4xf64>, %m: memref<4xf64>, %out: memref<4xf32>, %x: f64) -> f64 {
      linalg.fill ins(%f2 : f64) outs(%m : memref<4xf64>)
      memref.store %x, %m[%c1] : memref<4xf64>
      %filled = linalg.fill ins(%x : f64) outs(%t : tensor<4xf64>) -> tensor<4xf64>
      linalg.generic {indexing_maps = [#none, #each], iterator_types = ["parallel"]}
          ins(%x : f64) outs(%out : memref<4xf32>) {
      ^bb0(%a: f64, %o: f32):
        %i = linalg.index 0 : index
        %j = arith.subi %c3, %i : index
        %b = memref.load %m[%j] : memref<4xf64>
        %p = arith.mulf %a, %b : f64
        %q = arith.truncf %p : f64 to f32
        linalg.yield %q : f32
      }
      %blank = tensor.empty() : tensor<4xvector<2xf64>>
      %pairs = linalg.generic {indexing_maps = [#each, #each, #none, #each],
                               iterator_types = ["parallel"]}
          ins(%t, %filled, %x : tensor<4xf64>, tensor<4xf64>, f64)
          outs(%blank : tensor<4xvector<2xf64>>) {
      ^bb0(%a: f64, %b: f64, %c: f64, %o: vector<2xf64>):
        %p = arith.mulf %a, %c : f64
        %v = vector.from_elements %p, %b : vector<2xf64>
        linalg.yield %v : vector<2xf64>
      } -> tensor<4xvector<2xf64>>
      %pair = tensor.extract %pairs[%c2] : tensor<4xvector<2xf64>>
      %y = vector.reduction <mul>, %pair : vector<2xf64> into f64
      return %y : f64
    }""")
    enzyme_mlir.check_derivatives(source, "f", draw(4), draw(4), np.zeros(4, "f"), 0.8, width=WIDTH)


def test_a_sequential_generic_sees_its_own_writes():
    source = program("""
    #each = affine_map<(i) -> (i)>
    !before = memref<3xf64,strided<[1]>>
    !after = memref<3xf64,strided<[1],offset:1>>
    func.func @f(%m: memref<4xf64>) {
      %before = memref.subview %m[0] [3] [1] : memref<4xf64> to !before
      %after = memref.subview %m[1] [3] [1] : memref<4xf64> to !after
      linalg.generic {indexing_maps = [#each, #each], iterator_types = ["reduction"]}
          ins(%before : !before) outs(%after : !after) {
      ^bb0(%a: f64, %o: f64):
        %p = arith.mulf %a, %o : f64
        linalg.yield %p : f64
      }
      return
    }""")
    m, dm = np.array([2.0, 3, 4, 5]), np.array([0.0, 0, 0, 1])
    reverse(source, "dup")(m, dm)
    assert (m.tolist(), dm.tolist()) == ([2, 6, 24, 120], [60, 40, 30, 24])


@pytest.mark.parametrize("name", CASES)
def test_no_op_runs_lane_by_lane(name):
    head, arrays, tail, outputs = CASES[name]
    source = function(head, arrays, tail, outputs)
    assert "lane_by_lane" not in expanded(ask_batch(source, [WIDTH]))


def test_a_batch_leaves_a_shared_operand_single():
    a, b, c = draw(WIDTH, 2, 3), draw(3, 4), draw(2, 4)
    source = ask_batch(function("matmul", [a[0], b, c]), [WIDTH], shared=[1, 2, 3])
    assert f"tensor<{WIDTH}x3x4xf64>" not in expanded(source)
    np.testing.assert_allclose(run(source)(a, b, c, 0.0), a @ b + c)


def test_an_overwritten_output_gets_no_derivative():
    source = function("exp", [draw(3), draw(3)])
    text = expanded(ask(source, "fwddiff", "const dup const", "dupnoneed"))
    assert not re.search("linalg|math", text)
