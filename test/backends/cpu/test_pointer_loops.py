"""Accesses through pointers are checked before a counted loop, and fail just where a run would."""

import operator
import random
from typing import NamedTuple

import numpy as np
import pytest
from llvm_effort import unoptimised

import enzyme_mlir
from enzyme_mlir import Error
from enzyme_mlir.backends.cpu.llvm.control_flow import ControlFlow
from enzyme_mlir.backends.cpu.llvm.provenance import Provenance
from enzyme_mlir.ir import walk

SIZE, BASE = 40, 15
PREDICATES = "ne slt sle sgt sge ult ule ugt uge".split()
SWAPPED = str.maketrans("lg", "gl")
NEGATED = {"ne": "eq", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


def signed(number, bits):
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


class Loop(NamedTuple):
    """Adds 1 to `x[BASE + scale * i + shift]`, while `i` goes from `start` towards `bound`."""

    bits: int
    predicate: str
    step: int
    tests_first: bool
    is_swapped: bool
    is_negated: bool
    walks: bool
    """Whether a pointer steps along, in place of an index."""

    @staticmethod
    def chosen(rng):
        predicate = rng.choice([*PREDICATES, "ne"])
        step = rng.choice([1, 1, 2, 3, 4]) * (-1 if "g" in predicate else 1)
        step *= rng.choice([1, -1] if predicate == "ne" else [1] * 7 + [-1])
        flags = (rng.random() < 0.5 for _ in range(4))
        return Loop(rng.choice([8, 32, 32, 64, 64, 64]), predicate, step, *flags)

    def text(self, name):
        t, predicate = f"i{self.bits}", self.predicate
        sides = ["%i" if self.tests_first else "%next", "%bound"]
        if self.is_swapped:
            sides, predicate = sides[::-1], predicate.translate(SWAPPED)
        if self.is_negated:
            predicate = predicate[:-2] + NEGATED[predicate[-2:]]
        back = f"^head(%next, %then : {t}, !p)"
        targets = ["^body" if self.tests_first else back, "^done"][:: -1 if self.is_negated else 1]
        test = f"""%test = llvm.icmp "{predicate}" {", ".join(sides)} : {t}
          llvm.cond_br %test, {", ".join(targets)}"""
        return f"""llvm.func @{name}(%x: !p, %start: {t}, %bound: {t}, %scale: {t}, %shift: {t}) {{
          %step = llvm.mlir.constant({self.step} : {t}) : {t}
          %one = llvm.mlir.constant(1.0 : f64) : f64
          %base = llvm.getelementptr %x[{BASE}] : (!p) -> !p, f64
          llvm.br ^head(%start, %base : {t}, !p)
        ^head(%i: {t}, %now: !p):
          {test if self.tests_first else "llvm.br ^body"}
        ^body:
          %scaled = llvm.mul %i, %scale : {t}
          %index = llvm.add %scaled, %shift : {t}
          %at = llvm.getelementptr inbounds {"%now[%shift]" if self.walks else "%base[%index]"}
              : (!p, {t}) -> !p, f64
          %old = llvm.load %at : !p -> f64
          %new = llvm.fadd %old, %one : f64
          llvm.store %new, %at : f64, !p
          %next = llvm.add %i, %step : {t}
          %then = llvm.getelementptr %now[%scale] : (!p, {t}) -> !p, f64
          {f"llvm.br {back}" if self.tests_first else test}
        ^done:
          llvm.return
        }}"""

    def run(self, i, bound, scale, shift):
        """Return the array, or None if an access leaves it. `scale` must move the address."""
        view = (lambda x: x % (1 << self.bits)) if self.predicate[0] == "u" else int
        holds, x = getattr(operator, self.predicate[-2:]), np.zeros(SIZE)
        for iteration in range(300):
            if (iteration or self.tests_first) and not holds(view(i), view(bound)):
                return x
            index = (
                iteration * scale + shift if self.walks else signed(i * scale + shift, self.bits)
            )
            if BASE + index not in range(SIZE):
                return None
            x[BASE + index] += 1
            i = signed(i + self.step, self.bits)
        raise AssertionError


def test_random_loops_fail_exactly_where_a_run_does():
    rng = random.Random(0)
    loops, outcomes = [Loop.chosen(rng) for _ in range(60)], []
    # A variable makes all the functions share one engine.
    text = "!p = !llvm.ptr\nllvm.mlir.global @state(0 : i64) : i64\n"
    with unoptimised():
        program = enzyme_mlir.compile(text + "".join(x.text(f"f{k}") for k, x in enumerate(loops)))
        for k, loop in enumerate(loops):
            for _ in range(60):
                top, scale = 1 << loop.bits - 1, rng.choice([1, 1, -1, 2, -3])
                start = rng.choice([0, 0, 0, top]) + rng.randint(-6, 6)
                bound = start + rng.randint(-3, 27) * (1 if loop.step > 0 else -1)
                shift = rng.randint(-17, 26) - (0 if loop.walks else start * scale)
                arguments = [signed(x, loop.bits) for x in (start, bound, scale, shift)]
                expected, memory = loop.run(*arguments), np.zeros(SIZE + 2)
                outcomes.append(expected is None)
                if expected is None:
                    with pytest.raises(Error, match="is out of bounds"):
                        program[f"f{k}"](memory[1:-1], *arguments)
                else:
                    program[f"f{k}"](memory[1:-1], *arguments)
                    assert (memory[1:-1] == expected).all(), (loop, arguments)
                assert memory[0] == memory[-1] == 0
    assert 0.2 < np.mean(outcomes) < 0.8


STENCIL = """!p = !llvm.ptr
llvm.func @f(%x: !p, %y: !p, %rows: i64, %width: i64) {
  %zero = llvm.mlir.constant(0 : i64) : i64
  %one = llvm.mlir.constant(1 : i64) : i64
  llvm.br ^row(%one : i64)
^row(%i: i64):
  %row = llvm.mul %i, %width : i64
  %has_columns = llvm.icmp "sgt" %width, %zero : i64
  llvm.cond_br %has_columns, ^column(%zero : i64), ^next_row
^column(%j: i64):
  %here = llvm.add %row, %j : i64
  %above = llvm.sub %here, %width : i64
  %a_at = llvm.getelementptr %x[%here] : (!p, i64) -> !p, f64
  %b_at = llvm.getelementptr %x[%above] : (!p, i64) -> !p, f64
  %y_at = llvm.getelementptr %y[%here] : (!p, i64) -> !p, f64
  %a = llvm.load %a_at : !p -> f64
  %b = llvm.load %b_at : !p -> f64
  %product = llvm.fmul %a, %b : f64
  llvm.store %product, %y_at : f64, !p
  %next_j = llvm.add %j, %one : i64
  %ends_row = llvm.icmp "eq" %next_j, %width : i64
  llvm.cond_br %ends_row, ^next_row, ^column(%next_j : i64)
^next_row:
  %next_i = llvm.add %i, %one : i64
  %ends = llvm.icmp "eq" %next_i, %rows : i64
  llvm.cond_br %ends, ^done, ^row(%next_i : i64)
^done:
  llvm.return
}"""

DUP, CONST = (f"#enzyme<activity enzyme_{x}>" for x in ("dup", "const"))
TANGENT = f"""func.func @main(%x: !p, %dx: !p, %y: !p, %dy: !p, %rows: i64, %width: i64) {{
  enzyme.fwddiff @f(%x, %dx, %y, %dy, %rows, %width)
      {{activity = [{DUP}, {DUP}, {CONST}, {CONST}], ret_activity = []}}
      : (!p, !p, !p, !p, i64, i64) -> ()
  return
}}"""


def test_no_check_is_left_in_the_inner_loop_of_a_stencil_or_its_tangent(monkeypatch):
    checked, bounds = [], Provenance.bounds

    def spy(self, pointer):
        block = walk.block_of(pointer)
        loop = ControlFlow(block.owner.operation).repeating(block)
        checked.append(loop is not None and len(loop.blocks) <= 2)
        return bounds(self, pointer)

    monkeypatch.setattr(Provenance, "bounds", spy)
    program = enzyme_mlir.compile(STENCIL + TANGENT)
    assert len(checked) >= 9
    assert not any(checked)
    x, dx, y, dy = np.ones((4, 12))
    program["main"](x, dx, y, dy, 3, 4)
    assert dy.tolist() == [1] * 4 + [2] * 8
    with pytest.raises(Error, match="is out of bounds"):
        program["f"](x, y, 3, 5)


@pytest.mark.parametrize("skip", ["^next", "^done"])
def test_an_access_that_a_branch_guards(skip):
    function = enzyme_mlir.compile(f"""llvm.func @f(%x: !llvm.ptr, %size: i64, %n: i64) {{
      %zero = llvm.mlir.constant(0 : i64) : i64
      %one = llvm.mlir.constant(1 : i64) : i64
      llvm.br ^head(%zero : i64)
    ^head(%i: i64):
      %fits = llvm.icmp "slt" %i, %size : i64
      llvm.cond_br %fits, ^body, {skip}
    ^body:
      %at = llvm.getelementptr %x[%i] : (!llvm.ptr, i64) -> !llvm.ptr, i64
      llvm.store %i, %at : i64, !llvm.ptr
      llvm.br ^next
    ^next:
      %next = llvm.add %i, %one : i64
      %more = llvm.icmp "slt" %next, %n : i64
      llvm.cond_br %more, ^head(%next : i64), ^done
    ^done:
      llvm.return
    }}""")["f"]
    function(x := np.zeros(3, np.int64), 3, 9)
    assert x.tolist() == [0, 1, 2]
    with pytest.raises(Error, match="out of bounds"):
        function(x, 4, 9)
