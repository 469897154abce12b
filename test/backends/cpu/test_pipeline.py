"""The stages of `--enzyme-lower-to-llvm` share nothing but IR, and no optimization is needed."""

from pathlib import Path

import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir.dialect import io
from enzyme_mlir.passes.manager import OURS, run_pipeline
from enzyme_mlir.passes.pipelines import to_llvm
from enzyme_mlir.program import jit

SOURCE = Path(__file__).with_name("Inputs") / "unlike.mlir"
PASSES = to_llvm(hosted=True, check_bounds=True)
OPTIONAL = [x for x in PASSES if getattr(OURS.get(x), "kind", "") == "Optimization"]


def check(program):
    rng = np.random.default_rng(0)
    a, x, dx = rng.normal(size=(600, 500)), rng.normal(size=500), np.zeros(500)
    np.testing.assert_allclose(program["rows"](a, x, np.zeros(600)), a @ x, atol=1e-12)
    lanes = program["tangents"](x[:8].copy(), a[:6, :8].copy())
    np.testing.assert_allclose(lanes, np.exp(x[:8]) * a[:6, :8])
    program["gradient"](x, dx, 9, 1.0)
    np.testing.assert_allclose(dx, [*np.prod(x[:9]) / x[:9], *[0] * 491])
    assert program["pick"](np.float16([1, 2, 3]), 4, 2) == 6
    with pytest.raises(enzyme_mlir.Error, match=r"unlike.mlir:\d+:10: .* division by zero"):
        program["pick"](np.float16([1]), 4, 0)
    with pytest.raises(enzyme_mlir.Error, match=r"'llvm\.load' is out of bounds"):
        program["pick"](np.float16([1]), 4, 1)


def test_each_stage_can_go_on_from_text():
    def lowered(reread):
        module = io.parse(SOURCE.read_text(), SOURCE.name)
        text = ""
        for name in PASSES:
            run_pipeline(module.operation, [name])
            if reread and text != io.to_text(module, debug_info=True):
                module = io.parse(text := io.to_text(module, debug_info=True))
        return io.to_text(module)

    assert lowered(reread=True) == lowered(reread=False)


@pytest.mark.parametrize("disabled", [OPTIONAL, OPTIONAL[::2], OPTIONAL[1::2]], ids=len)
def test_optimizations_can_be_disabled(disabled, monkeypatch):
    pipeline = f"enzyme-lower-to-llvm{{hosted check-bounds disable={','.join(disabled)}}}"
    monkeypatch.setattr(jit, "to_llvm", lambda *_, **__: [pipeline])
    check(enzyme_mlir.compile(SOURCE))


def test_remarks_are_those_of_the_code_that_runs():
    program = enzyme_mlir.compile(Path(__file__).with_name("stages") / "remarks.mlir")
    lines = program.text("remarks").splitlines()
    assert any("remarks.mlir:40:3: remark: not vectorized: a check" in x for x in lines)
    assert not enzyme_mlir.compile("func.func @f() { return }").text("remarks")


TRIANGLE_AND_SEARCH = """
func.func @f(%x: memref<?xf64>, %n: index) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    scf.for %j = %c0 to %i step %c1 {
      %old = memref.load %x[%j] : memref<?xf64>
      %new = arith.negf %old : f64
      memref.store %new, %x[%j] : memref<?xf64>
    }
  }
  %first = memref.load %x[%c0] : memref<?xf64>
  %r:2 = scf.while (%a = %first, %b = %first) : (f64, f64) -> (f64, f64) {
    %more = arith.cmpf ole, %a, %b : f64
    scf.condition(%more) %a, %b : f64, f64
  } do {
  ^bb0(%a: f64, %b: f64):
    %product = arith.mulf %a, %b : f64
    scf.yield %product, %a : f64, f64
  }
  return %r#0 : f64
}"""


def test_remarks_keep_helper_code_apart_from_the_users_loops():
    """The helpers are a bounds check's dry run, a stack of records and an operator's copies."""
    text = enzyme_mlir.gradient(enzyme_mlir.compile(TRIANGLE_AND_SEARCH)["f"]).text("remarks")
    assert ":13:10: remark: not vectorized: its iterations use a tape in turn" in text
    for untrue in ("threaded loop", "lanes", "branch", "<string>:2:"):
        assert untrue not in text


DIFFERENTIATED_NEST = """
func.func private @missing(index) attributes {enzyme_inactive}
func.func private @square(%x: f64) -> f64 {
  %y = arith.mulf %x, %x : f64
  return %y : f64
}
func.func @f(%x: f64, %n: index) -> f64 {
  %sum = affine.for %i = 0 to %n iter_args(%a = %x) -> f64 {
    %row = affine.for %j = 0 to %n iter_args(%b = %a) -> f64 {
      %term = func.call @square(%x) : (f64) -> f64
      %next = arith.addf %b, %term : f64
      affine.yield %next : f64
    }
    affine.yield %row : f64
  }
  // More
  return %sum : f64
}
func.func @df(%x: f64, %dx: f64, %n: index) -> f64 {
  %dy = enzyme.fwddiff @f(%x, %dx, %n) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_dupnoneed>]
  } : (f64, f64, index) -> f64
  return %dy : f64
}
"""


def test_a_differentiated_nest_is_checked_at_once_and_optimized_if_called():
    program = enzyme_mlir.compile(DIFFERENTIATED_NEST)
    assert program["df"](3.0, 1.0, 2) == 25
    assert len(program["df"]._compiler._lowered) == 1
    assert program["f"](3.0, 2) == 39
    assert len(program["df"]._compiler._lowered) == 2
    with pytest.raises(enzyme_mlir.Error, match="@missing"):
        call = "call @missing(%n) : (index) -> ()"
        enzyme_mlir.compile(DIFFERENTIATED_NEST.replace("// More", call))
