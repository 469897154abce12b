"""A sum that only the derivative has is made in f32, and rounded once.

In f16 a sum of ones stops growing at 2,048, and in bf16 at 256. Both hold `N` exactly.
"""

import re

import ml_dtypes
import numpy as np
import pytest
from asking import ask, ask_batch, program, run
from llvm_effort import unoptimised
from test_split_mode import half as half_of

import enzyme_mlir
from enzyme_mlir import nn
from enzyme_mlir.passes import differentiate
from enzyme_mlir.passes.manager import run_pipeline

N = 3072
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}


@pytest.fixture(autouse=True)
def quickly():
    with unoptimised():
        yield


def source(text, half="f16"):
    """In `text`, H is the narrow type, `%n` is `N`, and `%h0` and `%s0` are zeros of H and f32."""
    known = f"%n = arith.constant {N} : index\n%h0 = arith.constant 0.0 : H\n"
    known += "%s0 = arith.constant 0.0 : f32\n"
    text = re.sub(r"(func\.func .*\{\n)", rf"\1{known}", text)
    return program(re.sub(r"(?<![A-Z])H\b", half, text).replace("Nx", f"{N}x"))


def summing(arguments, term, prologue="", loop=""):
    """Return an `@f` that sums, in f32, the `%term` of each of `N` iterations."""
    return f"""func.func @f({arguments}) -> f32 {{
      {prologue}
      %r = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %s0) -> f32 {{
        %j = arith.divui %i, %n : index
        {term}
        %wide = arith.extf %term : H to f32
        %next = arith.addf %sum, %wide : f32
        scf.yield %next : f32
      }} {loop}
      return %r : f32
    }}"""


VARYING = "%k = arith.index_cast %j : index to i32\n%zero = arith.sitofp %k : i32 to H\n"
TIMES = VARYING + "%factor = math.exp %zero : H\n%term = arith.mulf %w, %factor : H"
LOAD = "%term = memref.load %x[%j] : memref<?xH>"

SCALARS = {
    "for": summing("%w: H", TIMES),
    "checkpoints": summing("%w: H", TIMES, loop="{enzyme.enable_checkpointing = true}"),
    "callee": summing("%w: H", "%term = func.call @g(%w, %j) : (H, index) -> H")
    + f"""
    func.func private @g(%w: H, %j: index) -> H attributes {{no_inline}} {{
      {TIMES}
      return %term : H
    }}""",
    "recursion": """func.func @f(%w: H) -> f32 {
      %r = func.call @g(%w, %n) : (H, index) -> f32
      return %r : f32
    }
    func.func private @g(%w: H, %left: index) -> f32 {
      %last = arith.cmpi eq, %left, %c0 : index
      %r = scf.if %last -> f32 {
        scf.yield %s0 : f32
      } else {
        %fewer = arith.subi %left, %c1 : index
        %rest = func.call @g(%w, %fewer) : (H, index) -> f32
        %wide = arith.extf %w : H to f32
        %sum = arith.addf %rest, %wide : f32
        scf.yield %sum : f32
      }
      return %r : f32
    }""",
    "while": """func.func @f(%w: H) -> f32 {
      %r:2 = scf.while (%i = %c0, %sum = %h0) : (index, H) -> (index, H) {
        %more = arith.cmpi ult, %i, %n : index
        scf.condition(%more) %i, %sum : index, H
      } do {
      ^bb0(%i: index, %sum: H):
        %next = arith.addf %sum, %w : H
        %later = arith.addi %i, %c1 : index
        scf.yield %later, %next : index, H
      }
      %wide = arith.extf %r#1 : H to f32
      return %wide : f32
    }""",
    "parallel": """func.func @f(%w: H) -> f32 {
      %r = scf.parallel (%i) = (%c0) to (%n) step (%c1) init (%h0) -> H {
        scf.reduce(%w : H) {
        ^bb0(%a: H, %b: H):
          %sum = arith.addf %a, %b : H
          scf.reduce.return %sum : H
        }
      }
      %wide = arith.extf %r : H to f32
      return %wide : f32
    }""",
    "splat": summing(
        "%w: H", "%term = tensor.extract %t[%i] : tensor<NxH>", "%t = tensor.splat %w : tensor<NxH>"
    ),
    "local buffer": summing(
        "%w: H",
        LOAD,
        """%one = memref.alloca() : memref<1xH>
        %x = memref.cast %one : memref<1xH> to memref<?xH>
        memref.store %w, %x[%c0] : memref<?xH>""",
    ),
    "complex": summing(
        "%w: H",
        VARYING
        + """%one = math.exp %zero : H
        %factor = complex.create %one, %zero : complex<H>
        %product = complex.mul %z, %factor : complex<H>
        %term = complex.re %product : complex<H>""",
        "%z = complex.create %w, %w : complex<H>",
    ),
    "vector": summing(
        "%w: H",
        "%term = vector.extract %v[%j] : H from vector<4xH>",
        "%v = vector.broadcast %w : H to vector<4xH>",
    ),
}


@pytest.mark.parametrize("name", SCALARS)
def test_a_scalar_with_many_uses(name):
    half = "bf16" if len(name) % 2 else "f16"
    gradient = run(ask(source(SCALARS[name], half), "autodiff", "active", "activenoneed"))
    assert gradient(1, 1) == N


def test_straight_line_code():
    """Each later term alone would be lost beside the first."""
    lines = [f"%y{k + 1} = arith.addf %y{k}, %x : H" for k in range(16)]
    text = source(f"""func.func @f(%x: H, %y0: H, %large: H) -> H {{
      {chr(10).join(lines)}
      %y = math.fma %x, %large, %y16 : H
      return %y : H
    }}""")
    gradient = run(ask(text, "autodiff", "active const const", "activenoneed"))
    assert gradient(1, 0, 2048, 1) == 2064


def test_lanes_and_an_unchanged_primal():
    text = source(SCALARS["while"])
    value, gradients = run(ask(text, "autodiff", "active", "active", width=3))(1, [1, 2, -1])
    assert (value, gradients.tolist()) == (2048, [N, 2 * N, -N])


def test_tangents_and_second_derivatives():
    text = source("""func.func @f(%w: H) -> H {
      %r = scf.for %i = %c1 to %n step %c1 iter_args(%power = %w) -> H {
        %next = arith.mulf %power, %w : H
        scf.yield %next : H
      }
      return %r : H
    }""")
    assert run(ask(text, "fwddiff", "dup", "dup"))(1, 1) == (1, N)
    text = ask(text, "autodiff", "active", "activenoneed", name="first")
    second = run(ask(text, "fwddiff", "dup const", "dupnoneed", callee="first"))
    assert second(1, 1, 2.0**-10) == np.float16(N * (N - 1) * 2.0**-10)


TENSORS = {
    "matmul": """func.func @f(%w: tensor<2x2xH>) -> tensor<Nx2xf32> {
      %x = arith.constant dense<1.0> : tensor<Nx2xH>
      %zeros = arith.constant dense<0.0> : tensor<Nx2xf32>
      %y = linalg.matmul ins(%x, %w : tensor<Nx2xH>, tensor<2x2xH>)
          outs(%zeros : tensor<Nx2xf32>) -> tensor<Nx2xf32>
      return %y : tensor<Nx2xf32>
    }""",
    "broadcast": """func.func @f(%w: tensor<2x2xH>) -> tensor<Nx2x2xH> {
      %empty = tensor.empty() : tensor<Nx2x2xH>
      %y = linalg.broadcast ins(%w : tensor<2x2xH>) outs(%empty : tensor<Nx2x2xH>) dimensions = [0]
      return %y : tensor<Nx2x2xH>
    }""",
    "gather": """func.func @f(%w: tensor<2x2xH>) -> tensor<2x1536x2x2xH> {
      %flat = tensor.expand_shape %w [[0, 1], [2]] output_shape [1, 2, 2]
          : tensor<2x2xH> into tensor<1x2x2xH>
      %at = arith.constant dense<0> : tensor<2x1536x1xindex>
      %y = tensor.gather %flat[%at] gather_dims([0])
          : (tensor<1x2x2xH>, tensor<2x1536x1xindex>) -> tensor<2x1536x2x2xH>
      return %y : tensor<2x1536x2x2xH>
    }""",
}


@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_with_many_uses(name):
    function, w = enzyme_mlir.compile(source(TENSORS[name]))["f"], np.ones((2, 2), np.float16)
    gradient = enzyme_mlir.pullback(function)(w, np.ones_like(function(w)))
    np.testing.assert_array_equal(gradient, N * w, strict=True)


def test_a_contraction_of_vectors():
    text = source(
        """func.func @f(%w: vector<2xH>, %x: vector<9x2xH>) -> vector<9xH> {
      %zeros = arith.constant dense<0.0> : vector<9xH>
      %y = vector.contract {iterator_types = ["parallel", "reduction"], indexing_maps = [
          affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (j)>, affine_map<(i, j) -> (i)>]}
          %x, %w, %zeros : vector<9x2xH>, vector<2xH> into vector<9xH>
      return %y : vector<9xH>
    }""",
        "bf16",
    )
    w, x, seed = (np.ones(shape, DTYPES["bf16"]) for shape in (2, (9, 2), 9))
    seed[0] = 256
    gradient = run(ask(text, "autodiff", "active const", "activenoneed"))
    assert gradient(w, x, seed).tolist() == [264, 264]


def test_a_shared_operand_of_a_batch():
    text = source("""func.func @f(%w: H, %x: H) -> H {
      %y = arith.mulf %w, %x : H
      return %y : H
    }""")
    text = ask_batch(text, [N], shared=[0], name="all")
    gradient = run(ask(text, "autodiff", "active const", "activenoneed", callee="all"))
    assert gradient(1, *np.ones((2, N), np.float16)) == N


@pytest.mark.parametrize(
    ("layout", "more"),
    [("", ""), ("", "atomic_add = true"), (", strided<[2], offset: ?>", "")],
)
def test_an_element_that_is_loaded_many_times(layout, more):
    text = source(summing("%x: memref<?xH>", LOAD).replace("?xH>", f"?xH{layout}>"))
    x, dx = (np.full(4, k, np.float16)[:: 2 if layout else 1] for k in (1, 512))
    run(ask(text, "autodiff", "dup", "activenoneed", more=more))(x, dx, 1)
    assert dx[:2].tolist() == [512 + N, 512]


def test_lanes_of_a_shadow():
    text = source(summing("%x: memref<?xH>", LOAD), "bf16")
    x, dx = np.ones(2, DTYPES["bf16"]), np.zeros((3, 2), DTYPES["bf16"])
    run(ask(text, "autodiff", "dup", "activenoneed", width=3))(x, dx, [1, 2, -1])
    assert dx.tolist() == [[N, 0], [2 * N, 0], [-N, 0]]


SPREAD = """func.func @f(%x: memref<?xH>, %y: memref<?xH>) {
  scf.for %i = %c0 to %n step %c1 {
    func.call @copy(%x, %y, %i) : (memref<?xH>, memref<?xH>, index) -> ()
  }
  memref.store %h0, %x[%c1] : memref<?xH>
  return
}
func.func private @copy(%x: memref<?xH>, %y: memref<?xH>, %i: index) attributes {no_inline} {
  %v = memref.load %x[%c0] : memref<?xH>
  memref.store %v, %y[%i] : memref<?xH>
  return
}"""


def test_shadows_that_may_overlap():
    """A private function does not know that its buffers are distinct, so it tests them."""
    text = ask(source(SPREAD), "autodiff", "dup dup", name="inner").replace(
        "func.func @inner", "func.func private @inner"
    )
    kinds, names = ", ".join(["memref<?xf16>"] * 4), "%x, %dx, %y, %dy"
    text += f"""func.func @main({re.sub(r"%[a-z]+", lambda x: f"{x[0]}: memref<?xf16>", names)}) {{
      func.call @inner({names}) : ({kinds}) -> ()
      return
    }}"""
    gradient, (x, dx, y, dy) = run(text), np.ones((4, N), np.float16)
    dx[0] = 512
    gradient(x, dx, y, dy)
    assert (dx[:3].tolist(), dy.any()) == ([N + 512, 0, 1], False)
    dx[:] = [1, 1, 1, *[0] * (N - 3)]
    gradient(x, dx, x, dx)
    assert (dx[0], dx[1:].any()) == (2, False)


def test_a_gradient_of_zero_has_a_derivative():
    square = f"{LOAD.replace('%term', '%v')}\n%term = arith.mulf %v, %v : H"
    text = ask(source(summing("%x: memref<?xH>", square)), "autodiff", "dup", "activenoneed")
    second = ask(text, "fwddiff", "dup dup const", callee="main", name="second")
    x, tangent, dx, change = np.array([[0], [1], [0], [0]], np.float16)
    enzyme_mlir.compile(second)["second"](x, tangent, dx, change, 1)
    assert (dx[0], change[0]) == (0, 2 * N)


def test_the_gradient_half():
    text = source(summing("%x: memref<?xH>", LOAD))
    first, second = (
        enzyme_mlir.compile(half_of(text, which, "dup", "activenoneed"))["f"]
        for which in ("primal", "gradient")
    )
    x, dx = np.array([[1, 1], [0, 0]], np.float16)
    second(first(x), dx, 1)
    assert dx.tolist() == [N, 0]


@pytest.mark.parametrize("is_final", [True, False])
def test_a_kernel_that_is_called_many_times(is_final):
    """A derivative that may be differentiated again keeps the kernel's rule, and so its types."""
    conv = nn.conv("conv", (1, 1, 1), (1, 1, 1), dtype="f16")
    text = source(f"""func.func @f(%y: memref<1x1x1xH>, %w: memref<1x1x1xH>) {{
      %x = memref.alloca() : memref<1x1x1xH>
      scf.for %i = %c0 to %n step %c1 {{
        memref.copy %y, %x : memref<1x1x1xH> to memref<1x1x1xH>
        {conv.call("%y", "%x", "%w")}
      }}
      return
    }}""")
    y, dy, w, dw = np.array([1, 1, 1, 0], np.float16).reshape(4, 1, 1, 1)
    module = enzyme_mlir.parse(f"{conv}{ask(text, 'autodiff', 'dup dup')}")
    if not is_final:
        differentiate.expand(module.operation)
    run(module)(y, dy, w, dw)
    assert dw.item() == N


def test_a_convolution_sums_in_f32():
    """Its derivatives are the same loops, so this serves them where their calls keep the rule."""
    conv, y = nn.conv("conv", (1, N, 1), (1, N, 1), dtype="f16"), np.zeros((1, 1, 1), np.float16)
    enzyme_mlir.compile(conv.text)["conv"](y, *np.ones((2, 1, N, 1), np.float16))
    assert y.item() == N


AT = """%k = arith.remui %i, %{} : index
%position = arith.index_cast %k : index to i64
%at = llvm.getelementptr %{}[%position] : (!llvm.ptr, i64) -> !llvm.ptr, H
"""
READ = "%term = llvm.load %at : !llvm.ptr -> H"
POINTERS = {
    "invariant": summing("%x: !llvm.ptr", AT.format("c1", "x") + READ),
    "vector": summing(
        "%x: !llvm.ptr",
        """%both = llvm.load %x {alignment = 2} : !llvm.ptr -> vector<2xH>
        %term = vector.extract %both[0] : H from vector<2xH>""",
    ),
    "callee": summing("%x: !llvm.ptr", "%term = llvm.call @get(%x) : (!llvm.ptr) -> H")
    + f"""llvm.func internal @get(%at: !llvm.ptr) -> H attributes {{no_inline}} {{
      {READ}
      llvm.return %term : H
    }}""",
    "local copy": summing(
        "%x: !llvm.ptr",
        AT.format("c1", "own").replace("remui %i", "muli %j") + READ,
        """%two = arith.constant 2 : i64
        %own = llvm.alloca %two x H : (i64) -> !llvm.ptr
        "llvm.intr.memcpy"(%own, %x, %two) <{isVolatile = false}>
            : (!llvm.ptr, !llvm.ptr, i64) -> ()""",
    ),
}


@pytest.mark.parametrize("name", POINTERS)
def test_a_shadow_behind_a_pointer(name):
    half = "bf16" if len(name) % 2 else "f16"
    x, dx = np.array([[1, 1], [512, 512]], DTYPES[half])
    run(ask(source(POINTERS[name], half), "autodiff", "dup", "activenoneed"))(x, dx, 1)
    assert dx.tolist() == [512 + N, 512]


def test_many_elements_behind_a_pointer():
    """Each takes 12 terms that alone would be lost."""
    text = summing("%x: !llvm.ptr, %size: index", AT.format("size", "x") + READ)
    x, dx = np.full((2, 256), 2048, np.float16)
    run(ask(source(text), "autodiff", "dup const", "activenoneed"))(x, dx, 256, 0.5)
    assert (dx == 2048 + N / 256 / 2).all()


@pytest.mark.parametrize("outer", ["fwddiff", "autodiff"])
def test_second_derivatives_behind_a_pointer(outer):
    square = "%v = llvm.load %x : !llvm.ptr -> H\n%term = arith.mulf %v, %v : H"
    text = ask(source(summing("%x: !llvm.ptr", square)), "autodiff", "dup", "activenoneed")
    second = ask(text, outer, "dup dup const", callee="main", name="second")
    x, dx, *shadows = np.array([[1], [0], [0], [0]], np.float16)
    seed, result = shadows if outer == "fwddiff" else shadows[::-1]
    seed[0] = 1
    enzyme_mlir.compile(second)["second"](x, shadows[0], dx, shadows[1], 1)
    assert (dx[0], result[0]) == (2 * N, 2 * N)


def test_a_derivative_that_is_both_called_and_differentiated():
    """The gradient is zero at 0, which only the form that is called may take for no change."""
    square = """%two = arith.constant 2 : index
      %k = arith.remui %i, %two : index
      %v = memref.load %x[%k] : memref<2xH>
      %term = arith.mulf %v, %v : H"""
    text = ask(source(summing("%x: memref<2xH>", square)), "autodiff", "dup", "activenoneed")
    module = enzyme_mlir.parse(ask(text, "fwddiff", "dup dup const", callee="main", name="second"))
    run_pipeline(module.operation, ["enzyme-expand-requests{final}"])
    x, dx, tangent, result = (np.full(2, value, np.float16) for value in (0, 0, 1, 0))
    enzyme_mlir.compile(module)["second"](x, tangent, dx, result, 1)
    assert (*dx, *result) == (0, 0, N, N)


def test_a_gpu_refuses_only_when_the_shadows_overlap():
    """Then they cannot have wide copies, and a CPU would keep residuals."""
    text = source("""func.func @f(%x: memref<?xH>, %y: memref<?xH>) {
      scf.for %i = %c0 to %n step %c1 {
        %v = memref.load %x[%c0] : memref<?xH>
        memref.store %v, %y[%i] : memref<?xH>
      }
      return
    }""")
    module = enzyme_mlir.parse(ask(text, "autodiff", "dup dup"))
    run_pipeline(module.operation, ["enzyme-expand-requests{final}", "enzyme-refuse-residuals"])
    assert "cannot sum many 16-bit derivatives on a GPU" in str(module)
    assert "enzyme.residuals" not in str(module)


def test_atomic_sums_behind_a_pointer_are_refused():
    text = source(POINTERS["invariant"])
    with pytest.raises(enzyme_mlir.Error, match=r":\d+: error: cannot sum many 16-bit derivatives"):
        run(ask(text, "autodiff", "dup", "activenoneed", more="atomic_add = true"))


@pytest.mark.parametrize("width", [1, 3])
def test_a_long_sum_in_shadows_that_overlap(width):
    x, dx = np.ones(N + 2, np.float16), np.ones((width, N + 2), np.float16).squeeze()
    dx[..., 0] = 0
    text = (
        source(SPREAD)
        .replace("%y[%i]", "%y[%k]")
        .replace("%v =", "%k = arith.addi %i, %c2 : index\n%v =")
    )
    run(ask(text, "autodiff", "dup dup", width=width))(x, dx, x, dx)
    assert (dx[..., 0] == N).all()


def test_a_shadow_that_is_returned():
    text = source("""func.func @f(%w: H) -> memref<1xH> {
      %power = memref.alloc() : memref<1xH>
      memref.store %w, %power[%c0] : memref<1xH>
      scf.for %i = %c1 to %n step %c1 {
        %j = arith.divui %i, %n : index
        %old = memref.load %power[%j] : memref<1xH>
        %new = arith.mulf %old, %w : H
        memref.store %new, %power[%j] : memref<1xH>
      }
      return %power : memref<1xH>
    }""")
    assert [x.item() for x in run(ask(text, "fwddiff", "dup", "dup"))(1, 1)] == [1, N]
