"""Every kind of loop follows its checkpoint attributes, whatever rewrites it on the way."""

import numpy as np
import pytest
from asking import ask, ask_batch, expanded, program
from mlir.passmanager import PassManager
from numpy.testing import assert_allclose

import enzyme_mlir

ENABLE = "enzyme.enable_checkpointing = true"
PERIOD = f"{ENABLE}, enzyme.checkpoint_period = 3"
BINOMIAL = f"{PERIOD}, enzyme.binomial_checkpointing"

# The test of the outer loop reads and writes the state, and its buffers change places.
RELAXATION = """
func.func @f(%u: memref<f64>, %v: memref<f64>, %a: f64, %limit: f64) -> f64 {
  %r:3 = scf.while (%p = %u, %q = %v, %s = %a) : (memref<f64>, memref<f64>, f64)
      -> (f64, memref<f64>, memref<f64>) {
    %x = memref.load %p[] : memref<f64>
    %y = arith.addf %x, %s : f64
    memref.store %y, %q[] : memref<f64>
    %more = arith.cmpf olt, %y, %limit : f64
    scf.condition(%more) %s, %q, %p : f64, memref<f64>, memref<f64>
  } do {
  ^bb0(%s: f64, %p: memref<f64>, %q: memref<f64>):
    %x = memref.load %q[] : memref<f64>
    %inner:2 = scf.while (%k = %c0, %t = %x) : (index, f64) -> (index, f64) {
      %again = arith.cmpi ult, %k, %c4 : index
      scf.condition(%again) %k, %t : index, f64
    } do {
    ^bb0(%k: index, %t: f64):
      %next = arith.addi %k, %c1 : index
      %cosine = math.cos %t : f64
      scf.yield %next, %cosine : index, f64
    } attributes {SCHEDULE}
    %step = arith.mulf %inner#1, %a : f64
    scf.yield %p, %q, %step : memref<f64>, memref<f64>, f64
  } attributes {SCHEDULE}
  %last = memref.load %r#1[] : memref<f64>
  %z = arith.mulf %last, %r#0 : f64
  return %z : f64
}"""


def relaxation(u, a, limit):
    s = a
    while (y := u + s).real < limit:
        u, s = y, a * np.cos(np.cos(np.cos(np.cos(u))))
    return y * s


@pytest.mark.parametrize(("schedule", "width"), [(ENABLE, 1), (PERIOD, 3), (BINOMIAL, 2)])
def test_nested_while_loops_with_their_state_in_memory(schedule, width):
    source = program(RELAXATION.replace("SCHEDULE", schedule))
    compiled = enzyme_mlir.compile(ask(source, "autodiff", "dup dup active const", "active", width))
    seed = np.arange(1.0, 1 + width) if width > 1 else np.array(1.0)
    for limit in (0.0, 0.7, 9.0):
        u, v, du, dv = np.array(0.25), np.array(0.0), np.zeros_like(seed), np.zeros_like(seed)
        alone = [u.copy(), v.copy()]
        value, da = compiled["main"](u, du, v, dv, 0.4, limit, seed[()])
        assert_allclose(value, compiled["f"](*alone, 0.4, limit))
        assert_allclose([u, v], alone)
        assert_allclose(da, seed * relaxation(0.25, 0.4 + 1e-20j, limit).imag * 1e20)
        assert_allclose(du, seed * relaxation(0.25 + 1e-20j, 0.4, limit).imag * 1e20)


STEP = """%old = memref.load %m[%i] : memref<?xf64>
%new = math.sin %old : f64
memref.store %new, %m[%i] : memref<?xf64>"""

# Canonicalization rebuilds each of these, for an idle carry or a dimension of one iteration.
LOOPS = {
    "scf.while": """scf.while (%i = %c0, %idle = %c1) : (index, index) -> (index, index, index) {
          %more = arith.cmpi ult, %i, %n : index
          scf.condition(%more) %idle, %i, %i : index, index, index
        } do {
        ^bb0(%idle: index, %j: index, %i: index):
          STEP
          %next = arith.addi %j, %idle : index
          scf.yield %next, %idle : index, index
        } attributes""",
    "scf.parallel": "scf.parallel (%j, %i) = (%c0, %c0) to (%c1, %n) step (%c1, %c1) {\nSTEP\n}",
    "scf.forall": "scf.forall (%j, %i) in (1, %n) {\nSTEP\n}",
    "affine.for": "affine.for %i = 0 to %n {\nSTEP\n}",
    "affine.parallel": "affine.parallel (%i) = (0) to (symbol(%n)) {\nSTEP\n}",
}


def sines(loop, schedule=BINOMIAL):
    return program(f"""
    func.func @f(%m: memref<?xf64>, %n: index) {{
      {LOOPS[loop].replace("STEP", STEP)} {{{schedule}}}
      return
    }}""")


def is_binomial(source):
    return "enzyme.binomial_progress" in expanded(source)


@pytest.mark.parametrize("loop", LOOPS)
def test_every_kind_of_loop(loop):
    source = ask(sines(loop), "autodiff", "dup const")
    assert is_binomial(source)
    module = enzyme_mlir.parse(source)
    manager = PassManager("builtin.module", module.context)
    enzyme_mlir.add_passes(manager, "canonicalize,lower-affine,inline")
    manager.run(module.operation)
    assert is_binomial(enzyme_mlir.to_text(module))
    m, dm = np.arange(9.0), np.ones(9)
    enzyme_mlir.compile(source)["main"](m, dm, 9)
    assert_allclose([m, dm], [np.sin(np.arange(9)), np.cos(np.arange(9))])


@pytest.mark.parametrize("loop", ["scf.while", "scf.parallel"])
def test_reverse_mode_over_a_tangent_or_a_batch(loop):
    tangent = ask(sines(loop), "fwddiff", "dup const", name="g")
    assert is_binomial(ask(tangent, "autodiff", "dup dup const", callee="g"))
    batch = ask_batch(sines(loop), [2], shared=[1], name="g")
    assert is_binomial(ask(batch, "autodiff", "dup const", callee="g"))


@pytest.mark.parametrize(
    ("schedule", "follows"),
    [
        ("enzyme.binomial_checkpointing, enzyme.checkpoint_period = 2", True),
        (BINOMIAL.replace(" = true", ""), True),
        (BINOMIAL.replace("enzyme", "enzymexla"), True),
        (BINOMIAL.replace("true", "false"), False),
        (f"{BINOMIAL} = false", False),
    ],
)
def test_spellings(schedule, follows):
    assert is_binomial(ask(sines("affine.for", schedule), "autodiff", "dup const")) == follows


def test_forward_over_reverse():
    gradient = ask(sines("scf.while", ENABLE), "autodiff", "dup const", name="g")
    main = enzyme_mlir.compile(ask(gradient, "fwddiff", "dup dup const", callee="g"))["main"]
    m, dm, seed, second = np.arange(5.0), np.ones(5), np.ones(5), np.zeros(5)
    main(m, dm, seed, second, 5)
    assert_allclose(second, -np.sin(np.arange(5)))
