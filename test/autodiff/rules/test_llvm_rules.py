"""Whole programs in the `llvm` dialect. Each single op has a sample in `rules/rule_samples`."""

import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir import check_derivatives

ROW = np.array([0.9, -1.1, 0.7, 0.4])
ACTIVE, CONST, DUP = (f"#enzyme<activity enzyme_{name}>" for name in ("active", "const", "dup"))
CONSTANTS = """
  %c0 = llvm.mlir.constant(0 : i64) : i64
  %c1 = llvm.mlir.constant(1 : i64) : i64
  %c8 = llvm.mlir.constant(8 : i64) : i64
  %c32 = llvm.mlir.constant(32 : i64) : i64
  %one = llvm.mlir.constant(1.0 : f64) : f64"""

POWER = f"""
llvm.func @sin(f64) -> f64
llvm.func @pick(%k: i64, %x: f64) -> f64 {{
  llvm.switch %k : i64, ^other [0: ^sine(%x : f64), 9: ^never]
^sine(%a: f64):
  %s = llvm.call @sin(%a) : (f64) -> f64
  llvm.return %s : f64
^never:
  llvm.unreachable
^other:
  llvm.return %x : f64
}}
llvm.func @f(%x: f64, %n: i64) -> f64 {{ {CONSTANTS}
  %total = llvm.alloca %c1 x f64 : (i64) -> !llvm.ptr
  llvm.intr.lifetime.start %total : !llvm.ptr
  llvm.store %one, %total : f64, !llvm.ptr
  llvm.br ^test(%c0 : i64)
^test(%i: i64):
  %more = llvm.icmp "slt" %i, %n : i64
  %old = llvm.load %total : !llvm.ptr -> f64
  llvm.cond_br %more, ^body, ^done
^body:
  %factor = llvm.call @pick(%i, %x) : (i64, f64) -> f64
  %new = llvm.fmul %old, %factor {{fastmathFlags = #llvm.fastmath<nnan>}} : f64
  llvm.store %new, %total : f64, !llvm.ptr
  %next = llvm.add %i, %c1 : i64
  llvm.br ^test(%next : i64)
^done:
  llvm.intr.lifetime.end %total : !llvm.ptr
  llvm.return %old : f64
}}"""


def request(activity, returned):
    return f"{{activity = [{', '.join(activity)}], ret_activity = [{returned}]}}"


@pytest.mark.parametrize(("iterations", "width"), [(0, 1), (4, 3)])
def test_branches_loops_calls_and_local_variables(iterations, width):
    check_derivatives(POWER, "f", 0.8, iterations, width=width)


def test_an_llvm_function_holds_a_request():
    holder = f"""
    llvm.func @slope(%x: f64, %n: i64, %seed: f64) -> f64 {{
      %y, %dx = enzyme.autodiff @f(%x, %n, %seed) {request([ACTIVE, CONST], ACTIVE)}
          : (f64, i64, f64) -> (f64, f64)
      llvm.return %dx : f64
    }}"""
    program = enzyme_mlir.compile(POWER + holder)
    assert program["slope"](2.0, 3, 1.0) == pytest.approx(4 * np.cos(2) + 4 * np.sin(2))
    assert "fastmath<nnan>" in program.text()
    check_derivatives(POWER + holder, "slope", 0.8, 3, 1.5, width=1)


def test_recursion():
    text = f"""
    llvm.func @f(%p: !llvm.ptr, %n: i64) -> f64 {{ {CONSTANTS}
      %done = llvm.icmp "eq" %n, %c0 : i64
      llvm.cond_br %done, ^base, ^step
    ^base:
      llvm.return %one : f64
    ^step:
      %x = llvm.load %p : !llvm.ptr -> f64
      llvm.store %one, %p : f64, !llvm.ptr
      %q = llvm.getelementptr %p[1] : (!llvm.ptr) -> !llvm.ptr, f64
      %less = llvm.sub %n, %c1 : i64
      %rest = llvm.call @f(%q, %less) : (!llvm.ptr, i64) -> f64
      %y = llvm.fmul %x, %rest : f64
      llvm.return %y : f64
    }}"""
    check_derivatives(text, "f", ROW, 4, order=2)


def test_a_loop_carries_a_pointer_and_updates_in_place():
    text = """
    llvm.func @f(%first: !llvm.ptr, %n: i64) {
      %last = llvm.getelementptr %first[%n] : (!llvm.ptr, i64) -> !llvm.ptr, f64
      llvm.br ^body(%first : !llvm.ptr)
    ^body(%p: !llvm.ptr):
      %q = llvm.getelementptr %p[1] : (!llvm.ptr) -> !llvm.ptr, f64
      %a = llvm.load %p : !llvm.ptr -> f64
      %b = llvm.load %q : !llvm.ptr -> f64
      %c = llvm.fmul %a, %b : f64
      llvm.store %c, %q : f64, !llvm.ptr
      %more = llvm.icmp "ne" %q, %last : !llvm.ptr
      llvm.cond_br %more, ^body(%q : !llvm.ptr), ^done
    ^done:
      llvm.return
    }"""
    check_derivatives(text, "f", ROW, 3, order=2)


@pytest.mark.parametrize("attributes", ["", "attributes {no_inline}"])
def test_pointers_are_returned_and_stored_beside_a_length(attributes):
    span = "!llvm.struct<(ptr, i64)>"
    text = f"""
    llvm.func @malloc(i64) -> !llvm.ptr
    llvm.func @free(!llvm.ptr)
    llvm.func @copy(%p: !llvm.ptr) -> !llvm.ptr {attributes} {{ {CONSTANTS}
      %m = llvm.call @malloc(%c32) : (i64) -> !llvm.ptr
      "llvm.intr.memcpy"(%m, %p, %c32) <{{isVolatile = false}}> : (!llvm.ptr, !llvm.ptr, i64) -> ()
      %x = llvm.load %m : !llvm.ptr -> f64
      %e = llvm.intr.exp(%x) : (f64) -> f64
      llvm.store %e, %m : f64, !llvm.ptr
      llvm.return %m : !llvm.ptr
    }}
    llvm.func @ends(%span: !llvm.ptr) -> f64 {attributes} {{
      %both = llvm.load %span : !llvm.ptr -> {span}
      %data = llvm.extractvalue %both[0] : {span}
      %n = llvm.extractvalue %both[1] : {span}
      %last = llvm.getelementptr %data[%n] : (!llvm.ptr, i64) -> !llvm.ptr, f64
      %a = llvm.load %data : !llvm.ptr -> f64
      %b = llvm.load %last : !llvm.ptr -> f64
      %y = llvm.fmul %a, %b : f64
      llvm.return %y : f64
    }}
    llvm.func @f(%p: !llvm.ptr, %n: i64) -> f64 {{ {CONSTANTS}
      %m = llvm.call @copy(%p) : (!llvm.ptr) -> !llvm.ptr
      %span = llvm.alloca %c1 x {span} : (i64) -> !llvm.ptr
      %length = llvm.getelementptr %span[0, 1] : (!llvm.ptr) -> !llvm.ptr, {span}
      llvm.store %m, %span : !llvm.ptr, !llvm.ptr
      llvm.store %n, %length : i64, !llvm.ptr
      %y = llvm.call @ends(%span) : (!llvm.ptr) -> f64
      llvm.call @free(%m) : (!llvm.ptr) -> ()
      llvm.return %y : f64
    }}"""
    check_derivatives(text, "f", ROW, 2, order=2)


def test_a_byval_argument_is_a_copy():
    text = """
    llvm.func @square(%p: !llvm.ptr {llvm.byval = f64}) -> f64 {
      %x = llvm.load %p : !llvm.ptr -> f64
      %y = llvm.fmul %x, %x : f64
      llvm.store %y, %p : f64, !llvm.ptr
      llvm.return %y : f64
    }
    llvm.func @f(%p: !llvm.ptr) -> f64 {
      %y = llvm.call @square(%p) : (!llvm.ptr {llvm.byval = f64}) -> f64
      llvm.return %y : f64
    }"""
    check_derivatives(text, "f", ROW)


def test_the_variables_of_an_inlined_callee_do_not_pile_up():
    text = f"""
    llvm.func @step(%x: f64, %k: i64) -> f64 {{ {CONSTANTS}
      %m = llvm.alloca %c32 x !llvm.array<32 x f64> : (i64) -> !llvm.ptr
      %p = llvm.getelementptr %m[%k] : (!llvm.ptr, i64) -> !llvm.ptr, f64
      llvm.store volatile %x, %p : f64, !llvm.ptr
      %y = llvm.load volatile %p : !llvm.ptr -> f64
      llvm.return %y : f64
    }}
    func.func @f(%x: f64, %n: i64) -> f64 {{ {CONSTANTS}
      %y = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %one) -> f64 : i64 {{
        %term = llvm.call @step(%x, %c8) : (f64, i64) -> f64
        %next = llvm.fadd %sum, %term : f64
        scf.yield %next : f64
      }}
      return %y : f64
    }}"""
    check_derivatives(text, "f", 0.5, 100_000, width=1)


def test_a_batch_with_local_memory_runs_element_by_element():
    text = f"""
    llvm.func @g(%x: f64, %k: i64) -> f64 {{ {CONSTANTS}
      %m = llvm.alloca %c8 x f64 : (i64) -> !llvm.ptr
      %p = llvm.getelementptr %m[%k] : (!llvm.ptr, i64) -> !llvm.ptr, f64
      llvm.store %x, %p : f64, !llvm.ptr
      %v = llvm.load %p : !llvm.ptr -> f64
      %y = llvm.fmul %v, %x : f64
      llvm.return %y : f64
    }}
    func.func @f(%x: tensor<4xf64>, %k: i64) -> tensor<4xf64> {{
      %y = enzyme.batch @g(%x, %k) {{batch_shape = array<i64: 4>}}
          : (tensor<4xf64>, i64) -> tensor<4xf64>
      return %y : tensor<4xf64>
    }}"""
    np.testing.assert_allclose(enzyme_mlir.compile(text)["f"](ROW, 3), ROW**2)


def test_a_struct_is_active_by_value_and_atomic_additions_accumulate():
    pair = "!llvm.struct<(f64, i32)>"
    text = f"""
    llvm.func @g(%s: {pair}, %p: !llvm.ptr) -> f64 {{
      %x = llvm.extractvalue %s[0] : {pair}
      %w = llvm.load %p : !llvm.ptr -> f64
      %y = llvm.fmul %x, %w : f64
      llvm.return %y : f64
    }}
    func.func @f(%x: f64, %p: !llvm.ptr, %dp: !llvm.ptr) -> f64 {{
      %zero = llvm.mlir.zero : {pair}
      %s = llvm.insertvalue %x, %zero[0] : {pair}
      %y, %ds = enzyme.autodiff @g(%s, %p, %dp, %x)
          {request([ACTIVE, DUP], ACTIVE)[:-1]}, atomic_add = true}}
          : ({pair}, !llvm.ptr, !llvm.ptr, f64) -> (f64, {pair})
      %dx = llvm.extractvalue %ds[0] : {pair}
      return %dx : f64
    }}"""
    shadow, program = np.array([1.0]), enzyme_mlir.compile(text)
    assert program["f"](3.0, np.array([5.0]), shadow) == 15
    assert shadow == [10]
    assert "llvm.atomicrmw fadd" in program.text()


def test_an_active_value_cannot_escape_through_a_const_pointer():
    text = f"""
    llvm.func @g(%p: !llvm.ptr, %q: !llvm.ptr, %x: f64) -> f64 {{
      llvm.store %x, %p : f64, !llvm.ptr
      %y = llvm.load %q : !llvm.ptr -> f64
      llvm.return %y : f64
    }}
    func.func @f(%p: !llvm.ptr, %dp: !llvm.ptr, %q: !llvm.ptr, %x: f64) -> f64 {{
      %y, %dy = enzyme.fwddiff @g(%p, %dp, %q, %x, %x) {request([DUP, CONST, DUP], DUP)}
          : (!llvm.ptr, !llvm.ptr, !llvm.ptr, f64, f64) -> (f64, f64)
      return %dy : f64
    }}"""
    memory = np.ones(1)
    with pytest.raises(enzyme_mlir.Error, match="overlap"):
        enzyme_mlir.compile(text)["f"](memory, np.zeros(1), memory, 2.0)


def test_an_llvm_function_with_branches_holds_a_wide_request():
    holder = f"""
    llvm.func @third(%x: f64, %n: i64) -> f64 {{
      %seeds = arith.constant dense<[1.0, 2.0, 3.0]> : tensor<3xf64>
      %y, %dy = enzyme.fwddiff @f(%x, %seeds, %n) {request([DUP, CONST], DUP)[:-1]}, width = 3}}
          : (f64, tensor<3xf64>, i64) -> (f64, tensor<3xf64>)
      llvm.br ^done
    ^done:
      %i = arith.constant 2 : index
      %last = tensor.extract %dy[%i] : tensor<3xf64>
      llvm.return %last : f64
    }}"""
    assert enzyme_mlir.compile(POWER + holder)["third"](2.0, 1) == pytest.approx(3 * np.cos(2))
