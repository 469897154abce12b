"""Stack memory with a scope: it is freed with its iteration, and not before its last use."""

import numpy as np
import pytest
from asking import ask, caller, program
from llvm_effort import unoptimised

import enzyme_mlir
from enzyme_mlir.ir import walk
from enzyme_mlir.passes.manager import run_pipeline

ITERATIONS = 40_000
"""With 64 elements for each, enough to overflow a stack of 8 MiB."""


def function(body, element):
    return program(f"""!row = memref<?x{element}>
    func.func @f(%x: f64, %n: index, %iterations: index) -> f64 {{
      {body}
    }}""")


def scoped(body):
    """Return a `while` loop whose iterations each add what `body` computes as %term."""
    return f"""
    %last:2 = scf.while (%k = %c0, %sum = %f0) : (index, f64) -> (index, f64) {{
      %again = arith.cmpi ult, %k, %iterations : index
      scf.condition(%again) %k, %sum : index, f64
    }} do {{
    ^bb0(%k: index, %sum: f64):
      %added = memref.alloca_scope -> f64 {{
        %i = arith.remui %k, %c2 : index
        {body}
        memref.alloca_scope.return %term : f64
      }}
      %next = arith.addf %sum, %added : f64
      %k1 = arith.addi %k, %c1 : index
      scf.yield %k1, %next : index, f64
    }}
    return %last#1 : f64"""


def square_in(buffer, type_="memref<?xf64>"):
    return f"""
    linalg.fill ins(%x : f64) outs({buffer} : {type_})
    %a = memref.load {buffer}[%i] : {type_}
    %term = arith.mulf %a, %a : f64"""


SUMS_OF_SQUARES = {
    "static": scoped("%t = memref.alloca() : memref<64xf64>" + square_in("%t", "memref<64xf64>")),
    "stored": "%slot = memref.alloca() : memref<memref<?xf64>>"
    + scoped(f"""
      %own = memref.alloca(%n) : memref<?xf64>
      memref.store %own, %slot[] : memref<memref<?xf64>>
      %t = memref.load %slot[] : memref<memref<?xf64>>
      {square_in("%t")}"""),
    "carried": scoped(f"""
      %unused = memref.alloca(%n) : memref<?xf64>
      %end:2 = scf.while (%j = %c0, %old = %unused) : (index, !row) -> (index, !row) {{
        %more = arith.cmpi ule, %j, %i : index
        scf.condition(%more) %j, %old : index, memref<?xf64>
      }} do {{
      ^bb0(%j: index, %old: memref<?xf64>):
        %count = memref.alloca(%n) : memref<?xindex>
        %j1 = arith.addi %j, %c1 : index
        memref.store %j1, %count[%i] : memref<?xindex>
        %j2 = memref.load %count[%i] : memref<?xindex>
        scf.yield %j2, %old : index, memref<?xf64>
      }}
      {square_in("%end#1")}"""),
    "parallel": f"""
    %total = scf.parallel (%k) = (%c0) to (%iterations) step (%c1) init (%f0) -> f64 {{
      %added = memref.alloca_scope -> f64 {{
        %i = arith.remui %k, %c2 : index
        %t = memref.alloca(%n) : memref<?xf64>
        {square_in("%t")}
        memref.alloca_scope.return %term : f64
      }}
      scf.reduce(%added : f64) {{
      ^bb0(%p: f64, %q: f64):
        %r = arith.addf %p, %q : f64
        scf.reduce.return %r : f64
      }}
    }}
    return %total : f64""",
}


def piles_up(alloca):
    """MLIR's lowering frees an alloca only at the end of a function or an `alloca_scope`."""
    for op in walk.ancestors(alloca):
        if op.name == "memref.alloca_scope" or op.name.endswith(("for", "while", "parallel")):
            return op.name != "memref.alloca_scope"
    return False


@pytest.mark.parametrize("name", SUMS_OF_SQUARES)
def test_expansion_leaves_no_alloca_to_pile_up(name):
    body = SUMS_OF_SQUARES[name]
    source = ask(
        function(body, "f64"), "fwddiff", "dup const const", "dupnoneed", 3, name="forward"
    )
    source = ask(source, "autodiff", "active const const", "activenoneed", name="reverse")
    module = enzyme_mlir.parse(source)
    run_pipeline(module.operation, ["enzyme-expand"])
    assert not any(map(piles_up, walk.named(module.operation, "memref.alloca")))
    with unoptimised():
        compiled = enzyme_mlir.compile(module)
        assert compiled["f"](1.5, 64, ITERATIONS) == 2.25 * ITERATIONS
        assert compiled["forward"](1.5, [1, 2, 4], 64, ITERATIONS).tolist() == [
            3 * ITERATIONS * x for x in (1, 2, 4)
        ]
        assert compiled["reverse"](1.5, 64, ITERATIONS, 1.0) == 3 * ITERATIONS


def test_buffers_that_an_inner_loop_carries_are_freed_with_the_outer_iteration():
    body = scoped("""
      %first = memref.alloca(%n) : memref<?xindex>
      %end:2 = scf.while (%j = %c0, %old = %first) : (index, !row) -> (index, !row) {
        %more = arith.cmpi ule, %j, %i : index
        scf.condition(%more) %j, %old : index, !row
      } do {
      ^bb0(%j: index, %old: !row):
        %new = memref.alloca(%n) : !row
        %j1 = arith.addi %j, %c1 : index
        memref.store %j1, %new[%i] : !row
        scf.yield %j1, %new : index, !row
      }
      %count = memref.load %end#1[%i] : !row
      %whole = arith.index_cast %count : index to i64
      %factor = arith.sitofp %whole : i64 to f64
      %term = arith.mulf %factor, %x : f64""")
    source = ask(function(body, "index"), "fwddiff", "dup const const", "dupnoneed")
    module = enzyme_mlir.parse(source)
    run_pipeline(module.operation, ["enzyme-expand"])
    assert len(walk.named(module.operation, "memref.alloca_scope")) == 2
    assert enzyme_mlir.compile(module)["main"](1.0, 1.0, 64, ITERATIONS) == 1.5 * ITERATIONS


BLOCKS = """
!ptr = !llvm.ptr
// Fills n elements with x, and returns the square of one.
llvm.func @use(%t: !ptr, %n: i64, %x: f64) -> f64 attributes {no_inline} {
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  scf.for %i = %c0 to %n step %c1 : i64 {
    %at = llvm.getelementptr %t[%i] : (!ptr, i64) -> !ptr, f64
    llvm.store %x, %at : f64, !ptr
  }
  %a = llvm.load %t : !ptr -> f64
  %aa = llvm.fmul %a, %a : f64
  llvm.return %aa : f64
}

// The array is freed on each of two paths, and one then uses the stack for another.
llvm.func @branch(%x: f64, %n: i64, %iterations: i64) -> f64 {
  %saved = llvm.intr.stacksave : !ptr
  %t = llvm.alloca %n x f64 : (i64) -> !ptr
  %y = llvm.call @use(%t, %n, %x) : (!ptr, i64, f64) -> f64
  %is_short = llvm.icmp "slt" %iterations, %n : i64
  llvm.cond_br %is_short, ^short, ^long
^short:
  llvm.intr.stackrestore %saved : !ptr
  llvm.return %x : f64
^long:
  llvm.intr.stackrestore %saved : !ptr
  %u = llvm.alloca %n x f64 : (i64) -> !ptr
  %count = llvm.sitofp %iterations : i64 to f64
  %squared = llvm.call @use(%u, %n, %count) : (!ptr, i64, f64) -> f64
  %scaled = llvm.fmul %y, %squared : f64
  %z = llvm.fdiv %scaled, %count : f64
  llvm.return %z : f64
}

// One saved point serves every iteration, each of which has a block of its own inside.
llvm.func @loop(%x: f64, %n: i64, %iterations: i64) -> f64 {
  %c0 = llvm.mlir.constant(0 : i64) : i64
  %c1 = llvm.mlir.constant(1 : i64) : i64
  %zero = llvm.mlir.constant(0.0 : f64) : f64
  %outer = llvm.intr.stacksave : !ptr
  llvm.br ^body(%c0, %zero : i64, f64)
^body(%k: i64, %sum: f64):
  %t = llvm.alloca %n x f64 : (i64) -> !ptr
  llvm.intr.lifetime.start %t : !ptr
  %y = llvm.call @use(%t, %n, %x) : (!ptr, i64, f64) -> f64
  %inner = llvm.intr.stacksave : !ptr
  %u = llvm.alloca %n x f64 : (i64) -> !ptr
  %unused = llvm.call @use(%u, %n, %y) : (!ptr, i64, f64) -> f64
  %b = llvm.load %u : !ptr -> f64
  llvm.intr.stackrestore %inner : !ptr
  llvm.intr.lifetime.end %t : !ptr
  llvm.intr.stackrestore %outer : !ptr
  %next = llvm.fadd %sum, %b : f64
  %k1 = llvm.add %k, %c1 : i64
  %again = llvm.icmp "slt" %k1, %iterations : i64
  llvm.cond_br %again, ^body(%k1, %next : i64, f64), ^leave
^leave:
  llvm.return %next : f64
}
"""


@pytest.mark.parametrize("name", ["branch", "loop"])
def test_block_scoped_arrays(name):
    def request(op, first, result, operands):
        kinds = [f"#enzyme<activity enzyme_{x}>" for x in (first, "const", "const", result)]
        attributes = f"activity = [{', '.join(kinds[:3])}], ret_activity = [{kinds[3]}]"
        return caller(op, op, name, attributes, operands.split(), ["f64"])

    source = BLOCKS + request("fwddiff", "dup", "dupnoneed", "f64 f64 i64 i64")
    source += request("autodiff", "active", "activenoneed", "f64 i64 i64 f64")
    compiled = enzyme_mlir.compile(source)
    found = [
        compiled[name](1.5, 64, ITERATIONS),
        compiled["fwddiff"](1.5, 1.0, 64, ITERATIONS),
        compiled["autodiff"](1.5, 64, ITERATIONS, 1.0),
    ]
    np.testing.assert_allclose(found, np.array([2.25, 3, 3]) * ITERATIONS)


def test_a_scope_frees_what_llvm_allocates():
    body = scoped("""
      %count = arith.index_cast %n : index to i64
      %t = llvm.alloca %count x f64 : (i64) -> !llvm.ptr
      %term = llvm.call @use(%t, %count, %x) : (!llvm.ptr, i64, f64) -> f64""")
    source = ask(function(body, "f64"), "fwddiff", "dup const const", "dup")
    compiled = enzyme_mlir.compile(BLOCKS + source)
    assert compiled["f"](1.5, 64, ITERATIONS) == 2.25 * ITERATIONS
    assert compiled["main"](1.5, 1.0, 64, ITERATIONS) == (2.25 * ITERATIONS, 3 * ITERATIONS)
