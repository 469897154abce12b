"""What lies behind a pointer is found across calls and copies, or the derivative is refused."""

import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir import Error

ACTIVE, DUP = (f"#enzyme<activity enzyme_{name}>" for name in ("active", "dup"))
LIBRARY = """
!p = !llvm.ptr
!pair = !llvm.struct<(f32, f64)>
llvm.func @malloc(i64) -> !p
llvm.func @copy(%to: !p, %from: !p) attributes {no_inline} {
  "llvm.intr.memcpy.inline"(%to, %from) <{len = 16 : i64, isVolatile = false}> : (!p, !p) -> ()
  llvm.return
}
llvm.func @single(%at: !p) -> f64 attributes {no_inline} {
  %narrow = llvm.load %at : !p -> f32
  %wide = llvm.fpext %narrow : f32 to f64
  llvm.return %wide : f64
}"""


def slope(body, mode):
    """Return the derivative at 3 of a function that has the buffers %a, %b and %c."""
    op, activity = {"forward": ("fwddiff", DUP), "reverse": ("autodiff", ACTIVE)}[mode]
    buffers = "".join(f"%{x} = llvm.call @malloc(%size) : (i64) -> !p\n" for x in "abc")
    return enzyme_mlir.compile(f"""{LIBRARY}
    llvm.func @f(%x: f64, %i: i64) -> f64 {{
      %size = llvm.mlir.constant(16 : i64) : i64
      {buffers} {body}
      llvm.return %y : f64
    }}
    func.func @slope(%x: f64, %i: i64, %one: f64) -> f64 {{
      %y, %d = enzyme.{op} @f({"%x, %one, %i" if mode == "forward" else "%x, %i, %one"})
          {{activity = [{activity}, #enzyme<activity enzyme_const>], ret_activity = [{activity}]}}
          : ({"f64, f64, i64" if mode == "forward" else "f64, i64, f64"}) -> (f64, f64)
      return %d : f64
    }}""")["slope"](3.0, 0, 1.0)


CLASHES = {
    "the high half, in a callee": """llvm.store %x, %a : f64, !p
      %high = llvm.getelementptr %a[4] : (!p) -> !p, i8
      %y = llvm.call @single(%high) : (!p) -> f64""",
    "an array of two types": """%wide = llvm.getelementptr %a[%i] : (!p, i64) -> !p, f64
      %narrow = llvm.getelementptr %a[%i] : (!p, i64) -> !p, f32
      llvm.store %x, %wide : f64, !p
      %y = llvm.call @single(%narrow) : (!p) -> f64""",
    "through a copy": """llvm.store %x, %a : f64, !p
      llvm.call @copy(%b, %a) : (!p, !p) -> ()
      %y = llvm.call @single(%b) : (!p) -> f64""",
    "through a stored pointer": """llvm.store %x, %a : f64, !p
      llvm.store %a, %b : !p, !p
      %again = llvm.load %b : !p -> !p
      %y = llvm.call @single(%again) : (!p) -> f64""",
    "a pointer and then a float": """llvm.store %a, %b : !p, !p
      llvm.store %x, %b : f64, !p
      %y = llvm.load %b : !p -> f64""",
}


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("name", CLASHES)
def test_a_place_of_two_types_is_refused(name, mode):
    with pytest.raises(Error, match=r"<string>:\d+:\d+: error: .* its memory is used as"):
        slope(CLASHES[name], mode)


def test_members_of_two_types():
    body = """%second = llvm.getelementptr %a[0, 1] : (!p) -> !p, !pair
      %narrow = llvm.fptrunc %x : f64 to f32
      llvm.store %narrow, %a : f32, !p
      llvm.store %x, %second : f64, !p
      %u = llvm.call @single(%a) : (!p) -> f64
      %v = llvm.load %second : !p -> f64
      %y = llvm.fmul %u, %v : f64"""
    assert slope(body, "reverse") == 6


def test_a_callee_copies_what_only_its_caller_gives_a_type():
    body = """llvm.store %x, %a : f64, !p
      llvm.call @copy(%b, %a) : (!p, !p) -> ()
      %u = llvm.load %a : !p -> f64
      %v = llvm.load %b : !p -> f64
      %y = llvm.fmul %u, %v : f64"""
    assert slope(body, "reverse") == 6


def test_a_callee_copies_a_pointer():
    body = """llvm.store %c, %a : !p, !p
      llvm.call @copy(%b, %a) : (!p, !p) -> ()
      %same = llvm.load %b : !p -> !p
      %square = llvm.fmul %x, %x : f64
      llvm.store %square, %same : f64, !p
      %y = llvm.load %c : !p -> f64"""
    assert slope(body, "forward") == 6
    with pytest.raises(Error, match=r"cannot tell what .* copies: .* used as !llvm\.ptr"):
        slope(body, "reverse")


@pytest.mark.parametrize("unit", ["[8] : (!p) -> !p, i8", "[1] : (!p) -> !p, f64"])
def test_bytes_that_only_pass_through(unit):
    source = f"""{LIBRARY}
    llvm.func @f(%to: !p, %from: !p) {{
      llvm.call @copy(%to, %from) : (!p, !p) -> ()
      %last = llvm.getelementptr %to{unit}
      %zero = llvm.mlir.zero : f64
      llvm.store %zero, %last : f64, !p
      llvm.return
    }}
    func.func @pull(%to: !p, %seed: !p, %from: !p, %sum: !p) {{
      enzyme.autodiff @f(%to, %seed, %from, %sum) {{activity = [{DUP}, {DUP}], ret_activity = []}}
          : (!p, !p, !p, !p) -> ()
      return
    }}"""
    if unit.endswith("i8"):
        with pytest.raises(Error, match="only some of its memory is used as f64"):
            enzyme_mlir.compile(source)
        return
    to, seed, from_, total = np.ones((4, 2))
    enzyme_mlir.compile(source)["pull"](to, seed, from_, total)
    assert total.tolist() == [2, 1]
