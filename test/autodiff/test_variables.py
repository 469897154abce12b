"""Scalars that a front end keeps in allocas are differentiated as SSA values."""

import numpy as np
import pytest
from asking import ask, program, reverse

import enzyme_mlir

SLOTS = "%s = memref.alloca() : memref<f64> %t = memref.alloca() : memref<1xf64>"
STEP = """
    %old = memref.load %s[] : memref<f64>
    %sine = math.sin %old : f64
    memref.store %sine, %t[%c0] : memref<1xf64>
    %again = memref.load %t[%c0] : memref<1xf64>
    %new = math.fma %again, %x, %old : f64
    memref.store %new, %s[] : memref<f64>"""
IS_ODD = "%bit = arith.andi %i, %c1 : index %odd = arith.cmpi eq, %bit, %c1 : index"
FLOWS = {
    # The control flow around the step, and how often that runs if %n is 5.
    "for": (f"scf.for %i = %c0 to %n step %c1 {{ {STEP} }}", 5),
    "no iteration": (f"scf.for %i = %n to %n step %c1 {{ {STEP} }}", 0),
    "triangle": (
        f"scf.for %i = %c0 to %n step %c1 {{ scf.for %j = %c0 to %i step %c1 {{ {STEP} }} }}",
        10,
    ),
    "if": (f"scf.for %i = %c0 to %n step %c1 {{ {IS_ODD} scf.if %odd {{ {STEP} }} }}", 2),
    "else": (
        f"scf.for %i = %c0 to %n step %c1 {{ {IS_ODD} scf.if %odd {{}} else {{ {STEP} }} }}",
        3,
    ),
    "while": (
        f"""%k = memref.alloca() : memref<index>
        memref.store %c0, %k[] : memref<index>
        scf.while : () -> () {{
          %i = memref.load %k[] : memref<index>
          %next = arith.addi %i, %c1 : index
          memref.store %next, %k[] : memref<index>
          %more = arith.cmpi slt, %i, %n : index
          scf.condition(%more)
        }} do {{ {STEP} scf.yield }}""",
        5,
    ),
    "checkpoints": (
        f"scf.for %i = %c0 to %n step %c1 {{ {STEP} }} {{enzyme.checkpoint_period = 2}}",
        5,
    ),
    "an address that is stored": (
        f"""%holder = memref.alloca() : memref<memref<f64>>
        memref.store %s, %holder[] : memref<memref<f64>>
        %alias = memref.load %holder[] : memref<memref<f64>>
        {STEP.replace("%new, %s[]", "%new, %alias[]")}""",
        1,
    ),
}


@pytest.mark.parametrize("name", FLOWS)
def test_a_variable_in_control_flow(name):
    flow, count = FLOWS[name]
    source = f"""func.func @f(%x: f64, %n: index) -> f64 {{
      {SLOTS}
      memref.store %x, %s[] : memref<f64>
      {flow}
      %r = memref.load %s[] : memref<f64>
      return %r : f64
    }}"""
    wanted = x = 0.7 + 1e-30j
    for _ in range(count):
        wanted += np.sin(wanted) * x
    found = reverse(program(source), "active const", "active")(0.7, 5, 1.0)
    np.testing.assert_allclose(found, [wanted.real, wanted.imag * 1e30], rtol=1e-13)


def test_a_temporary_is_recomputed():
    source = """func.func @f(%a: memref<?xf64>, %b: memref<?xf64>, %n: index) {
      %t = memref.alloca() : memref<f64>
      scf.for %i = %c0 to %n step %c1 {
        scf.for %j = %c0 to %i step %c1 {
          %x = memref.load %a[%j] : memref<?xf64>
          memref.store %x, %t[] : memref<f64>
          %y = memref.load %t[] : memref<f64>
          %square = arith.mulf %y, %y : f64
          memref.store %square, %b[%i] : memref<?xf64>
        }
      }
      return
    }"""
    asked = ask(program(source), "autodiff", "dup dup const")
    assert "taped" not in enzyme_mlir.compile(asked).text("remarks")
