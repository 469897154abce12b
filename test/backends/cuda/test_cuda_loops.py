"""Parallel loops and linalg ops as grids, and the host's control flow around them."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
from cuda_support import Emulated, caller, random, request, with_constants

from enzyme_mlir import Error, compile
from enzyme_mlir.backends.cuda import launch_plan

LINE, PLANE = "memref<?xf64>", "tensor<?x?xf64>"

HEAT = with_constants("""
func.func private @f(%u: memref<?xf64>, %v: memref<?xf64>, %k: f64, %steps: index) {
  %n = memref.dim %u, %c0 : memref<?xf64>
  %last = arith.subi %n, %c1 : index
  scf.for %t = %c0 to %steps step %c1 {
    scf.parallel (%i) = (%c1) to (%last) step (%c1) {
      %l = arith.subi %i, %c1 : index
      %r = arith.addi %i, %c1 : index
      %a = memref.load %u[%l] : memref<?xf64>
      %b = memref.load %u[%r] : memref<?xf64>
      %p = arith.mulf %a, %b : f64
      %q = arith.mulf %p, %k : f64
      %s = math.cos %q : f64
      memref.store %s, %v[%i] : memref<?xf64>
    }
    memref.copy %v, %u : memref<?xf64> to memref<?xf64>
  }
  return
}
""")

NETWORK = with_constants("""
func.func private @f(%x: tensor<?x?xf64>, %w: tensor<?x?xf64>) -> f64 {
  %zero = arith.constant 0.0 : f64
  %m = tensor.dim %x, %c0 : tensor<?x?xf64>
  %n = tensor.dim %w, %c1 : tensor<?x?xf64>
  %start = tensor.splat %zero[%m, %n] : tensor<?x?xf64>
  %p = linalg.matmul ins(%x, %w : tensor<?x?xf64>, tensor<?x?xf64>)
      outs(%start : tensor<?x?xf64>) -> tensor<?x?xf64>
  %t = math.tanh %p : tensor<?x?xf64>
  %none = arith.constant dense<0.0> : tensor<f64>
  %sum = linalg.reduce { arith.addf } ins(%t : tensor<?x?xf64>) outs(%none : tensor<f64>)
      dimensions = [0, 1]
  %y = tensor.extract %sum[] : tensor<f64>
  %z = math.exp %y : f64
  return %z : f64
}
""")


@cache
def heat():
    gradient = request("autodiff", "f", "dup dup active const")
    tangent, wide = request("fwddiff", "f", "dup dup const const", width=3), "memref<3x?xf64>"
    return Emulated(
        HEAT
        + caller("main", gradient, [*[LINE] * 4, "f64", "index"], ["f64"])
        + caller("main_tangent", tangent, [LINE, wide, LINE, wide, "f64", "index"])
    )


def test_the_adjoint_of_a_stencil_in_a_time_loop_stays_parallel():
    heat().agrees(random(140), random(140) / 2, random(140) / 3, random(140) / 4, 0.7, 2)
    assert heat().threads.count(256) == 10  # Each step: a snapshot, two sweeps, two adjoints.


def test_the_tangent_of_a_stencil_at_a_width():
    arguments = random(140), random(3, 140), random(140) / 3, random(3, 140) / 4, 0.7, 3
    heat().agrees(*arguments, name="main_tangent")
    assert heat().threads == [256] * 6


def test_linalg_and_its_gradient():
    gradient = request("autodiff", "f", "active active", "active")
    gpu = Emulated(
        NETWORK + caller("main", gradient, [PLANE, PLANE, "f64"], ["f64", PLANE, PLANE]),
        max_blocks=1,
    )
    for m, k, n in [(5, 40, 7), (0, 3, 2)]:
        gpu.agrees(random(m, k) / 9, random(k, n) / 9, 1.5)


REDUCTION = with_constants("""
func.func @OP(%x: memref<?x?xTYPE>, %init: TYPE) -> TYPE {
  %m = memref.dim %x, %c0 : memref<?x?xTYPE>
  %n = memref.dim %x, %c1 : memref<?x?xTYPE>
  %r = scf.parallel (%i, %j) = (%c1, %c0) to (%m, %n) step (%c2, %c1) init (%init) -> TYPE {
    %a = memref.load %x[%i, %j] : memref<?x?xTYPE>
    scf.reduce(%a : TYPE) {
    ^bb0(%p: TYPE, %q: TYPE):
      %s = arith.OP %p, %q : TYPE
      scf.reduce.return %s : TYPE
    }
  }
  return %r : TYPE
}""")
REDUCTIONS = {
    "maximumf": ("f64", np.max),
    "mulf": ("f32", np.prod),
    "minsi": ("i32", np.min),
    "maxui": ("i32", np.max),
    "xori": ("i32", np.bitwise_xor.reduce),
}


@cache
def reductions():
    parts = (REDUCTION.replace("OP", op).replace("TYPE", x) for op, (x, _) in REDUCTIONS.items())
    return Emulated("".join(parts), max_blocks=2)


@pytest.mark.parametrize("op", REDUCTIONS)
def test_reductions_of_a_parallel_loop(op):
    gpu, (type_, expected) = reductions(), REDUCTIONS[op]
    x = {"f64": -random(9, 70), "f32": random(9, 70, dtype="f4") + np.float32(0.47)}.get(type_)
    x = (random(9, 70) * 1000).astype("i4") if x is None else x
    init = x[0, 0]
    assert gpu(x, init, name=op) == pytest.approx(expected([init, *x[1::2].ravel()]), rel=1e-4)
    assert max(gpu.threads) == 256
    assert gpu(x[:1], init, name=op) == init


def test_forall_and_its_gradient():
    source = with_constants("""
    func.func private @f(%x: tensor<600xf64>) -> tensor<600xf64> {
      %y = scf.forall (%i) in (200) shared_outs(%out = %x) -> tensor<600xf64> {
        %at = arith.muli %i, %c3 : index
        %part = tensor.extract_slice %x[%at] [2] [1] : tensor<600xf64> to tensor<2xf64>
        %s = math.sin %part : tensor<2xf64>
        scf.forall.in_parallel {
          tensor.parallel_insert_slice %s into %out[%at] [2] [1]
              : tensor<2xf64> into tensor<600xf64>
        }
      }
      return %y : tensor<600xf64>
    }
    """)
    type_ = "tensor<600xf64>"
    gpu = Emulated(
        source
        + caller("main_primal", ("func.call @f", ""), [type_], [type_])
        + caller("main", request("autodiff", "f", "active", "activenoneed"), [type_] * 2, [type_])
    )
    gpu.agrees(random(600), name="main_primal")
    assert 256 in gpu.threads
    gpu.agrees(random(600), random(600) / 2)


def test_a_host_loop_waits_for_the_device_and_tapes_there():
    source = with_constants("""
    func.func private @f(%x: tensor<?xf64>, %limit: f64) -> tensor<?xf64> {
      %r:2 = scf.while (%a = %x, %bound = %limit) : (tensor<?xf64>, f64) -> (tensor<?xf64>, f64) {
        %first = tensor.extract %a[%c0] : tensor<?xf64>
        %more = arith.cmpf olt, %first, %bound : f64
        scf.condition(%more) %a, %bound : tensor<?xf64>, f64
      } do {
      ^bb0(%b: tensor<?xf64>, %bound: f64):
        %s = math.sqrt %b : tensor<?xf64>
        %t = arith.addf %s, %b : tensor<?xf64>
        %half = arith.constant 0.5 : f64
        %lower = arith.subf %bound, %half : f64
        scf.yield %t, %lower : tensor<?xf64>, f64
      }
      return %r#0 : tensor<?xf64>
    }
    """)
    line, gradient = "tensor<?xf64>", request("autodiff", "f", "active const", "active")
    gpu = Emulated(source + caller("main", gradient, [line, "f64", line], [line, line]))
    for limit in (0.0, 20.0):
        gpu.agrees(random(70), limit, random(70) / 2)


def test_globals_keep_their_state_and_names_are_data():
    name = '"a\\0A.entry b\\22"'
    gpu = Emulated(
        with_constants(f"""
        memref.global "private" @"sum; x" : memref<2xf64> = dense<[1.0, 2.0]>
        func.func @{name}(%x: f32, %add: i1) -> (f64, memref<2xf64>, i1) {{
          %g = memref.get_global @"sum; x" : memref<2xf64>
          %old = memref.load %g[%c1] : memref<2xf64>
          scf.if %add {{
            %wide = arith.extf %x : f32 to f64
            %new = arith.addf %old, %wide : f64
            memref.store %new, %g[%c1] : memref<2xf64>
          }}
          return %old, %g, %add : f64, memref<2xf64>, i1
        }}""")
    )
    calls = [gpu(-0.5, add, name='a\n.entry b"') for add in (True, False, True)]
    assert [(old, *state, add) for old, state, add in calls] == [
        (2.0, 1.0, 1.5, True),
        (1.5, 1.0, 1.5, False),
        (1.5, 1.0, 1.0, True),
    ]


def math_function(type_):
    names = "acos asinh atanh cbrt cos erf erfc exp2 expm1 log10 log1p rsqrt round tan tanh".split()
    many = f"tensor<?x{type_}>"
    lines = [f"%{name} = math.{name} %x : {many}" for name in names]
    lines += [f"%power = math.powf %x, %x : {many}", f"%rest = arith.remf %cos, %x : {many}"]
    values = ", ".join(line.split()[0] for line in lines)
    results = ", ".join([many] * len(lines))
    body = "\n".join([*lines, f"return {values} : {results}"])
    return f"func.func @{type_}(%x: {many}) -> ({results}) {{\n{body}\n}}"


def test_math_comes_from_libdevice():
    gpu = Emulated("\n".join(map(math_function, ["f64", "f32", "f16"])))
    assert ".extern" not in gpu.ptx
    for bits, rtol in {64: 1e-12, 32: 1e-5, 16: 2e-3}.items():
        gpu.agrees(random(9, dtype=f"f{bits // 8}"), name=f"f{bits}", rtol=rtol)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%y = func.call @main(%x) : (f64) -> f64", "recursion cannot run on a GPU"),
        ("%y = func.call @outside(%x) : (f64) -> f64", "@outside has no body"),
        ("vector.print %x : f64", "'vector.print' cannot run on a GPU"),
        ('"my.op"(%x) : (f64) -> ()', "'my.op' cannot run on a GPU"),
        ('%y = "stablehlo.abs"(%t) : (tensor<f64>) -> tensor<f64>', "only by XLA"),
    ],
)
def test_what_cannot_run_on_the_device_is_refused_where_it_stands(line, message):
    source = f"""func.func private @outside(f64) -> f64
    func.func @main(%x: f64) -> f64 {{ %t = tensor.from_elements %x : tensor<f64>
      {line}
      return %x : f64
    }}"""
    with pytest.raises(Error, match=message) as raised:
        compile(source, target="cuda")
    assert raised.value.position.line == 3


def test_a_global_that_is_named_twice_is_one_parameter():
    branch = "%g = memref.get_global @g : memref<f64> memref.store %x, %g[] : memref<f64>"
    gpu = Emulated(f"""memref.global "private" @g : memref<f64> = dense<0.0>
    func.func @main(%x: f64, %p: i1, %q: i1) {{
      scf.if %p {{ {branch} }}
      scf.if %q {{ {branch} }}
      return
    }}""")
    assert gpu.ptx.count(".param .u64") == 4 + 3 + 1


def test_an_atomic_update_of_what_may_be_a_register_is_refused():
    source = """func.func @main(%x: memref<f64>, %a: f64, %own: i1) {
      %spare = memref.alloca() : memref<f64>
      %m = arith.select %own, %spare, %x : memref<f64>
      %old = memref.atomic_rmw addf %a, %m[] : (f64, memref<f64>) -> f64
      return
    }"""
    with pytest.raises(Error, match=r":4:\d+: .* only sometimes a thread's own"):
        compile(source, target="cuda")


def test_a_kernel_with_too_many_parameters_is_refused(monkeypatch):
    monkeypatch.setattr(launch_plan, "_MAX_WORDS", 4)
    with pytest.raises(Error, match=r":1:\d+: .* can take 4 numbers, and not 6"):
        compile("func.func @main(%x: f64) -> f64 { return %x : f64 }", target="cuda")


def test_a_signature_with_vectors_is_refused():
    with pytest.raises(Error, match=r":1:1: .* cannot pass vector<2xf64> to or from @main"):
        compile("func.func @main(%x: vector<2xf64>) { return }", target="cuda")


def test_the_gradient_of_a_sum_over_points_has_a_thread_for_each():
    from benchmarks.problems import gmm

    inputs = gmm.inputs(n=200, d=3, k=2)
    program = Emulated(Path(gmm.__file__).with_suffix(".mlir").read_text("utf-8"))
    gradients = [np.zeros_like(x) for x in inputs[:4]]
    program(*inputs, *gradients, name="gradient")
    assert len(program.threads) < 20 and max(program.threads) >= 200
    for got, wanted in zip(gradients, gmm.gradient(*inputs), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-9)
