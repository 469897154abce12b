import numpy as np

from rule_samples import Sample

ROW = np.array([0.9, -1.1, 0.7])
MATRIX = np.array([[0.9, -1.1, 0.7], [0.5, 1.05, -0.8]])
PAIR = np.array([0.6, 1.2])
RULES = "forward:linalg.generic reverse:linalg.generic batch:linalg.generic"


def reduction(rules, combiner):
    text = f"""(%m: tensor<2x3xf64>, %init: tensor<2xf64>) -> tensor<2xf64> {{
      %r = linalg.reduce {{ arith.{combiner} }}
        ins(%m : tensor<2x3xf64>) outs(%init : tensor<2xf64>) dimensions = [1]
      %y = arith.mulf %r, %r : tensor<2xf64>
      return %y : tensor<2xf64>
    }}"""
    return Sample(rules, text, MATRIX, PAIR)


SAMPLES = [
    Sample(
        "linalg.generic",
        """(%m: memref<2x3xf64>, %v: memref<3xf64>, %out: memref<2xf64>) {
          linalg.matvec ins(%m, %v : memref<2x3xf64>, memref<3xf64>) outs(%out : memref<2xf64>)
          return
        }""",
        *(MATRIX, ROW, PAIR),
    ),
    Sample(
        RULES,
        """(%v: tensor<3xf64>, %w: tensor<2xf64>, %out: tensor<2xf64>) -> tensor<2xf64> {
          %y = linalg.conv_1d ins(%v, %w : tensor<3xf64>, tensor<2xf64>)
            outs(%out : tensor<2xf64>) -> tensor<2xf64>
          return %y : tensor<2xf64>
        }""",
        *(ROW, PAIR, -PAIR),
    ),
    reduction(RULES, "maximumf"),
    reduction("before_reverse:linalg.generic", "mulf"),
    Sample(
        "linalg.softmax",
        """(%m: tensor<2x3xf64>) -> tensor<2x3xf64> {
          %y = linalg.softmax dimension(1) ins(%m : tensor<2x3xf64>)
            outs(%m : tensor<2x3xf64>) -> tensor<2x3xf64>
          return %y : tensor<2x3xf64>
        }""",
        MATRIX,
    ),
    Sample(
        "linalg.pack linalg.unpack",
        """(%x: tensor<3x5xf64>, %pad: f64) -> (tensor<2x2x3x2xf64>, tensor<3x5xf64>) {
          %tiles = tensor.empty() : tensor<2x2x3x2xf64>
          %p = linalg.pack %x padding_value(%pad : f64) outer_dims_perm = [1, 0]
              inner_dims_pos = [1, 0] inner_tiles = [3, 2] into %tiles
              : tensor<3x5xf64> -> tensor<2x2x3x2xf64>
          %squares = arith.mulf %p, %p : tensor<2x2x3x2xf64>
          %u = linalg.unpack %squares inner_dims_pos = [1, 0] inner_tiles = [3, 2] into %x
              : tensor<2x2x3x2xf64> -> tensor<3x5xf64>
          return %p, %u : tensor<2x2x3x2xf64>, tensor<3x5xf64>
        }""",
        *(np.linspace(0.4, 1.1, 15).reshape(3, 5), 0.3),
        order=1,
        bare=True,
    ),
]
