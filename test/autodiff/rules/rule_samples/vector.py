import re

import numpy as np

from rule_samples import Sample

ROW = np.array([0.9, -1.1, 0.7, 0.4])
OTHER = np.array([0.3, 1.4, -0.6, -0.2])
MATRIX = np.array([[0.9, -1.1, 0.7, 0.35], [0.5, 1.05, -0.8, 1.3]])
LINE = np.array([0.9, -1.1, 0.7, 0.5, 1.05, -0.8])
VALUES = {"f64": 0.8, "vector<4xf64>": ROW, "vector<2xf64>": OTHER[:2], "vector<2x4xf64>": MATRIX}
VALUES |= {"index": 1, "memref<?xf64>": LINE, "memref<2x4xf64>": MATRIX, "tensor<2x4xf64>": MATRIX}
MASK = "%k = arith.constant dense<[true, false, true, true]> : vector<4xi1>\n"
OFFSETS = "%o = arith.constant dense<[3, 90, 0, 3]> : vector<4xi32>\n"


def sample(rules, parameters, lines, result, **options):
    """Return a sample of `lines`, which define `%y`. `<4>` is short for `vector<4xf64>`."""
    end = f"return %y : {result}" if result else "return"
    text = f"({parameters}) -> ({result}) {{\n{lines}\n{end}\n}}"
    text = re.sub(r"(?<!\w)<(\d(x\d)*)>", r"vector<\1xf64>", text)
    kinds = re.findall(r": ([^,)]+)", text.partition("->")[0])
    args = [np.array(VALUES[x]) * (1 if x == "index" else 1 + i / 3) for i, x in enumerate(kinds)]
    names = " ".join(re.sub(r"\w+$", r"vector.\g<0>", rule) for rule in rules.split())
    return Sample(names, text, *args, **{"order": 1, **options})


def move(op, parameters, operands, result):
    return sample(op, parameters, f"%y = vector.{op} {operands}", result)


def expanded(op, parameters, lines, result, **options):
    return sample(f"expansion:{op}", parameters, lines, result, **options)


def contraction(maps, iterators, kind):
    spelt = ", ".join(f"affine_map<(i, j) -> ({x})>" for x in maps)
    kinds = ", ".join(f'"{x}"' for x in iterators.split())
    return f"{{indexing_maps = [{spelt}], iterator_types = [{kinds}], kind = #vector.kind<{kind}>}}"


MOVES = [
    move("broadcast", "%a: f64", "%a : f64 to <2x4>", "<2x4>"),
    move("broadcast", "%a: <4>", "%a : <4> to <3x4>", "<3x4>"),
    move("extract", "%a: <2x4>, %i: index", "%a[1, %i] : f64 from <2x4>", "f64"),
    move("extract", "%a: <2x4>", "%a[1] : <4> from <2x4>", "<4>"),
    move("insert", "%a: f64, %b: <4>, %i: index", "%a, %b[%i] : f64 into <4>", "<4>"),
    move("insert", "%a: <4>, %b: <2x4>", "%a, %b[0] : <4> into <2x4>", "<2x4>"),
    move("from_elements", "%a: f64, %b: f64", "%a, %b, %a, %a : <2x2>", "<2x2>"),
    move("shape_cast", "%a: <2x4>", "%a : <2x4> to <4x2>", "<4x2>"),
    move("transpose", "%a: <2x4>", "%a, [1, 0] : <2x4> to <4x2>", "<4x2>"),
    move("shuffle", "%a: <4>, %b: <2>", "%a, %b [5, 0, 3, 0, 5] : <4>, <2>", "<5>"),
    move("interleave", "%a: <4>, %b: <4>", "%a, %b : <4> -> <8>", "<8>"),
    move(
        "extract_strided_slice",
        "%a: <2x4>",
        "%a {offsets = [0, 1], sizes = [2, 2], strides = [1, 1]} : <2x4> to <2x2>",
        "<2x2>",
    ),
    move(
        "insert_strided_slice",
        "%a: <2>, %b: <2x4>",
        "%a, %b {offsets = [1, 1], strides = [1]} : <2> into <2x4>",
        "<2x4>",
    ),
    sample(
        "to_elements",
        "%a: <4>",
        "%e:4 = vector.to_elements %a : <4>\n%y = arith.mulf %e#0, %e#2 : f64",
        "f64",
        order=2,
    ),
    sample(
        "deinterleave",
        "%a: <4>",
        "%e, %o = vector.deinterleave %a : <4> -> <2>\n%y = arith.divf %e, %o : <2>",
        "<2>",
        order=2,
    ),
]

COMPUTATIONS = [
    sample(
        "forward:reduction reverse:reduction batch:reduction",
        "%a: <4>, %s: f64",
        "%y = vector.reduction <add>, %a, %s : <4> into f64",
        "f64",
        order=2,
    ),
    *(
        expanded("reduction", "%a: <4>", f"%y = vector.reduction <{x}>, %a : <4> into f64", "f64")
        for x in ("mul", "maximumf", "minimumf", "maxnumf", "minnumf")
    ),
    expanded("fma", "%a: <4>, %b: <4>", "%y = vector.fma %a, %b, %a : <4>", "<4>"),
    *(
        expanded(
            "multi_reduction",
            f"%a: <2x4>, %s: {result}",
            f"%y = vector.multi_reduction <{kind}>, %a, %s [{axes}] : <2x4> to {result}",
            result,
        )
        for kind, axes, result in (
            ("mul", "0", "<4>"),
            ("maxnumf", "1", "<2>"),
            ("add", "0, 1", "f64"),
        )
    ),
    expanded(
        "outerproduct",
        "%a: <2>, %b: <4>, %s: <2x4>",
        "%y = vector.outerproduct %a, %b, %s : <2>, <4>",
        "<2x4>",
    ),
    expanded(
        "outerproduct", "%a: <2>, %b: f64", "%y = vector.outerproduct %a, %b : <2>, f64", "<2>"
    ),
    expanded(
        "contract",
        "%a: <2x4>, %b: <2>, %s: <4>",
        f"""%y = vector.contract {contraction(["j, i", "j", "i"], "parallel reduction", "add")}
          %a, %b, %s : <2x4>, <2> into <4>""",
        "<4>",
        order=2,
    ),
    expanded(
        "contract",
        "%a: <2x4>, %b: <2x4>, %s: f64",
        f"""%y = vector.contract {contraction(["i, j", "i, j", ""], "reduction reduction", "add")}
          %a, %b, %s : <2x4>, <2x4> into f64""",
        "f64",
    ),
    *(
        expanded(
            "scan",
            "%a: <2x4>, %s: <2>",
            f"""%y, %last = vector.scan <mul>, %a, %s
              {{inclusive = {inclusive}, reduction_dim = 1}} : <2x4>, <2>""",
            "<2x4>",
        )
        for inclusive in ("true", "false")
    ),
    expanded(
        "mask",
        "%a: <4>",
        MASK
        + "%y = vector.mask %k { vector.reduction <mul>, %a : <4> into f64 } : vector<4xi1> -> f64",
        "f64",
    ),
]

IN_MEMORY = "%m: memref<?xf64>, %i: index, %a: <4>"
MASKED = "memref<?xf64>, vector<4xi1>, <4>"
INDEXED = "memref<?xf64>, vector<4xi32>, vector<4xi1>, <4>"
TURNED = "{permutation_map = affine_map<(i, j) -> (j, i)>}"

ACCESSES = [
    sample(
        "expansion:load expansion:store",
        IN_MEMORY,
        """%y = vector.load %m[%i] : memref<?xf64>, <4>
        %p = arith.mulf %y, %a : <4>
        %j = arith.addi %i, %i : index
        vector.store %p, %m[%j] : memref<?xf64>, <4>""",
        "<4>",
        order=2,
    ),
    *(
        sample(
            f"expansion:{load} expansion:{store}",
            IN_MEMORY,
            f"""{MASK}{OFFSETS}%y = vector.{load} %m[%i]{offsets}, %k, %a : {kinds} into <4>
            %p = arith.mulf %y, %a : <4>
            vector.{store} %m[%i]{offsets}, %k, %p : {kinds}""",
            "<4>",
        )
        for load, store, offsets, kinds in (
            ("maskedload", "maskedstore", "", MASKED),
            ("expandload", "compressstore", "", MASKED),
            ("gather", "scatter", "[%o]", INDEXED),
        )
    ),
    sample(
        "expansion:transfer_read expansion:transfer_write",
        "%m: memref<2x4xf64>, %i: index, %s: f64",
        f"""%y = vector.transfer_read %m[%i, %i], %s {TURNED} : memref<2x4xf64>, <2x2>
        %p = arith.mulf %y, %y : <2x2>
        vector.transfer_write %p, %m[%i, %i] : <2x2>, memref<2x4xf64>""",
        "<2x2>",
    ),
    sample(
        "expansion:transfer_read expansion:transfer_write",
        "%t: tensor<2x4xf64>, %i: index, %s: f64",
        f"""{MASK}%v = vector.transfer_read %t[%i, %i], %s, %k : tensor<2x4xf64>, <4>
        %p = arith.mulf %v, %v : <4>
        %c0 = arith.constant 0 : index
        %y = vector.transfer_write %p, %t[%c0, %i], %k : <4>, tensor<2x4xf64>""",
        "tensor<2x4xf64>",
    ),
    Sample(
        "expansion:vector.type_cast",
        """(%x: vector<2x2xf64>, %i: index) -> vector<2x2xf64> {
          %c0 = arith.constant 0 : index
          %whole = memref.alloca() : memref<vector<2x2xf64>>
          memref.store %x, %whole[] : memref<vector<2x2xf64>>
          %rows = vector.type_cast %whole : memref<vector<2x2xf64>> to memref<2xvector<2xf64>>
          %row = memref.load %rows[%i] : memref<2xvector<2xf64>>
          %squares = arith.mulf %row, %row : vector<2xf64>
          memref.store %squares, %rows[%c0] : memref<2xvector<2xf64>>
          %y = memref.load %whole[] : memref<vector<2x2xf64>>
          return %y : vector<2x2xf64>
        }""",
        *([[0.9, -1.1], [0.7, 0.4]], 1),
        order=1,
    ),
]

SAMPLES = MOVES + COMPUTATIONS + ACCESSES
