"""Contractions give what their plain loops give: to the bit, unless flags allow more."""

import json
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
from llvm_effort import own_remarks_only, unoptimised

import enzyme_mlir
from enzyme_mlir.codegen.contractions import tile_plan
from enzyme_mlir.codegen.parallel import work
from enzyme_mlir.ir import remarks
from enzyme_mlir.passes import targets

BODIES = {
    "product": ("t = mulf a b; r = addf z t", lambda a, b: a * b, np.add),
    "scaled": ("s = mulf k a; t = mulf s b; r = subf z t", lambda a, b: 1.5 * a * b, np.subtract),
    "two": (
        "s = mulf a k; t = mulf s b; u = mulf c d; v = addf t u; r = addf v z",
        lambda a, b, c, d: a * 1.5 * b + c * d,
        np.add,
    ),
    "least": ("t = addf a b; r = minimumf z t", lambda a, b: a + b, np.minimum),
}


@dataclass(frozen=True)
class Case:
    """The operands' indices, the output's last. Loops nest in alphabetical order."""

    indices: str
    body: str = "product"
    is_relaxed: bool = False
    element: str = "f64"
    static: tuple[int, ...] = ()
    has_unit_stride: bool = True
    repeats: int = 1

    @property
    def operands(self):
        return [x.split(",") for x in self.indices.split()]

    @property
    def loops(self):
        return sorted(set(re.findall("[a-z]", self.indices)))

    def places(self, counts):
        ivs = dict(zip(self.loops, np.indices(counts).reshape(len(counts), -1), strict=True))
        return [tuple(eval(x, {}, ivs) for x in axes) for axes in self.operands]

    def shapes(self, counts):
        ivs = {loop: count - 1 for loop, count in zip(self.loops, counts, strict=True)}
        return [
            [max(eval(re.sub("-.", "", x), {}, ivs) + 1, 0) for x in axes] for axes in self.operands
        ]

    def text(self, name):
        kinds, t, loops = [], self.element, ", ".join(self.loops)
        for shape in self.shapes(self.static or [1] * len(self.loops)):
            extents = "".join(f"{n}x" if self.static else "?x" for n in shape)
            strides = "?, " * (len(shape) - 1) + "?1"[self.has_unit_stride]
            kinds.append(f"memref<{extents}{t}, strided<[{strides}], offset: ?>>")
        maps = ", ".join(f"affine_map<({loops}) -> ({', '.join(x)})>" for x in self.operands)
        roles = ["parallel" if x in self.operands[-1] else "reduction" for x in self.loops]
        names = [*"abcd"[: len(kinds) - 1], "z"]
        flags = "fastmath<reassoc,nsz,contract>" * self.is_relaxed
        line = rf"%\1 = arith.\2 %\3, %\4 {flags} : {t}\n"
        return f"""func.func @{name}({", ".join(map("%m{}: {}".format, names, kinds))}) {{
          %k = arith.constant 1.5 : {t}
          affine.for %repeat = 0 to {self.repeats} {{
          linalg.generic {{indexing_maps = [{maps}], iterator_types = {json.dumps(roles)}}}
              ins({", ".join(f"%m{x}" for x in names[:-1])} : {", ".join(kinds[:-1])})
              outs(%mz : {kinds[-1]}) {{
          ^bb0({", ".join(f"%{x}: {t}" for x in names)}):
            {re.sub(r"(.) = ([a-z]+) (.) (.);?", line, BODIES[self.body][0])}
            linalg.yield %r : {t}
          }} }}
          return
        }}"""

    def check(self, function, counts, infinite=False):
        """Each operand lies inside a larger array, which must stay as it is."""
        rng, step = np.random.default_rng(0), 2 - self.has_unit_stride
        shapes, dtype = self.shapes(counts), f"float{self.element[1:]}"
        wholes = [rng.normal(size=[step * n + 2 for n in x]).astype(dtype) for x in shapes]
        if self.is_relaxed:  # Such numbers add up exactly in any order.
            wholes = [np.round(4 * x) + 0.5 for x in wholes]
        wanted = [x.copy() for x in wholes]
        given, (*inputs, output) = (
            [x[(slice(1, -1, step),) * x.ndim] for x in arrays] for arrays in (wholes, wanted)
        )
        if infinite:
            given[1].flat[0] = inputs[1].flat[0] = np.inf
        *places, home = self.places(counts)
        _, term, combine = BODIES[self.body]
        terms = term(*(x[at] for x, at in zip(inputs, places, strict=True)))
        for _ in range(self.repeats):
            combine.at(output, home, terms)
        function(*given)
        np.testing.assert_array_equal(wholes[-1], wanted[-1], err_msg=f"{self} {counts}")


CASES = [
    Case("i,k k,j i,j"),
    Case("k,i j,k j,i", "scaled", element="f32"),
    Case("k,i k,j i,j", "scaled", is_relaxed=True),
    Case("i,k j,k i,k j,k i,j", "two", repeats=2),
    Case("i,k k,j i,j", "least", has_unit_stride=False),
    Case("b,i,k,l l,j,k b,i,j", static=(2, 11, 37, 13, 3)),
    Case("i,k,l k,j i,j,l", static=(7, 19, 23, 8)),
    Case("i,k k i", repeats=2),
    Case("k,i k i"),
    Case("i,k k i", "least", element="f32"),
    Case("i+p,j*2+q p,q i,j"),
    Case("i+p,j+q i,j p,q", is_relaxed=True),
    Case("i,j p,q i+p,j*2-q+4", is_relaxed=True),
    Case("i,k p,j,k i*4+p*6,j", "scaled", is_relaxed=True),
    Case("k,i j,k,p j,i*3+p", is_relaxed=True, element="f32", static=(70, 9, 12, 2)),
    Case("i,k p,k,j i+p,j", is_relaxed=True, static=(4, 9, 60, 3)),
    Case("i,k p i"),
]


@pytest.mark.parametrize(
    ("cases", "bits", "registers", "effort"),
    [(CASES, 512, 32, unoptimised), (CASES[::3], 256, 16, own_remarks_only)],
    ids=["wide", "narrow"],
)
def test_contractions(cases, bits, registers, effort, monkeypatch):
    """Blocks are made small, so that these sizes have several."""
    sizes = {"vector_bits": bits, "registers": registers, "second_level_bytes": 1 << 13}
    target = replace(targets.host(), **sizes)
    monkeypatch.setattr(targets, "host", lambda: target)
    monkeypatch.setattr(tile_plan, "_DEPTH", 20)
    monkeypatch.setattr(work, "MIN_WORK", 1 << 12)
    monkeypatch.setattr(work, "CHUNK_WORK", 1 << 10)
    with effort():
        with remarks.collecting() as made:
            program = enzyme_mlir.compile("\n".join(x.text(f"f{k}") for k, x in enumerate(cases)))
        assert sum("tiled: " in x.message for x in made) == len(cases)
        rng = np.random.default_rng(1)
        for k, case in enumerate(cases):
            limits = [5 if x in "pq" else 75 for x in case.loops]
            counts = [rng.integers(1, limits) for _ in range(6)]
            counts += [
                *(1 + 2 * (1 - np.eye(len(limits), dtype=int))),
                *(3 - 3 * np.eye(len(limits), dtype=int)),
            ]
            for each in [case.static] if case.static else counts:
                case.check(program[f"f{k}"], list(map(int, each)))
            if "+" in case.indices.split()[-1]:
                case.check(program[f"f{k}"], case.static or [n - 1 for n in limits], infinite=True)


def test_a_strided_convolution_and_empty_operands():
    x, w, y = "tensor<?x?x?xf64>", "tensor<3x?x?xf64>", "tensor<?x?x?xf64>"
    program = enzyme_mlir.compile(f"""func.func @f(%x: {x}, %w: {w}, %y: {y}) -> {y} {{
      %r = linalg.conv_1d_nwc_wcf {{strides = dense<2> : vector<1xi64>}}
          ins(%x, %w : {x}, {w}) outs(%y : {y}) -> {y}
      return %r : {y}
    }}""")
    assert "x double>" in program.text("llvm")
    rng = np.random.default_rng(0)
    for channels, features in [(4, 5), (0, 5), (4, 0)]:
        image, kernel = rng.normal(size=(2, 19, channels)), rng.normal(size=(3, channels, features))
        wanted = 1 + sum(image[:, k : k + 17 : 2] @ kernel[k] for k in range(3))
        np.testing.assert_allclose(program["f"](image, kernel, np.ones((2, 9, features))), wanted)
