"""What a branch, a `select` or a maximum discards adds nothing to a derivative, not even NaN."""

import numpy as np
import pytest
from asking import ask, ask_batch, expanded, forward, program, reverse
from numpy.testing import assert_allclose, assert_array_equal

import enzyme_mlir

BAD = "%s = math.sqrt %x : f64\n%bad = arith.mulf %s, %x : f64\n"
CHOOSE = "%y = arith.select %c, {}, %good : f64"
EACH = """linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>],
    iterator_types = ["parallel"]}"""

CALLEES = """
func.func private @root(%x: f64) -> f64 attributes {no_inline} {
  %s = math.sqrt %x : f64
  %y = arith.mulf %s, %x : f64
  return %y : f64
}
func.func private @pick(%c: i1, %a: f64, %b: f64) -> f64 attributes {no_inline} {
  %y = arith.select %c, %a, %b : f64
  return %y : f64
}
func.func private @fill(%x: f64, %m: memref<f64>) attributes {no_inline} {
  %y = func.call @root(%x) : (f64) -> f64
  memref.store %y, %m[] : memref<f64>
  return
}
func.func private @paired(%x: f64) -> f64 attributes {enzyme.forward_rule = @paired_forward,
    enzyme.augmented_rule = @paired_augmented, enzyme.reverse_rule = @paired_reverse} {
  %y = math.sqrt %x : f64
  return %y : f64
}
func.func private @paired_forward(%x: f64, %dx: f64) -> (f64, f64) {
  %y = math.sqrt %x : f64
  %dy = func.call @paired_reverse(%y, %dx) : (f64, f64) -> f64
  return %y, %dy : f64, f64
}
func.func private @paired_augmented(%x: f64) -> (f64, f64) {
  %y = math.sqrt %x : f64
  return %y, %y : f64, f64
}
func.func private @paired_reverse(%y: f64, %dy: f64) -> f64 {
  %twice = arith.addf %y, %y : f64
  %dx = arith.divf %dy, %twice : f64
  return %dx : f64
}
"""

# Each is `x > 0 ? x * sqrt(x) : x * x`, where %c is the condition and %good the square.
BODIES = {
    "select": BAD + CHOOSE.format("%bad"),
    "branch": f"""%y = scf.if %c -> f64 {{
        {BAD} scf.yield %bad : f64 }} else {{ scf.yield %good : f64 }}""",
    "llvm": BAD + "%y = llvm.select %c, %bad, %good : i1, f64",
    "fast": BAD.replace(" :", " fastmath<fast> :") + CHOOSE.format("%bad"),
    "before_a_branch": """%s = math.sqrt %x : f64
        %y = scf.if %c -> f64 {
          %bad = arith.mulf %s, %x : f64
          scf.yield %bad : f64
        } else { scf.yield %good : f64 }""",
    "hoisted_from_no_iterations": f"""%n = arith.select %c, %c1, %c0 : index
        %y = scf.for %i = %c0 to %n step %c1 iter_args(%a = %good) -> f64 {{
          {BAD} %less = arith.subf %a, %good : f64
          %next = arith.addf %less, %bad : f64
          scf.yield %next : f64
        }}""",
    "carry": """%r = scf.for %i = %c0 to %c2 step %c1 iter_args(%a = %x) -> f64 {
          %next = math.sqrt %a : f64
          scf.yield %next : f64
        }
        %bad = math.fpowi %r, %six : f64, i32
        """
    + CHOOSE.format("%bad"),
    "checkpoints": """%r = scf.for %i = %c0 to %c2 step %c1 iter_args(%a = %x) -> f64 {
          %next = math.sqrt %a : f64
          scf.yield %next : f64
        } {enzyme.enable_checkpointing = true}
        %bad = math.fpowi %r, %six : f64, i32
        """
    + CHOOSE.format("%bad"),
    "maximum": BAD
    + """%floor = arith.select %c, %f0, %good : f64
        %y = arith.maxnumf %floor, %bad : f64""",
    "memory": BAD
    + """%m = memref.alloca() : memref<2xf64>
        memref.store %bad, %m[%c1] : memref<2xf64>
        %l = memref.load %m[%c1] : memref<2xf64>
        """
    + CHOOSE.format("%l"),
    "lookup": BAD
    + """%m = memref.alloca() : memref<2xf64>
        memref.store %good, %m[%c0] : memref<2xf64>
        memref.store %bad, %m[%c1] : memref<2xf64>
        %i = arith.index_castui %c : i1 to index
        %y = memref.load %m[%i] : memref<2xf64>""",
    "tensor_lookup": BAD
    + """%t = tensor.from_elements %bad, %good : tensor<2xf64>
        %i = arith.select %c, %c0, %c1 : index
        %y = tensor.extract %t[%i] : tensor<2xf64>""",
    "overwritten": BAD
    + """%m = memref.alloca() : memref<f64>
        memref.store %bad, %m[] : memref<f64>
        scf.if %c {} else { memref.store %good, %m[] : memref<f64> }
        %y = memref.load %m[] : memref<f64>""",
    "stored_twice": BAD
    + """%m = memref.alloca() : memref<f64>
        memref.store %bad, %m[] : memref<f64>
        %chosen = arith.select %c, %bad, %good : f64
        memref.store %chosen, %m[] : memref<f64>
        %y = memref.load %m[] : memref<f64>""",
    "loaded_in_no_iterations": BAD
    + """%m = memref.alloca() : memref<f64>
        memref.store %bad, %m[] : memref<f64>
        %n = arith.select %c, %c1, %c0 : index
        %y = scf.for %i = %c0 to %n step %c1 iter_args(%a = %good) -> f64 {
          %l = memref.load %m[] : memref<f64>
          scf.yield %l : f64
        }""",
    "while": BAD
    + """%r:2 = scf.while (%go = %c, %a = %good) : (i1, f64) -> (i1, f64) {
          scf.condition(%go) %go, %a : i1, f64
        } do {
        ^bb0(%_: i1, %a: f64):
          scf.yield %no, %bad : i1, f64
        }
        %y = arith.addf %r#1, %f0 : f64""",
    "blocks": BAD
    + """cf.cond_br %c, ^end(%bad : f64), ^end(%good : f64)
        ^end(%y: f64):""",
    "callee_computes": "%bad = func.call @root(%x) : (f64) -> f64\n" + CHOOSE.format("%bad"),
    "callee_chooses": BAD + "%y = func.call @pick(%c, %bad, %good) : (i1, f64, f64) -> f64",
    "callee_stores": """%m = memref.alloca() : memref<f64>
        func.call @fill(%x, %m) : (f64, memref<f64>) -> ()
        %l = memref.load %m[] : memref<f64>
        """
    + CHOOSE.format("%l"),
    "custom_rule": """%s = func.call @paired(%x) : (f64) -> f64
        %bad = arith.mulf %s, %x : f64
        """
    + CHOOSE.format("%bad"),
    "vector": """%v = vector.broadcast %x : f64 to vector<2xf64>
        %s = math.sqrt %v : vector<2xf64>
        %p = arith.mulf %s, %v : vector<2xf64>
        %mask = vector.from_elements %c, %no : vector<2xi1>
        %sum = vector.mask %mask { vector.reduction <add>, %p : vector<2xf64> into f64 }
            : vector<2xi1> -> f64
        """
    + CHOOSE.format("%sum"),
    "linalg": f"""%t = tensor.splat %x : tensor<2xf64>
        %p = {EACH} ins(%t : tensor<2xf64>) outs(%t : tensor<2xf64>) {{
        ^bb0(%a: f64, %_: f64):
          %s = math.sqrt %a : f64
          %bad = arith.mulf %s, %a : f64
          linalg.yield %bad : f64
        }} -> tensor<2xf64>
        %q = {EACH} ins(%p : tensor<2xf64>) outs(%t : tensor<2xf64>) {{
        ^bb0(%a: f64, %_: f64):
          %chosen = arith.select %c, %a, %good : f64
          linalg.yield %chosen : f64
        }} -> tensor<2xf64>
        %y = tensor.extract %q[%c1] : tensor<2xf64>""",
    "complex": """%z = complex.create %x, %f0 : complex<f64>
        %s = math.sqrt %x : f64
        %w = complex.create %s, %f0 : complex<f64>
        %p = complex.mul %z, %w : complex<f64>
        %bad = complex.re %p : complex<f64>
        """
    + CHOOSE.format("%bad"),
}
POINTS = np.array([-1.0, 0.0, 4.0])
ORDERS = {"branch": "br rb bf rr brf rbr fbr", "select": "r fr rf", "memory": "br rr rf"}
"""Each word applies batch, forward and reverse in turn."""
FIRST, SECOND = [-2, 0, 3], [2, 2, 0.375]


def scalar(body):
    return program(f"""{CALLEES}
    func.func private @f(%x: f64) -> f64 {{
      %c = arith.cmpf ogt, %x, %f0 : f64
      %good = arith.mulf %x, %x : f64
      %six = arith.constant 6 : i32
      %no = arith.constant false
      {body}
      return %y : f64
    }}""")


def transformed(source, steps, name):
    """Add `@name(x)`, which applies the letters of `steps` to `@f`, the innermost first."""
    callee, kind = "f", "f64"
    for number, step in enumerate(steps):
        inner, callee = callee, name if number == len(steps) - 1 else f"{name}_{number}"
        if step == "b":
            source, kind = ask_batch(source, [3], (), inner, callee), "tensor<3xf64>"
            continue
        how = (
            ("fwddiff", "dup", "dupnoneed")
            if step == "f"
            else ("autodiff", "active", "activenoneed")
        )
        source = ask(source, *how, callee=inner, name=f"{callee}_seeded")
        source += f"""func.func @{callee}(%x: {kind}) -> {kind} {{
          %one = arith.constant {"1.0" if kind == "f64" else "dense<1.0>"} : {kind}
          %d = func.call @{callee}_seeded(%x, %one) : ({kind}, {kind}) -> {kind}
          return %d : {kind}
        }}"""
    return source


def derivatives(source, orders):
    for steps in orders:
        source = transformed(source, steps, f"by_{steps}")
    module = enzyme_mlir.parse(source)
    for function in module.body:
        if function.attributes["sym_name"].value.count("_") > 1:
            function.attributes["sym_visibility"] = module.body.operations[0].attributes[
                "sym_visibility"
            ]
    compiled = enzyme_mlir.compile(module)
    return {
        x: compiled[f"by_{x}"](POINTS) if "b" in x else list(map(compiled[f"by_{x}"], POINTS))
        for x in orders
    }


@pytest.mark.parametrize("name", BODIES)
def test_every_order_of_transforms(name):
    orders = ORDERS.get(name, "br rf").split()
    for steps, found in derivatives(scalar(BODIES[name]), orders).items():
        wanted = FIRST if len(steps.replace("b", "")) == 1 else SECOND
        assert_allclose(found, wanted, rtol=1e-12, err_msg=steps)


CLAMPED = {
    "select": "%p = arith.select %c, %x, %f0 : f64",
    "maximum": """%tiny = arith.constant 1.0e-30 : f64
        %less = arith.subf %x, %tiny : f64
        %p = arith.maximumf %less, %f0 : f64""",
    "branch": """%p = scf.if %c -> f64 {
          %a = math.absf %x : f64
          scf.yield %a : f64
        } else { scf.yield %f0 : f64 }""",
    "callee": "%p = func.call @pick(%c, %x, %f0) : (i1, f64, f64) -> f64",
    "memory": """%m = memref.alloca() : memref<f64>
        memref.store %x, %m[] : memref<f64>
        scf.if %c {} else { memref.store %f0, %m[] : memref<f64> }
        %p = memref.load %m[] : memref<f64>""",
}


@pytest.mark.parametrize("name", CLAMPED)
def test_the_tangent_of_a_chosen_constant_stays_zero(name):
    root = "func.call @paired(%p) : (f64) -> f64" if name == "branch" else "math.sqrt %p : f64"
    found = derivatives(scalar(f"{CLAMPED[name]}\n%y = {root}"), ["f", "ff", "rf"])
    for steps, values in found.items():
        assert_allclose(values, [0, 0, 0.25 if len(steps) == 1 else -1 / 32], err_msg=steps)


def test_an_adjoint_that_passes_through_zero_keeps_its_own_derivative():
    """(max(x * x, 1) - 16)^2 is at its minimum at 4, where the adjoint of the square is zero."""
    body = """%top = arith.maximumf %good, %f1 : f64
        %target = arith.mulf %f4, %f4 : f64
        %gap = arith.subf %top, %target : f64
        %y = arith.mulf %gap, %gap : f64"""
    found = derivatives(scalar(body), ["rf", "rr", "rff"])
    assert [values[2] for values in found.values()] == [128, 128, 96]


def test_strong_zero_keeps_that_derivative_too():
    source = scalar("%gap = arith.subf %good, %f4 : f64\n%y = arith.mulf %gap, %gap : f64")
    source = ask(source, "autodiff", "active", "activenoneed", more="strong_zero = true", name="g")
    assert forward(source, "dup const", "dupnoneed", callee="g")(2.0, 1.0, 1.0) == 32


def test_the_side_that_is_taken_shows_its_infinities_and_nans():
    start = "%s = math.sqrt %x : f64\n%low = arith.cmpf ole, %x, %f0 : f64\n"
    root = derivatives(scalar(start + "%y = arith.select %low, %s, %good : f64"), ["r"])
    assert_array_equal(root["r"], [np.nan, np.inf, 8])
    square = start + "%p = arith.mulf %s, %s : f64\n%y = arith.select %low, %p, %good : f64"
    assert_array_equal(derivatives(scalar(square), ["r"])["r"], [np.nan, np.nan, 8])


def test_a_product_of_matrices_whose_discarded_rows_and_columns_are_not_finite():
    source = program("""
    func.func @f(%a: tensor<3x2xf64>, %b: tensor<2x4xf64>, %on: tensor<3x4xi1>) -> tensor<3x4xf64> {
      %zero = arith.constant dense<0.0> : tensor<3x4xf64>
      %p = linalg.matmul ins(%a, %b : tensor<3x2xf64>, tensor<2x4xf64>)
          outs(%zero : tensor<3x4xf64>) -> tensor<3x4xf64>
      %y = arith.select %on, %p, %zero : tensor<3x4xi1>, tensor<3x4xf64>
      return %y : tensor<3x4xf64>
    }""")
    rng = np.random.default_rng(0)
    a, b, seeds = rng.random((3, 2)), rng.random((2, 4)), rng.random((5, 3, 4))
    mask = np.outer([1, 0, 1], [1, 1, 0, 1]).astype(bool)
    wanted = (seeds * mask) @ b.T, a.T @ (seeds * mask)
    a[1], b[:, 2] = [np.inf, np.nan], [np.nan, -np.inf]
    wide = enzyme_mlir.compile(ask(source, "autodiff", "active active const", "activenoneed", 5))
    for found, want in zip(wide["main"](a, b, mask, seeds), wanted, strict=True):
        assert_allclose(found, want)


def test_the_elements_that_lose_a_maximum():
    source = program("""
    func.func @f(%x: tensor<?xf64>) -> f64 {
      %roots = linalg.sqrt ins(%x : tensor<?xf64>) outs(%x : tensor<?xf64>) -> tensor<?xf64>
      %one = arith.constant dense<1.0> : tensor<f64>
      %top = linalg.reduce { arith.maximumf }
          ins(%roots : tensor<?xf64>) outs(%one : tensor<f64>) dimensions = [0]
      %y = tensor.extract %top[] : tensor<f64>
      return %y : f64
    }""")
    gradient = reverse(source, "active", "activenoneed")
    assert_array_equal(gradient(np.array([0.0, 16, 4]), 1.0), [0, 0.125, 0])
    assert_array_equal(gradient(np.zeros(2), 1.0), [0, 0])


def test_iterations_and_elements_that_the_back_end_runs_in_step():
    """Both merge the branches, and the discarded lanes must stay out of the shared gradient."""
    source = program("""
    func.func private @term(%w: f64, %x: f64) -> f64 {
      %c = arith.cmpf ogt, %x, %f0 : f64
      %p = arith.mulf %w, %x : f64
      %root = math.sqrt %p : f64
      %y = scf.if %c -> f64 {
        %square = arith.mulf %root, %root : f64
        scf.yield %square : f64
      } else { scf.yield %f0 : f64 }
      return %y : f64
    }
    func.func @f(%w: memref<?xf64>, %x: memref<?xf64>) -> f64 {
      %m = memref.dim %w, %c0 : memref<?xf64>
      %n = memref.dim %x, %c0 : memref<?xf64>
      %y = scf.for %i = %c0 to %n step %c1 iter_args(%outer = %f0) -> f64 {
        %a = memref.load %x[%i] : memref<?xf64>
        %row = scf.for %j = %c0 to %m step %c1 iter_args(%sum = %outer) -> f64 {
          %b = memref.load %w[%j] : memref<?xf64>
          %t = func.call @term(%b, %a) : (f64, f64) -> f64
          %next = arith.addf %sum, %t : f64
          scf.yield %next : f64
        }
        scf.yield %row : f64
      }
      return %y : f64
    }""")
    source = ask(source, "autodiff", "dup const", "activenoneed")
    source = ask(source, "autodiff", "active const", "activenoneed", callee="term", name="slope")
    compiled = enzyme_mlir.compile(ask_batch(source, ["?"], (0, 2), "slope", "slopes"))
    x, shadow = np.round(np.random.default_rng(0).normal(size=3001), 1), np.zeros(40)
    compiled["main"](np.ones(40), shadow, x, 1.0)
    assert_allclose(shadow, x[x > 0].sum())
    assert_allclose(compiled["slopes"](1.0, x, 1.0), np.maximum(x, 0))


def test_split_mode():
    source = scalar(BODIES["callee_stores"]).replace("private @f(", "@f(")
    pullback = enzyme_mlir.pullback(enzyme_mlir.compile(source)["f"])
    assert_allclose([pullback.at(x)(1.0) for x in POINTS], FIRST)


def test_a_maximum_whose_operands_are_all_used_again_needs_no_guard():
    source = program("""
    func.func @f(%x: memref<?xf64>, %v: memref<?xf64>) -> f64 {
      %n = memref.dim %v, %c0 : memref<?xf64>
      scf.for %i = %c0 to %n step %c1 {
        %a = memref.load %x[%i] : memref<?xf64>
        %s = math.sqrt %a : f64
        memref.store %s, %v[%i] : memref<?xf64>
      }
      %top = scf.for %i = %c0 to %n step %c1 iter_args(%m = %f0) -> f64 {
        %a = memref.load %v[%i] : memref<?xf64>
        %next = arith.maximumf %m, %a : f64
        scf.yield %next : f64
      }
      %y = scf.for %i = %c0 to COUNT step %c1 iter_args(%sum = %top) -> f64 {
        %a = memref.load %v[%i] : memref<?xf64>
        %next = arith.addf %sum, %a : f64
        scf.yield %next : f64
      }
      return %y : f64
    }""")
    whole, part = (
        expanded(ask(source.replace("COUNT", x), "autodiff", "dup dup", "activenoneed"))
        for x in ("%n", "%c2")
    )
    assert whole.count("arith.cmpf") == 1 < part.count("arith.cmpf")
