"""Scenarios for `test_interrupts.py`, which runs them in a process that it can give up on."""

import ctypes
import os
import signal
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import enzyme_mlir

FOR_EVER = 2**62
CONSTANTS = """
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  %half = arith.constant 0.5 : f64
  %one = arith.constant 1.0 : f64"""
BODIES = {
    "innermost": """
      %r = scf.for %i = %c0 to %n step %c1 iter_args(%x = %half) -> f64 {
        %y = math.fma %x, %half, %one : f64
        scf.yield %y : f64
      }""",
    "while": """
      %k, %r = scf.while (%i = %c0, %x = %half) : (index, f64) -> (index, f64) {
        %go = arith.cmpi ne, %i, %n : index
        scf.condition(%go) %i, %x : index, f64
      } do {
      ^bb0(%i: index, %x: f64):
        %j = arith.addi %i, %c1 : index
        %y = math.cos %x : f64
        scf.yield %j, %y : index, f64
      }""",
    "branches": """
      cf.br ^again(%c0, %half : index, f64)
    ^again(%i: index, %x: f64):
      %j = arith.addi %i, %c1 : index
      %r = math.fma %x, %half, %one : f64
      %go = arith.cmpi ult, %j, %n : index
      cf.cond_br %go, ^again(%j, %r : index, f64), ^done
    ^done:""",
    "recursion": "%r = call @tree(%n, %half) : (index, f64) -> f64",
    "indirect": """
      %first = func.constant @innermost : (index) -> f64
      %second = func.constant @branches : (index) -> f64
      %is_few = arith.cmpi ult, %n, %c8 : index
      %chosen = arith.select %is_few, %first, %second : (index) -> f64
      %r = func.call_indirect %chosen(%n) : (index) -> f64""",
    "allocating": """
      %size = arith.constant 40000000 : index
      %r = scf.for %i = %c0 to %n step %c1 iter_args(%x = %half) -> f64 {
        %a = memref.alloc(%size) : memref<?xf64>
        %y = func.call @through(%a, %x) : (memref<?xf64>, f64) -> f64
        memref.dealloc %a : memref<?xf64>
        scf.yield %y : f64
      }""",
    "foreign": """
      %pause = arith.constant 30000 : i32
      %r = scf.for %i = %c0 to %n step %c1 iter_args(%x = %half) -> f64 {
        %status = func.call @usleep(%pause) : (i32) -> i32
        %cut_short = arith.sitofp %status : i32 to f64
        %y = arith.addf %x, %cut_short : f64
        scf.yield %y : f64
      }""",
    # The caller of a parallel loop takes the first piece, and a worker the last.
    **{
        name: f"""
      %count = arith.constant 4096 : index
      %r = scf.parallel (%i) = (%c0) to (%count) step (%c1) init (%half) -> f64 {{
        %edge = arith.constant {edge} : index
        %is_long = arith.cmpi uge, %i, %edge : index
        %usual = arith.constant 2000 : index
        %iterations = arith.select %is_long, %n, %usual : index
        %y = func.call @while(%iterations) : (index) -> f64
        scf.reduce(%y : f64) {{
        ^bb0(%a: f64, %b: f64):
          %s = arith.maximumf %a, %b : f64
          scf.reduce.return %s : f64
        }}
      }}"""
        for name, edge in [("all_threads", 0), ("one_worker", 4095)]
    },
}
HELPERS = f"""
func.func private @usleep(i32) -> i32
func.func private @through(%a: memref<?xf64>, %x: f64) -> f64 attributes {{no_inline}} {{{CONSTANTS}
  %i = memref.dim %a, %c0 : memref<?xf64>
  %last = arith.subi %i, %c1 : index
  memref.store %x, %a[%last] : memref<?xf64>
  %y = memref.load %a[%c0] : memref<?xf64>
  return %x : f64
}}
func.func private @tree(%n: index, %x: f64) -> f64 {{{CONSTANTS}
  %is_leaf = arith.cmpi eq, %n, %c0 : index
  %r = scf.if %is_leaf -> f64 {{
    %y = math.fma %x, %half, %one : f64
    scf.yield %y : f64
  }} else {{
    %m = arith.shrui %n, %c1 : index
    %y = func.call @tree(%m, %x) : (index, f64) -> f64
    %z = func.call @tree(%m, %y) : (index, f64) -> f64
    scf.yield %z : f64
  }}
  return %r : f64
}}
func.func @hold(%size: index, %n: index) -> memref<?xf64> {{{CONSTANTS}
  %a = memref.alloc(%size) : memref<?xf64>
  %x = call @through(%a, %one) : (memref<?xf64>, f64) -> f64
  %y = call @innermost(%n) : (index) -> f64
  memref.store %y, %a[%c0] : memref<?xf64>
  return %a : memref<?xf64>
}}"""
PROGRAM = enzyme_mlir.compile(
    HELPERS
    + "".join(
        f"func.func @{name}(%n: index) -> f64 {{{CONSTANTS}{body}\n return %r : f64 }}\n"
        for name, body in BODIES.items()
    )
)


@contextmanager
def ctrl_c(handler=signal.default_int_handler, after=0.05):
    signal.signal(signal.SIGINT, handler)
    timer = threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    yield
    timer.join()


def every_kind_of_loop_stops():
    for name in BODIES:
        before = PROGRAM[name](3)
        with ctrl_c(), pytest.raises(KeyboardInterrupt):
            PROGRAM[name](FOR_EVER)
        assert PROGRAM[name](3) == before, name


def a_handler_that_does_not_raise_lets_the_call_go_on():
    for name in ("innermost", "all_threads"):
        seen, f = [], PROGRAM[name]

        def handler(*_, seen=seen, f=f):
            seen.append(f(3))
            if len(seen) == 2:
                raise SystemExit(7)
            threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()

        with ctrl_c(handler), pytest.raises(SystemExit):
            f(FOR_EVER)
        assert seen == [f(3)] * 2


def an_ignored_signal_changes_nothing():
    with ctrl_c(signal.SIG_IGN):
        assert PROGRAM["foreign"](10) == 0.5


def other_threads_go_on():
    found = []
    other = threading.Thread(target=lambda: found.append(PROGRAM["foreign"](20)))
    other.start()
    with ctrl_c(), pytest.raises(KeyboardInterrupt):
        PROGRAM["innermost"](FOR_EVER)
    other.join()
    assert found == [0.5]


def a_native_call_goes_on():
    entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(PROGRAM["foreign"]._code.address)
    frame = (ctypes.c_int64 * 2)(15, 0)
    with ctrl_c(), pytest.raises(KeyboardInterrupt):
        entry(frame)
    assert frame[1], "it has stored no result"


def memory_is_freed():
    def mapped():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[0]) * os.sysconf("SC_PAGESIZE")

    assert PROGRAM["hold"](1, 100) == np.array([2.0])
    before = mapped() if sys.platform == "linux" else None
    with ctrl_c(), pytest.raises(KeyboardInterrupt):
        PROGRAM["hold"](2**27, FOR_EVER)
    assert before is None or mapped() - before < 2**29


def a_forked_child_can_be_interrupted():
    if not (child := os.fork()):
        signal.alarm(60)
        with ctrl_c(), pytest.raises(KeyboardInterrupt):
            PROGRAM["all_threads"](FOR_EVER)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    for name in BODIES:
        PROGRAM[name](1)
    for scenario in (
        every_kind_of_loop_stops,
        a_handler_that_does_not_raise_lets_the_call_go_on,
        an_ignored_signal_changes_nothing,
        other_threads_go_on,
        a_native_call_goes_on,
        memory_is_freed,
        a_forked_child_can_be_interrupted,
    ):
        print(scenario.__name__, flush=True)
        scenario()
