"""Divisions and recursions that would end the process are errors, and it goes on."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir import Error

SIGNED = "arith.divsi arith.remsi arith.ceildivsi arith.floordivsi llvm.sdiv llvm.srem".split()
DIVISIONS = [
    *((name, "i32") for name in [*SIGNED, "arith.divui", "arith.remui", "arith.ceildivui"]),
    ("arith.divsi", "tensor<?xi8>"),
    ("arith.remui", "vector<2x2xi16>"),
]
DIVIDING = "\n".join(
    f'func.func @"{name} {t}"(%a: {t}, %b: {t}) -> {t} {{ %q = {name} %a, %b : {t}'
    f" return %q : {t} }}"
    for name, t in DIVISIONS
)
RECURSIVE = """
func.func @count(%n: i64) -> i64 {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %done = arith.cmpi eq, %n, %zero : i64
  %count = scf.if %done -> i64 {
    scf.yield %zero : i64
  } else {
    %less = arith.subi %n, %one : i64
    %rest = func.call @again(%less) : (i64) -> i64
    %more = arith.addi %rest, %one : i64
    scf.yield %more : i64
  }
  return %count : i64
}
func.func private @again(%n: i64) -> i64 {
  %count = func.call @count(%n) : (i64) -> i64
  return %count : i64
}
func.func @endless() {
  func.call @endless() : () -> ()
  return
}
llvm.func @apply(%f: !llvm.ptr {llvm.nonnull}) attributes {no_inline} {
  llvm.call %f() : !llvm.ptr, () -> ()
  llvm.return
}
llvm.func @indirect() {
  %self = llvm.mlir.addressof @indirect : !llvm.ptr
  llvm.call @apply(%self) : (!llvm.ptr {llvm.nonnull}) -> ()
  llvm.return
}
func.func private @sines(%x: f64) -> f64 {
  %y = math.sin %x : f64
  %z = func.call @sines(%y) : (f64) -> f64
  %w = arith.mulf %x, %z : f64
  return %w : f64
}
func.func @gradient(%x: f64) -> f64 {
  %dx = enzyme.autodiff @sines(%x, %x) {activity = [#enzyme<activity enzyme_active>],
      ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64, f64) -> f64
  return %dx : f64
}
func.func @counts(%m: memref<?xi64>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = memref.dim %m, %c0 : memref<?xi64>
  scf.parallel (%i) = (%c0) to (%n) step (%c1) {
    %depth = memref.load %m[%i] : memref<?xi64>
    %count = func.call @count(%depth) : (i64) -> i64
    memref.store %count, %m[%i] : memref<?xi64>
  }
  return
}"""
EXHAUSTED = r"<string>:\d+:\d+: error: the recursion through this call exhausts the stack"


@pytest.fixture(scope="module")
def dividing():
    return enzyme_mlir.compile(DIVIDING)


@pytest.fixture(scope="module")
def recursive():
    return enzyme_mlir.compile(RECURSIVE)


@pytest.mark.parametrize(("name", "type_"), DIVISIONS)
def test_division_by_zero(dividing, name, type_):
    function, line = dividing[f"{name} {type_}"], DIVISIONS.index((name, type_)) + 1
    shape = {"i": (), "t": (70,), "v": (2, 2)}[type_[0]]
    dtype = function._signature.arguments[0].element
    six, three = np.full(shape, 6, dtype), np.full(shape, 3, dtype)
    faulty = three.copy()
    faulty.flat[-1] = 0
    with pytest.raises(Error, match=rf"<string>:{line}:\d+: error: integer division by zero"):
        function(six, faulty)
    assert np.all(function(six, three) == (0 if "rem" in name else 2))


@pytest.mark.parametrize("name", SIGNED)
def test_the_least_integer_by_minus_one(dividing, name):
    function = dividing[f"{name} i32"]
    with pytest.raises(Error, match="integer division of -2147483648 by -1 overflows"):
        function(-(2**31), -1)
    assert function(1 - 2**31, -1) == (0 if "rem" in name else 2**31 - 1)


def test_divisions_within_other_ops():
    program = enzyme_mlir.compile("""
    func.func @power(%a: i32, %b: i32) -> i32 { %c = math.ipowi %a, %b : i32 return %c : i32 }
    func.func @modulo(%a: index, %b: index) -> index {
      %c = affine.apply affine_map<(a)[b] -> (a mod b)>(%a)[%b]
      return %c : index
    }""")
    assert (program["power"](2, 3), program["modulo"](7, 4)) == (8, 3)
    for name, arguments in [("power", (0, -1)), ("modulo", (7, 0))]:
        with pytest.raises(Error, match="integer division by zero"):
            program[name](*arguments)


@pytest.mark.parametrize(
    ("name", "arguments"), [("count", [-1]), ("endless", []), ("indirect", []), ("gradient", [1.0])]
)
def test_a_runaway_recursion(recursive, name, arguments):
    with pytest.raises(Error, match=EXHAUSTED):
        recursive[name](*arguments)
    assert recursive["count"](50_000) == 50_000


def test_a_thread_with_a_small_stack(recursive):
    count, usual = recursive["count"], threading.stack_size(128 << 10)
    try:
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(count, 500).result() == 500
            with pytest.raises(Error, match=EXHAUSTED):
                thread.submit(count, 50_000).result()
    finally:
        threading.stack_size(usual)


def test_a_runaway_recursion_in_a_parallel_loop(recursive):
    depths = np.full(300_000, 3)
    depths[-1] = -1
    with pytest.raises(Error, match=EXHAUSTED):
        recursive["counts"](depths)
