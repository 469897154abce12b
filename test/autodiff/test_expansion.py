"""What holds of expansion as a whole: its limit on order, and that it repeats itself exactly."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import enzyme_mlir
from enzyme_mlir.autodiff.requests.expander import MAX_ORDER

ROOT = Path(__file__).parents[2]
SQUARE = "func.func private @d0(%x: f64) -> f64 { %y = arith.mulf %x, %x : f64 return %y : f64 }"
DERIVATIVE = """func.func @d{next}(%x: f64) -> f64 {{
  %one = arith.constant 1.0 : f64
  %y = enzyme.fwddiff @d{order}(%x, %one) {{activity = [#enzyme<activity enzyme_dup>],
      ret_activity = [#enzyme<activity enzyme_dupnoneed>]}} : (f64, f64) -> f64
  return %y : f64
}}"""


def derivatives(count):
    return [SQUARE, *(DERIVATIVE.format(order=n, next=n + 1) for n in range(count))]


def test_requests_nest_up_to_the_limit():
    sibling = DERIVATIVE.format(order=0, next="_again")
    program = enzyme_mlir.compile("\n".join([*derivatives(MAX_ORDER), sibling]))
    assert [program[f"d{n}"](3.0) for n in (1, 2, MAX_ORDER)] == [6.0, 2.0, 0.0]


@pytest.mark.parametrize("arrange", [list, reversed])
def test_deeper_requests_are_refused_in_any_order(arrange):
    with pytest.raises(enzyme_mlir.Error, match=f"nested more than {MAX_ORDER} deep"):
        enzyme_mlir.compile("\n".join(arrange(derivatives(MAX_ORDER + 1))))


def test_output_is_the_same_from_run_to_run():
    script = "from enzyme_mlir.cli.opt import main; raise SystemExit(main())"
    command = [sys.executable, "-c", script, ROOT / "examples/lorenz96.mlir", "--enzyme-expand"]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"
    )
    assert b"diffe" in first
    assert first == second
