"""Small programs that make each rule fire. Every module here lists its own in `SAMPLES`."""

import pkgutil
from importlib import import_module

WIDTH = 7
"""No dimension of a sample may equal this, so that a wrong axis cannot pass."""


class Sample:
    """A function `@f`, and arguments at which it is smooth.

    `rules` names ops, separated by spaces. Every rule of each must fire on an op of this sample;
    `reverse:memref.load` asks that of one table alone. `text` is a module, or just the part of
    `@f` that follows its name. `@f` runs three times, on numbers that shrink by up to 3% and on
    the buffers as it left them.

    `const`, `order` and `width` are as for `check_derivatives`. Only a sample with `lane_by_lane`
    may need the batch fallback. A `bare` one runs just once, outside any loop or callee.
    """

    def __init__(
        self, rules, text, *args, const=(), order=2, width=WIDTH, lane_by_lane=False, bare=False
    ):
        self.rules = rules.split()
        self.text = f"func.func @f{text.lstrip()}" if text.lstrip().startswith("(") else text
        self.args = args
        self.const = const
        self.order = order
        self.width = width
        self.lane_by_lane = lane_by_lane
        self.bare = bare


def one_op(name, type_, *args, result=None, **options):
    """Return a sample of `%y = name %x0, %x1, … : type_`."""
    operands = [f"%x{i}" for i in range(len(args))]
    parameters = ", ".join(f"{operand}: {type_}" for operand in operands)
    text = f"""({parameters}) -> {result or type_} {{
      %y = {name} {", ".join(operands)} : {type_}
      return %y : {result or type_}
    }}"""
    return Sample(name, text, *args, **options)


def variants(dialect, points):
    """Return each op on f64, and at first order on the other floats and on tensors.

    What a loop or a callee does with those types does not depend on the op, so one op in five
    shows it.
    """
    samples = []
    for number, (op, point) in enumerate(points.items()):
        name, rows = f"{dialect}.{op}", [[x, 0.95 * x, 1.05 * x] for x in point]
        options = {"order": 1, "bare": number % 5 != 2}
        samples.append(one_op(name, "f64", *point))
        samples += [one_op(name, type_, *point, **options) for type_ in ("f32", "f16", "bf16")]
        samples.append(one_op(name, "tensor<3xf64>", *rows, **options))
    return samples


def by_module():
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return {name: import_module(f"{__name__}.{name}").SAMPLES for name in names}
