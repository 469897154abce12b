"""Tensor programs against NumPy: in registers, in buffers, and with dynamic shapes."""

from string import Template

import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir.passes.manager import run_pipeline

SIZES = [("3", "5"), ("8", "1"), ("28", "3"), ("19", "30"), ("?", "?")]
STATIC_SIZES = SIZES[:-1]
PRELUDE = """
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %zero = arith.constant 0.0 : f64
  %m = tensor.dim %a, %c0 : $T
  %n = tensor.dim %a, %c1 : $T
"""


def run(body, result, size, helpers=""):
    """Return `%r` of `body` and its arguments: matrices `%a` and `%b`, and the index `%k`, 2."""
    rows, columns = size
    source = f"""{helpers}
    func.func @f(%a: $T, %b: $T, %k: index) -> {result} {{ {PRELUDE} {body}
      return %r : {result}
    }}"""
    dynamic = rows == "?"
    names = {
        "M": rows,
        "N": columns,
        "T": f"tensor<{rows}x{columns}xf64>",
        "m": "%m" if dynamic else rows,
        "n": "%n" if dynamic else columns,
        **{
            key: dynamic * ", ".join(f"%{x}" for x in key[1:])
            for key in ("dm", "dn", "dmn", "dnm", "dmm")
        },
    }
    shape = (7, 4) if dynamic else (int(rows), int(columns))
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, *shape))
    kept = a.copy(), b.copy()
    found = enzyme_mlir.compile(Template(source).substitute(names))["f"](a, b, 2)
    np.testing.assert_array_equal((a, b), kept)
    return found, a, b


def close(found, wanted):
    assert np.shape(found) == np.shape(wanted)
    np.testing.assert_allclose(found, wanted, rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("size", SIZES)
def test_elementwise_with_masks_and_a_scalar_condition(size):
    body = """
      %less = arith.cmpf olt, %a, %b : $T
      %sine = math.sin %a : $T
      %mixed = arith.select %less, %sine, %b : tensor<${M}x${N}xi1>, $T
      %two = arith.cmpi eq, %k, %c2 : index
      %r = arith.select %two, %mixed, %a : $T"""
    found, a, b = run(body, "$T", size)
    close(found, np.where(a < b, np.sin(a), b))


@pytest.mark.parametrize("size", SIZES)
def test_masks_and_indices_are_returned(size):
    found, a, b = run("%r = arith.cmpf olt, %a, %b : $T", "tensor<${M}x${N}xi1>", size)
    np.testing.assert_array_equal(found, a < b, strict=True)
    body = """%r = tensor.generate $dmn {
      ^bb0(%i: index, %j: index):
        %t = arith.muli %i, %k : index
        %s = arith.subi %t, %j : index
        tensor.yield %s : index
      } : tensor<${M}x${N}xindex>"""
    found, a, _ = run(body, "tensor<${M}x${N}xindex>", size)
    np.testing.assert_array_equal(found, np.fromfunction(lambda i, j: 2 * i - j, a.shape))


@pytest.mark.parametrize("size", SIZES)
def test_swapped_carries_branches_and_recursion(size):
    helpers = """func.func private @power(%x: $T, %k: index) -> $T {
      %c1 = arith.constant 1 : index
      %last = arith.cmpi sle, %k, %c1 : index
      %r = scf.if %last -> $T { scf.yield %x : $T } else {
        %less = arith.subi %k, %c1 : index
        %p = func.call @power(%x, %less) : ($T, index) -> $T
        %q = arith.mulf %p, %x : $T
        scf.yield %q : $T
      }
      return %r : $T
    }"""
    body = """
      %c3 = arith.addi %k, %c1 : index
      %u, %v = scf.for %i = %c0 to %c3 step %c1 iter_args(%x = %a, %y = %b) -> ($T, $T) {
        %p = func.call @power(%x, %i) : ($T, index) -> $T
        %s = arith.addf %p, %y : $T
        scf.yield %y, %s : $T, $T
      }
      %w:2 = scf.while (%i = %c0, %x = %u) : (index, $T) -> (index, $T) {
        %more = arith.cmpi slt, %i, %k : index
        scf.condition(%more) %i, %x : index, $T
      } do {
      ^bb0(%i: index, %x: $T):
        %j = arith.addi %i, %c1 : index
        %s = arith.subf %x, %v : $T
        scf.yield %j, %s : index, $T
      }
      %r = arith.addf %w#1, %u : $T"""
    found, x, y = run(body, "$T", size, helpers)
    for i in range(3):
        x, y = y, x ** max(i, 1) + y
    close(found, 2 * x - 2 * y)


@pytest.mark.parametrize("size", SIZES)
def test_unstructured_loop(size):
    body = """
      cf.br ^loop(%c0, %a : index, $T)
    ^loop(%i: index, %r: $T):
      %more = arith.cmpi slt, %i, %k : index
      cf.cond_br %more, ^again, ^done
    ^again:
      %j = arith.addi %i, %c1 : index
      %s = arith.mulf %r, %b : $T
      cf.br ^loop(%j, %s : index, $T)
    ^done:"""
    found, a, b = run(body, "$T", size)
    close(found, a * b * b)


@pytest.mark.parametrize("size", SIZES)
def test_elements_at_run_time_positions(size):
    body = """
      %x = tensor.extract %a[%k, %c0] : $T
      %y = tensor.extract %a[%c1, %c0] : $T
      %t = tensor.insert %x into %b[%c0, %c0] : $T
      %last = arith.subi %n, %c1 : index
      %r = tensor.insert %y into %t[%k, %last] : $T"""
    found, a, b = run(body, "$T", size)
    b[0, 0], b[2, -1] = a[2, 0], a[1, 0]
    close(found, b)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("row", ["2", "%k"])
def test_slices(size, row):
    body = f"""
      %row = tensor.extract_slice %a[{row}, 0] [1, $n] [1, 1] : $T to tensor<${{N}}xf64>
      %t = tensor.insert_slice %row into %b[1, 0] [1, $n] [1, 1] : tensor<${{N}}xf64> into $T
      %pair = tensor.extract_slice %t[0, 0] [2, 1] [1, 1] : $T to tensor<2xf64>
      %r = tensor.insert_slice %pair into %t[0, 0] [2, 1] [{row}, 1] : tensor<2xf64> into $T"""
    found, a, b = run(body, "$T", size)
    b[1] = a[2]
    b[0:3:2, 0] = b[:2, 0].copy()
    close(found, b)


@pytest.mark.parametrize("size", SIZES)
def test_transpose_matmul_and_reduce(size):
    body = """
      %e = tensor.empty($dnm) : tensor<${N}x${M}xf64>
      %t = linalg.transpose ins(%b : $T) outs(%e : tensor<${N}x${M}xf64>) permutation = [1, 0]
      %s = tensor.empty($dmm) : tensor<${M}x${M}xf64>
      %z = linalg.fill ins(%zero : f64) outs(%s : tensor<${M}x${M}xf64>) -> tensor<${M}x${M}xf64>
      %p = linalg.matmul ins(%a, %t : $T, tensor<${N}x${M}xf64>)
          outs(%z : tensor<${M}x${M}xf64>) -> tensor<${M}x${M}xf64>
      %v = tensor.splat %zero [$dm] : tensor<${M}xf64>
      %r = linalg.reduce { arith.addf } ins(%p : tensor<${M}x${M}xf64>)
          outs(%v : tensor<${M}xf64>) dimensions = [0]"""
    found, a, b = run(body, "tensor<${M}xf64>", size)
    close(found, (a @ b.T).sum(0))


@pytest.mark.parametrize("size", SIZES)
def test_generic_with_two_outputs_and_indices(size):
    body = """
      %e = tensor.empty($dnm) : tensor<${N}x${M}xf64>
      %s, %r = linalg.generic {
        indexing_maps = [affine_map<(i, j) -> (i floordiv 2, j)>, affine_map<(i, j) -> (i, j)>,
                         affine_map<(i, j) -> (j, i)>],
        iterator_types = ["parallel", "parallel"]
      } ins(%a : $T) outs(%b, %e : $T, tensor<${N}x${M}xf64>) {
      ^bb0(%x: f64, %y: f64, %unused: f64):
        %i = linalg.index 0 : index
        %j = arith.index_cast %i : index to i64
        %f = arith.sitofp %j : i64 to f64
        %p = math.fma %x, %f, %y : f64
        linalg.yield %x, %p : f64, f64
      } -> ($T, tensor<${N}x${M}xf64>)"""
    found, a, b = run(body, "tensor<${N}x${M}xf64>", size)
    rows = np.arange(len(a))
    close(found, (a[rows // 2] * rows[:, None] + b).T)


@pytest.mark.parametrize("size", SIZES)
def test_softmax_and_map(size):
    body = """
      %s = linalg.softmax dimension(0) ins(%a : $T) outs(%b : $T) -> $T
      %r = linalg.map { arith.subf } ins(%s, %b : $T, $T) outs(%a : $T)"""
    found, a, b = run(body, "$T", size)
    close(found, np.exp(a) / np.exp(a).sum(0) - b)


@pytest.mark.parametrize("size", STATIC_SIZES)
def test_concat_reshape_and_pad(size):
    rows, columns = map(int, size)
    joined, flat = f"tensor<{rows}x{2 * columns}xf64>", f"tensor<{2 * rows * columns}xf64>"
    padded = f"tensor<{2 * rows * columns + 3}xf64>"
    body = f"""
      %j = tensor.concat dim(1) %a, %b : ($T, $T) -> {joined}
      %f = tensor.collapse_shape %j [[0, 1]] : {joined} into {flat}
      %r = tensor.pad %f low[1] high[2] {{
      ^bb0(%i: index):
        tensor.yield %zero : f64
      }} : {flat} to {padded}"""
    found, a, b = run(body, padded, size)
    close(found, np.pad(np.hstack([a, b]).ravel(), (1, 2)))


@pytest.mark.parametrize("size", SIZES)
def test_parallel_reduction_and_forall(size):
    body = """
      %sum = scf.parallel (%i, %j) = (%c0, %c0) to (%k, %k) step (%c1, %c1) init (%b) -> $T {
        scf.reduce(%a : $T) {
        ^bb0(%x: $T, %y: $T):
          %s = arith.addf %x, %y : $T
          scf.reduce.return %s : $T
        }
      }
      %r = scf.forall (%i) in (%k) shared_outs(%out = %sum) -> $T {
        %row = tensor.extract_slice %a[%i, 0] [1, $n] [1, 1] : $T to tensor<${N}xf64>
        %minus = arith.negf %row : tensor<${N}xf64>
        scf.forall.in_parallel {
          tensor.parallel_insert_slice %minus into %out[%i, 0] [1, $n] [1, 1]
              : tensor<${N}xf64> into $T
        }
      }"""
    found, a, b = run(body, "$T", size)
    close(found, np.vstack([-a[:2], (b + 4 * a)[2:]]))


@pytest.mark.parametrize("size", SIZES)
def test_broadcast(size):
    result = "tensor<2x3x${M}x${N}xf64>"
    body = f'%r = "enzyme.broadcast"(%a) {{shape = array<i64: 2, 3>}} : ($T) -> {result}'
    found, a, _ = run(body, result, size)
    close(found, np.broadcast_to(a, (2, 3, *a.shape)))


@pytest.mark.parametrize("size", SIZES)
def test_enzyme_concat_and_extract(size):
    body = """
      %both = enzyme.concat(%a, %b) : ($T, $T) -> tensor<2x${M}x${N}xf64>
      %second = enzyme.extract %both[1] : (tensor<2x${M}x${N}xf64>) -> $T
      %r = enzyme.ignore_derivatives %second : $T -> $T"""
    found, _, b = run(body, "$T", size)
    close(found, b)


def test_dense_constants_keep_their_order():
    source = """func.func @f(%x: tensor<2x3xf32>) -> (tensor<2x3xf32>, tensor<40x40xf32>) {
      %c = arith.constant dense<[[1.0, 2.0, 3.0], [4.0, 5.0, 0.1]]> : tensor<2x3xf32>
      %large = arith.constant dense<2.5> : tensor<40x40xf32>
      %r = arith.mulf %x, %c : tensor<2x3xf32>
      return %r, %large : tensor<2x3xf32>, tensor<40x40xf32>
    }"""
    product, large = enzyme_mlir.compile(source)["f"](np.ones((2, 3), np.float32))
    np.testing.assert_array_equal(product, np.float32([[1, 2, 3], [4, 5, 0.1]]), strict=True)
    np.testing.assert_array_equal(large, np.full((40, 40), 2.5, np.float32), strict=True)


@pytest.mark.parametrize(
    ("element", "product", "value"),
    [
        ("complex<f64>", "complex.mul", np.array(1 + 2j)),
        ("vector<3xf64>", "arith.mulf", np.array([1.0, 2.0, 3.0])),
    ],
)
def test_tensors_of_complex_numbers_and_of_vectors(element, product, value):
    lanes = f"tensor<4x{element}>"
    source = f"""func.func @f(%x: {element}, %t: {lanes}) -> {lanes} {{
      %b = "enzyme.broadcast"(%x) {{shape = array<i64: 4>}} : ({element}) -> {lanes}
      %r = linalg.map {{ {product} }} ins(%b, %t : {lanes}, {lanes}) outs(%t : {lanes})
      return %r : {lanes}
    }}"""
    given = np.multiply.outer(np.arange(4.0), value)
    close(enzyme_mlir.compile(source)["f"](value, given), given * value)


def test_a_branch_between_tensors_of_different_shapes():
    function = enzyme_mlir.compile("""
    func.func @f(%c: i1, %a: tensor<?xf64>, %b: tensor<?xf64>) -> tensor<?xf64> {
      %t = scf.if %c -> tensor<?xf64> {
        scf.yield %a : tensor<?xf64>
      } else {
        scf.yield %b : tensor<?xf64>
      }
      %r = arith.negf %t : tensor<?xf64>
      return %r : tensor<?xf64>
    }""")["f"]
    assert [function(c, [1], [2, 3]).tolist() for c in (True, False)] == [[-1], [-2, -3]]


def test_a_buffer_made_from_a_tensor_can_be_returned():
    function = enzyme_mlir.compile("""func.func @f(%m: memref<?xf64>) -> memref<?xf64> {
      %t = bufferization.to_tensor %m : memref<?xf64> to tensor<?xf64>
      %n = arith.negf %t : tensor<?xf64>
      %b = bufferization.to_buffer %n : tensor<?xf64> to memref<?xf64>
      return %b : memref<?xf64>
    }""")["f"]
    close(function(np.arange(400.0)), -np.arange(400.0))


def test_complex_constants():
    function = enzyme_mlir.compile("""func.func @f() -> tensor<2xcomplex<f64>> {
      %c = arith.constant dense<[(1.0, 2.0), (3.0, 4.0)]> : tensor<2xcomplex<f64>>
      return %c : tensor<2xcomplex<f64>>
    }""")["f"]
    assert function().tolist() == [1 + 2j, 3 + 4j]


def test_elementwise_ops_fuse_into_one_loop():
    module = enzyme_mlir.parse("""func.func @f(%a: tensor<999xf64>) -> tensor<999xf64> {
      %b = arith.negf %a : tensor<999xf64>
      %c = arith.mulf %b, %b : tensor<999xf64>
      %d = arith.addf %c, %c : tensor<999xf64>
      return %d : tensor<999xf64>
    }""")
    close(enzyme_mlir.compile(module)["f"](np.arange(999.0)), 2 * np.arange(999.0) ** 2)
    run_pipeline(module.operation, ["enzyme-lower-to-llvm"])
    assert str(module).count("llvm.store") == 1


def test_ops_of_unknown_effects_in_a_function_beside_tensors():
    program = enzyme_mlir.compile("""
    func.func @negate(%a: tensor<?xf64>) -> tensor<?xf64> {
      %b = arith.negf %a : tensor<?xf64>
      return %b : tensor<?xf64>
    }
    func.func @square(%m: memref<f64>) {
      %stack = llvm.intr.stacksave : !llvm.ptr
      %old = memref.generic_atomic_rmw %m[] : memref<f64> {
      ^bb0(%x: f64):
        %y = arith.mulf %x, %x : f64
        memref.atomic_yield %y : f64
      }
      llvm.intr.stackrestore %stack : !llvm.ptr
      return
    }""")
    program["square"](element := np.array(3.0))
    assert program["negate"](np.array([element, 1])).tolist() == [-9, -1]


SAME_TENSOR = {
    "twice": "%t = tensor.cast %s : !t to !t",
    "as a view": "%t = tensor.extract_slice %s[0] [%n] [1] : !t to !t",
    "by a select": "%t = arith.select %yes, %s, %e : !t",
    "by a branch": "%t = scf.if %yes -> !t { scf.yield %s : !t } else { scf.yield %e : !t }",
    "by a call": "%t, %u = func.call @either(%yes, %s, %e) : (i1, !t, !t) -> (!t, !t)",
}
STEP = """
    %d = tensor.insert %nine into %a[%i] : !t
    %e = arith.addf %d, %b : !t
    %s = math.sin %e : !t
    SAME"""
NINE = "%nine = arith.constant 9.0 : f64"
LOOPS_OVER_A_PAIR = {
    "for": f"""%r:2 = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x, %b = %y) -> (!t, !t) {{
      {STEP}
      scf.yield %s, %t : !t, !t
    }}""",
    "while": f"""
    %r:3 = scf.while (%p = %x, %q = %y, %k = %c0) : (!t, !t, index) -> (!t, !t, index) {{
      %more = arith.cmpi slt, %k, %n : index
      scf.condition(%more) %p, %q, %k : !t, !t, index
    }} do {{
    ^bb0(%a: !t, %b: !t, %i: index):
      {STEP}
      %next = arith.addi %i, %c1 : index
      scf.yield %s, %t, %next : !t, !t, index
    }}""",
    "calls": """
    %p:2 = call @step(%x, %y, %c0, %n, %yes) : (!t, !t, index, index, i1) -> (!t, !t)
    %r:2 = call @step(%p#0, %p#1, %c1, %n, %yes) : (!t, !t, index, index, i1) -> (!t, !t)""",
}


@pytest.mark.parametrize("same", SAME_TENSOR)
def test_one_tensor_that_is_passed_on_as_two_is_updated_as_two(same):
    source = f"""!t = tensor<?xf64>
    func.func private @either(%yes: i1, %a: !t, %b: !t) -> (!t, !t) {{
      %r = arith.select %yes, %a, %b : !t
      return %r, %b : !t, !t
    }}
    func.func private @step(%a: !t, %b: !t, %i: index, %n: index, %yes: i1) -> (!t, !t) {{
      {NINE} {STEP}
      return %s, %t : !t, !t
    }}"""
    for name, loop in LOOPS_OVER_A_PAIR.items():
        source += f"""func.func @{name}(%x: !t, %n: index, %yes: i1) -> !t {{
          %c0 = arith.constant 0 : index
          %c1 = arith.constant 1 : index
          %y = arith.negf %x : !t
          {NINE} {loop}
          return %r#0 : !t
        }}"""
    program = enzyme_mlir.compile(source.replace("SAME", SAME_TENSOR[same]))
    x = np.array([1.0, 2.0])
    first = np.sin(np.array([9, x[1]]) - x)
    wanted = np.sin(np.array([first[0], 9]) + first)
    assert not [f for f in program if not np.allclose(program[f](x, 2, True), wanted)]
