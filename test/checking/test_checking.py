"""`check_derivatives` accepts right derivatives of every kind of signature, and catches others."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from enzyme_mlir import Error, check_derivatives
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.requests import expander  # noqa: F401 (fills the rule tables)
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.checking import CheckFailed

MIXED = """
func.func private @"a \\22name\\22"(%a: f64, %z: complex<f64>, %t: tensor<?xf64>, %n: index,
                             %in: memref<?xf64>, %out: memref<2xf64, strided<[?]>>)
    -> (f64, index, complex<f64>, tensor<?xf64>) {
  %c1 = arith.constant 1 : index
  %x = memref.load %in[%n] : memref<?xf64>
  %old = memref.load %out[%c1] : memref<2xf64, strided<[?]>>
  %p = arith.mulf %a, %x : f64
  %q = arith.mulf %p, %old : f64
  memref.store %q, %out[%c1] : memref<2xf64, strided<[?]>>
  %zz = complex.mul %z, %z : complex<f64>
  %tt = math.sin %t : tensor<?xf64>
  return %p, %n, %zz, %tt : f64, index, complex<f64>, tensor<?xf64>
}
"""

SHIFT = """
func.func @f(%from: memref<3xf64>, %to: memref<3xf64>) {
  affine.for %i = 0 to 3 {
    %x = affine.load %from[%i] : memref<3xf64>
    %y = math.sin %x : f64
    affine.store %y, %to[%i] : memref<3xf64>
  }
  return
}
"""

HIDDEN = """
func.func @f(%a: T, %b: T) -> (T, T) {
  %hidden = enzyme.ignore_derivatives %b : T -> T
  %p = arith.mulf %a, %hidden : T
  %q = math.sin %p : T
  return %a, %q : T, T
}
"""

SINE = "func.func @f(%x: f64) -> f64 {\n %y = math.sin %x : f64\n return %y : f64\n}"


def test_mixed_signature_leaves_the_arrays_alone():
    given, out = np.array([0.5, 1.5, 2.5]), np.array([1.0, 2.0, 3.0, 4.0])
    given.flags.writeable = False
    check_derivatives(MIXED, 'a "name"', 0.7, 1 + 2j, [0.1, 0.2], 2, given, out[::-2])
    assert out.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("start", [0, 1], ids=["same", "shifted"])
def test_overlapping_buffers(start):
    memory = np.array([0.3, 0.9, 1.4, 2.0])
    check_derivatives(SHIFT, "f", memory[:3], memory[start : start + 3])


def test_second_order_from_a_file(tmp_path: Path):
    (path := tmp_path / "f.mlir").write_text(SHIFT)
    check_derivatives(path, "f", np.array([0.3, 0.9, 1.4]), np.zeros(3), order=2, width=2)


@pytest.mark.parametrize("type_", ["f64", "f32", "f16", "bf16"])
def test_each_precision_tells_right_from_wrong(type_):
    source = HIDDEN.replace("T", type_)
    check_derivatives(source, "f", 0.9, 0.8, const=[1])
    message = (
        r"<string>:2:1: error: @f fails the check of forward against finite differences: along "
        r"argument 1, the tangent of result 1 is -?0(\.0)?, but finite differences give -?0\.\d+"
    )
    with pytest.raises(CheckFailed, match=message):
        check_derivatives(source, "f", 0.9, 0.8)


def test_failure_names_the_element():
    values = np.array([0, 0, 2], ml_dtypes.bfloat16), np.full(3, 0.1, ml_dtypes.bfloat16)
    with pytest.raises(CheckFailed, match=r"result 1 at \[2\] is"):
        check_derivatives(HIDDEN.replace("T", "tensor<3xbf16>"), "f", *values, slack=0.1)


def test_a_fault_that_only_the_second_order_shows():
    tangent_line = """
    func.func @f(%x: f64) -> f64 {
      %at = enzyme.ignore_derivatives %x : f64 -> f64
      %value = math.exp %at : f64
      %step = arith.subf %x, %at : f64
      %y = math.fma %value, %step, %value : f64
      return %y : f64
    }"""
    check_derivatives(tangent_line, "f", 0.5)
    with pytest.raises(CheckFailed, match="the forward derivative of @f fails"):
        check_derivatives(tangent_line, "f", 0.5, order=2)


def test_a_wrong_reverse_rule(monkeypatch):
    monkeypatch.setitem(Reverse.rules, "math.sin", lambda *_: None)
    with pytest.raises(CheckFailed, match=r"reverse against forward: for argument 0, gradient"):
        check_derivatives(SINE, "f", 0.5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("arith.mulf", "forward at width 3 against single runs"),
        ("math.sin", "batch against a loop"),
    ],
)
def test_a_wrong_batch_rule(monkeypatch, name, message):
    def first_operand(batch, op):
        batch.replace(op, [batch.widen(op.operands[0])])

    monkeypatch.setitem(Batch.rules, name, first_operand)
    with pytest.raises(CheckFailed, match=message):
        check_derivatives(SINE, "f", 0.5)


@pytest.mark.parametrize(
    ("x", "message"), [(-1.0, "result 0 holds NaN"), (0.0, "finite differences give nan")]
)
def test_nan_does_not_pass(x, message):
    with pytest.raises(CheckFailed, match=message):
        check_derivatives(SINE.replace("sin", "sqrt"), "f", x)


@pytest.mark.parametrize("x", [1e-9, 1e9])
def test_steps_follow_the_size_of_an_argument(x):
    check_derivatives(SINE.replace("sin", "log"), "f", x, width=1)


def test_state_between_calls_is_reported():
    counter = """
    memref.global "private" @total : memref<f64> = dense<0.0>
    func.func @f(%x: f64) -> f64 {
      %total = memref.get_global @total : memref<f64>
      %old = memref.load %total[] : memref<f64>
      %new = arith.addf %old, %x : f64
      memref.store %new, %total[] : memref<f64>
      return %new : f64
    }"""
    with pytest.raises(CheckFailed, match=r"repeatability: result 0 is 2\.0, but the first"):
        check_derivatives(counter, "f", 1.0)


@pytest.mark.parametrize(
    ("name", "args", "options", "message"),
    [
        ("g", [1.0], {}, "there is no function @g"),
        ("f", [], {}, "takes 1 argument, but got 0"),
        ("f", [0.5], {"width": 10**9}, "width is 1000000000; it must be from 1 to 1024"),
        ("f", [0.5], {"order": 1.5}, "order must be an int, not float"),
        ("f", [0.5], {"const": 0}, "const must be a collection of positions"),
        ("f", ["one"], {}, r"argument 0 of @f \(f64\) must be a real number"),
        ("f", [1.0], {"const": [1]}, "const has 1, but"),
        ("f", [1.0], {"order": 0}, "order is 0"),
        ("f", [1.0], {"width": 0}, "width is 0"),
        ("f", [1.0], {"slack": float("nan")}, "slack is nan"),
    ],
)
def test_misuse(name, args, options, message):
    with pytest.raises(Error, match=message):
        check_derivatives(SINE, name, *args, **options)


def test_overlapping_buffers_are_const_together():
    with pytest.raises(Error, match="arguments 0 and 1 overlap"):
        check_derivatives(SHIFT, "f", *[np.ones(3)] * 2, const=[0])
