"""A reverse request on a long function without loops, to time the compilers themselves."""

import random

CASE = "straight-line"
SIZES = {"tiny": 100, "small": 10_000, "large": 100_000}

_UNARY = ("math.sin", "math.cos", "math.exp")
_BINARY = ("arith.addf", "arith.mulf", "arith.subf")


def source(ops: int) -> str:
    """Each op takes the value before it, so all are live, and perhaps one of the last twenty."""
    rng, lines = random.Random(0), []
    for i in range(1, ops + 1):
        name = rng.choice(_UNARY + 3 * _BINARY)
        other = f", %v{rng.randrange(max(i - 20, 0), i)}" if name in _BINARY else ""
        lines.append(f"  %v{i} = {name} %v{i - 1}{other} : f64\n")
    return f"""func.func private @f(%v0: f64) -> f64 {{
{"".join(lines)}  return %v{ops} : f64
}}

func.func @gradient(%x: f64, %seed: f64) -> f64 {{
  %dx = enzyme.autodiff @f(%x, %seed) <{{
    activity = [#enzyme.activity<enzyme_active>],
    ret_activity = [#enzyme.activity<enzyme_activenoneed>]
  }}> : (f64, f64) -> f64
  return %dx : f64
}}
"""


def require_expanded(text: str) -> None:
    if "enzyme." in text or "@diffef" not in text:
        raise ValueError("the request was not expanded to stock ops")
