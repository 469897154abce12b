import numpy as np

from rule_samples import Sample

ROW = np.array([0.9, -1.1, 0.7])
MATRIX = np.array([[0.9, -1.1, 0.7], [0.5, 1.05, -0.8]])
PLACES = np.array([[2], [0]])


def squared(rules, parameters, lines, type_, *args, **options):
    """Return a sample that squares `%t`, so that its second derivative is not zero."""
    text = f"""({parameters}) -> {type_} {{
      {lines}
      %y = arith.mulf %t, %t : {type_}
      return %y : {type_}
    }}"""
    return Sample(rules, text, *args, **options)


SAMPLES = [
    squared(
        "tensor.extract tensor.insert",
        "%m: tensor<2x3xf64>, %i: index, %j: index",
        """%x = tensor.extract %m[%i, %j] : tensor<2x3xf64>
           %s = math.sin %x : f64
           %t = tensor.insert %s into %m[%j, %i] : tensor<2x3xf64>""",
        *("tensor<2x3xf64>", MATRIX, 1, 0),
    ),
    squared(
        "tensor.extract_slice tensor.insert_slice",
        "%m: tensor<2x3xf64>, %i: index",
        """%ends = tensor.extract_slice %m[%i, 0] [1, 2] [1, 2] : tensor<2x3xf64> to tensor<2xf64>
           %s = math.sin %ends : tensor<2xf64>
           %t = tensor.insert_slice %s into %m[0, %i] [2, 1] [1, 1]
             : tensor<2xf64> into tensor<2x3xf64>""",
        *("tensor<2x3xf64>", MATRIX, 1),
    ),
    squared(
        "tensor.splat",
        "%x: f64",
        "%t = tensor.splat %x : tensor<2x3xf64>",
        *("tensor<2x3xf64>", 0.8),
    ),
    squared(
        "tensor.from_elements",
        "%x: f64, %c: f64, %z: f64",
        "%t = tensor.from_elements %x, %c, %z, %x, %z, %z : tensor<2x3xf64>",
        *("tensor<2x3xf64>", 0.8, 1.2, -0.6),
        const=[1],
    ),
    Sample(
        "tensor.cast",
        """(%v: tensor<?xf64>) -> tensor<3xf64> {
          %t = tensor.cast %v : tensor<?xf64> to tensor<3xf64>
          return %t : tensor<3xf64>
        }""",
        ROW,
        order=1,
    ),
    Sample(
        "tensor.dim",
        """(%m: tensor<?x?xf64>, %axis: index) -> index {
          %n = tensor.dim %m, %axis : tensor<?x?xf64>
          return %n : index
        }""",
        *(MATRIX, 1),
    ),
    squared(
        "tensor.collapse_shape",
        "%m: tensor<2x3xf64>",
        "%t = tensor.collapse_shape %m [[0, 1]] : tensor<2x3xf64> into tensor<6xf64>",
        *("tensor<6xf64>", MATRIX),
    ),
    squared(
        "tensor.expand_shape",
        "%v: tensor<6xf64>",
        """%t = tensor.expand_shape %v [[0, 1]] output_shape [3, 2]
             : tensor<6xf64> into tensor<3x2xf64>""",
        *("tensor<3x2xf64>", MATRIX.ravel()),
    ),
    squared(
        "tensor.reshape",
        "%m: tensor<2x3xf64>, %sizes: tensor<2xi64>",
        "%t = tensor.reshape %m(%sizes) : (tensor<2x3xf64>, tensor<2xi64>) -> tensor<3x2xf64>",
        *("tensor<3x2xf64>", MATRIX, np.array([3, 2])),
    ),
    squared(
        "tensor.concat",
        "%a: tensor<2x2xf64>, %b: tensor<2x1xf64>",
        """%t = tensor.concat dim(1) %a, %b, %a
             : (tensor<2x2xf64>, tensor<2x1xf64>, tensor<2x2xf64>) -> tensor<2x5xf64>""",
        *("tensor<2x5xf64>", MATRIX[:, :2].copy(), MATRIX[:, 2:].copy()),
    ),
    squared(
        "tensor.pad",
        "%m: tensor<2x3xf64>, %x: f64",
        """%t = tensor.pad %m low[1, 1] high[0, 2] {
           ^bb0(%i: index, %j: index):
             tensor.yield %x : f64
           } : tensor<2x3xf64> to tensor<3x6xf64>""",
        *("tensor<3x6xf64>", MATRIX, 0.8),
    ),
    squared(
        "tensor.generate",
        "%v: tensor<3xf64>, %x: f64",
        """%t = tensor.generate {
           ^bb0(%i: index, %j: index):
             %a = tensor.extract %v[%j] : tensor<3xf64>
             %b = tensor.extract %v[%i] : tensor<3xf64>
             %c = math.fma %a, %x, %b : f64
             tensor.yield %c : f64
           } : tensor<2x3xf64>""",
        *("tensor<2x3xf64>", ROW, 0.8),
    ),
    squared(
        "tensor.gather",
        "%m: tensor<2x3xf64>, %at: tensor<3x1xindex>",
        """%t = tensor.gather %m[%at] gather_dims([1])
             : (tensor<2x3xf64>, tensor<3x1xindex>) -> tensor<3x2xf64>""",
        *("tensor<3x2xf64>", MATRIX, np.array([[2], [0], [2]])),
    ),
    squared(
        "tensor.scatter",
        "%new: tensor<2x1xf64>, %v: tensor<3xf64>, %at: tensor<2x1xi64>",
        """%t = tensor.scatter %new into %v[%at] scatter_dims([0]) unique
             : (tensor<2x1xf64>, tensor<3xf64>, tensor<2x1xi64>) -> tensor<3xf64>""",
        *("tensor<3xf64>", MATRIX[:, :1].copy(), ROW, PLACES),
    ),
]
