"""Elementwise ops, linalg ops and loops with uniform bounds are batched as a whole."""

import pytest

import enzyme_mlir
from enzyme_mlir.autodiff.batch.batch_mode import LANE_LOOP

ROW = "tensor<3xf64>"
WHOLE = {
    "elementwise": f"""
      %s = math.sin %x : {ROW}
      %less = arith.cmpf olt, %s, %x : {ROW}
      %y = arith.select %less, %s, %x : tensor<3xi1>, {ROW}""",
    "linalg": f"""
      %square = tensor.empty() : tensor<3x3xf64>
      %m = linalg.broadcast ins(%x : {ROW}) outs(%square : tensor<3x3xf64>) dimensions = [0]
      %v = linalg.matvec ins(%m, %x : tensor<3x3xf64>, {ROW}) outs(%x : {ROW}) -> {ROW}
      %y = linalg.softmax dimension(0) ins(%v : {ROW}) outs(%x : {ROW}) -> {ROW}""",
    "for": f"""
      %y = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> {ROW} {{
        %p = arith.mulf %a, %x : {ROW}
        scf.yield %p : {ROW}
      }}""",
    "while": f"""
      %count, %y = scf.while (%i = %c0, %a = %x) : (index, {ROW}) -> (index, {ROW}) {{
        %more = arith.cmpi slt, %i, %n : index
        scf.condition(%more) %i, %a : index, {ROW}
      }} do {{
      ^bb0(%j: index, %b: {ROW}):
        %next = arith.addi %j, %c1 : index
        %p = arith.mulf %b, %x : {ROW}
        scf.yield %next, %p : index, {ROW}
      }}""",
}
OWN_BOUND = """
  %first = tensor.extract %x[%c0] : tensor<3xf64>
  %whole = arith.fptosi %first : f64 to i64
  %own = arith.index_cast %whole : i64 to index""" + WHOLE["for"].replace("%n", "%own")

WIDE = "tensor<5x3xf64>"
CONST = "#enzyme<activity enzyme_const>"


def derivative(op, argument, result):
    return f"""enzyme.{op} @f(%n, %x, %wide) {{
      activity = [{CONST}, #enzyme<activity enzyme_{argument}>],
      ret_activity = [#enzyme<activity enzyme_{result}>], width = 5
    }} : (index, {ROW}, {WIDE}) -> {WIDE}"""


REQUESTS = {
    "batch": f"""enzyme.batch @f(%n, %wide) {{batch_shape = array<i64: 5>}}
      : (index, {WIDE}) -> {WIDE}""",
    "forward": derivative("fwddiff", "dup", "dupnoneed"),
    "reverse": derivative("autodiff", "active", "activenoneed"),
}


def expanded(body, request):
    return enzyme_mlir.compile(f"""
    func.func private @f(%n: index, %x: {ROW}) -> {ROW} {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      {body}
      return %y : {ROW}
    }}
    func.func @main(%n: index, %x: {ROW}, %wide: {WIDE}) -> {WIDE} {{
      %r = {REQUESTS[request]}
      return %r : {WIDE}
    }}""").text()


@pytest.mark.parametrize("request_", REQUESTS)
@pytest.mark.parametrize("body", WHOLE)
def test_no_lane_loop(body, request_):
    assert LANE_LOOP not in expanded(WHOLE[body], request_)


def test_a_bound_that_differs_between_elements_does_need_one():
    assert LANE_LOOP in expanded(OWN_BOUND, "batch")
