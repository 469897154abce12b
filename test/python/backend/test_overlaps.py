"""Overlaps that would spoil a derivative are errors, and harmless ones are not."""

import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir import Error

CONST, DUP = (f"#enzyme<activity enzyme_{name}>" for name in ("const", "dup"))
BUFFERS = f"""
!m = memref<2xf64, strided<[1], offset: ?>>
func.func private @square(%x: !m, %y: !m) {{
  affine.for %i = 0 to 2 {{
    %a = affine.load %x[%i] : !m
    %b = arith.mulf %a, %a : f64
    affine.store %b, %y[%i] : !m
  }}
  return
}}
func.func @forward(%x: !m, %dx: !m, %y: !m, %dy: !m) {{
  enzyme.fwddiff @square(%x, %dx, %y, %dy) {{activity = [{DUP}, {DUP}], ret_activity = []}}
      : (!m, !m, !m, !m) -> ()
  return
}}
func.func private @inner(%x: !m, %dx: !m, %y: !m, %dy: !m) {{
  enzyme.autodiff @square(%x, %dx, %y, %dy) {{activity = [{DUP}, {DUP}], ret_activity = []}}
      : (!m, !m, !m, !m) -> ()
  return
}}
func.func @reverse(%dy: !m, %y: !m, %dx: !m, %x: !m) {{
  func.call @inner(%x, %dx, %y, %dy) : (!m, !m, !m, !m) -> ()
  return
}}
func.func @parts(%both: memref<4xf64>, %k: index, %y: !m, %dy: !m) {{
  %j = affine.apply affine_map<(k) -> (k floordiv 8)>(%k)
  %x = memref.subview %both[%j] [2] [1] : memref<4xf64> to !m
  %dx = memref.subview %both[%k] [2] [1] : memref<4xf64> to !m
  func.call @inner(%x, %dx, %y, %dy) : (!m, !m, !m, !m) -> ()
  return
}}"""
POINTERS = f"""
!p = !llvm.ptr
llvm.func @relay(%p: !p, %q: !p, %x: f64) -> f64 {{
  %next = llvm.getelementptr %p[1] : (!p) -> !p, f64
  llvm.store %x, %next : f64, !p
  %y = llvm.load %q : !p -> f64
  llvm.return %y : f64
}}
llvm.func @f(%p: !p, %dp: !p, %q: !p, %x: f64) -> f64 {{
  %y, %dy = enzyme.fwddiff @relay(%p, %dp, %q, %x, %x)
      {{activity = [{DUP}, {CONST}, {DUP}], ret_activity = [{DUP}]}}
      : (!p, !p, !p, f64, f64) -> (f64, f64)
  llvm.return %dy : f64
}}
llvm.func @own_shadow(%p: !p, %q: !p, %x: f64) -> f64 {{
  %dy = llvm.call @f(%p, %p, %q, %x) : (!p, !p, !p, f64) -> f64
  llvm.return %dy : f64
}}"""


@pytest.fixture(scope="module")
def program():
    return enzyme_mlir.compile(BUFFERS)


def test_a_point_may_be_its_own_direction(program):
    x, dy = np.array([2.0, 3.0]), np.zeros(2)
    program["forward"](x, x, np.zeros(2), dy)
    assert dy.tolist() == [8, 18]
    with pytest.raises(Error, match=r":12:3: error: the shadow of argument 1 overlaps argument 0"):
        program["forward"](x, dy, np.zeros(2), x)


def test_arguments_that_reach_a_request_through_a_call(program):
    x = np.ones(3)
    with pytest.raises(Error, match="overlaps argument 0: arguments 2 and 3 of @reverse share"):
        program["reverse"](np.ones(2), np.ones(2), x[1:], x[:2])
    assert x.tolist() == [1, 1, 1]


def test_parts_of_one_buffer(program):
    both = np.array([2.0, 3.0, 0.0, 0.0])
    program["parts"](both, 2, np.zeros(2), np.ones(2))
    assert both.tolist() == [2, 3, 4, 6]
    with pytest.raises(Error, match="the shadow of argument 0 overlaps argument 0"):
        program["parts"](both, 1, np.zeros(2), np.ones(2))


def test_pointers_that_start_apart():
    pointers, memory = enzyme_mlir.compile(POINTERS), np.zeros(3)
    assert pointers["f"](memory[:2], np.zeros(2), memory[2:], 2.0) == 0
    with pytest.raises(Error, match="both must be enzyme_dup: arguments 0 and 2 of @f share"):
        pointers["f"](memory[:2], np.zeros(2), memory[1:], 2.0)
    with pytest.raises(Error, match="the shadow of argument 0 overlaps argument 0"):
        pointers["own_shadow"](memory, np.zeros(1), 2.0)


def test_offsets_of_one_pointer():
    caller = """llvm.func @g(%p: !p, %dp: !p, %x: f64) -> f64 {
      %q = llvm.getelementptr %p[1] : (!p) -> !p, f64
      %dy = llvm.call @f(%p, %dp, %q, %x) : (!p, !p, !p, f64) -> f64
      llvm.return %dy : f64
    }"""
    with pytest.raises(Error, match=r":10:\d+: error: argument 0 and argument 1 may overlap"):
        enzyme_mlir.compile(POINTERS + caller)
