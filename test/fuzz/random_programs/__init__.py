"""Seeded random programs, each with an evaluation in Python that owes nothing to MLIR."""

import random
from dataclasses import dataclass

import numpy as np

import enzyme_mlir
from random_programs import calls, carries, control, memory, scalars, tensors
from random_programs.writer import DYNAMIC, FIXED, FLOAT, INDEX, STRIDED, Unsuitable, Writer

SIZE = 10
"""About the most statements that a program has."""
_NUDGE, _MAX_GAIN = 1e-7, 100


@dataclass
class Case:
    """A function `@f`, and a point at which it is smooth and well conditioned."""

    text: str
    args: list
    expected: list
    """Its results, and then its arguments after the call."""
    options: dict
    """For `check_derivatives`."""

    def __str__(self):
        return f"// arguments: {self.args}\n// options: {self.options}\n{self.text}"

    def check(self):
        args = _copied(self.args)
        results = enzyme_mlir.compile(self.text)["f"](*args)
        results = results if isinstance(results, tuple) else [results]
        for got, wanted in zip([*results, *args], self.expected, strict=True):
            np.testing.assert_allclose(
                got, wanted, rtol=0, atol=1e-10, err_msg="the primal is wrong"
            )
        try:
            enzyme_mlir.check_derivatives(self.text, "f", *self.args, **self.options)
        except enzyme_mlir.Error as error:
            # The one refusal that is due: a derivative may pass through const buffers that overlap.
            held = [id(self.args[position]) for position in self.options["const"]]
            if len(set(held)) == len(held) or "both must be enzyme_dup" not in error.message:
                raise
            enzyme_mlir.check_derivatives(
                self.text, "f", *self.args, **self.options | {"const": []}
            )


def generate(seed, size=SIZE):
    rng = random.Random(seed)
    while True:
        text, body = _program(rng, size)
        for _ in range(5):
            args = _arguments(rng, body.arguments)
            try:
                expected = _evaluate_stably(rng, body, args)
            except Unsuitable:
                continue
            return Case(text, args, expected, _options(rng, args, seed))


def _program(rng, size):
    statements = [*scalars.STATEMENTS, *control.STATEMENTS, *calls.STATEMENTS]
    types = [FLOAT] * rng.randint(1, 2) + [INDEX] * rng.randint(1, 2)
    has_memory, has_tensors = rng.random() < 0.8, rng.random() < 0.3
    statements += [*memory.STATEMENTS, tensors.ON_BUFFERS] * has_memory
    statements += tensors.STATEMENTS * has_tensors
    w = Writer(rng, statements, rng.randint(min(3, size), size))
    types += rng.choices([FIXED, DYNAMIC, STRIDED], [3, 3, 1], k=rng.randint(0, 2) * has_memory)
    types += [w.tensor] * has_tensors
    parameters = [w.value(type_) for type_ in types]
    with w.inside(parameters, function=True) as body:
        w.offer(*parameters)
        if has_memory and w.chance(0.08):
            memory.add_scratch(w)
        while w.has_budget():
            w.statements(1, 1)
        body.yields = carries.leaving(w, [x for x in parameters if x.type in (FLOAT, w.tensor)])
    return "\n".join([*w.symbols, calls.function_text("@f", body)]) + "\n", body


def _arguments(rng, parameters):
    def numbers(count):
        return np.array(
            [round(rng.choice([-1, 1]) * rng.uniform(0.3, 0.9), 4) for _ in range(count)]
        )

    args = []
    for position, parameter in enumerate(parameters):
        if parameter.type in (INDEX, FLOAT):
            args.append(rng.randint(0, 4) if parameter.type == INDEX else float(numbers(1)[0]))
        elif not parameter.is_buffer:
            args.append(numbers(3))
        elif parameter.type == parameters[position - 1].type and rng.random() < 0.2:
            args.append(args[-1])
        else:
            args.append(numbers(4 if parameter.type == FIXED else rng.randint(1, 5)))
    return args


def _copied(args, change=lambda x: x):
    """Copy the arrays, and one that is passed twice only once."""
    copies = {id(x): change(np.copy(x) if np.ndim(x) else x) for x in args if type(x) is not int}
    return [copies.get(id(x), x) for x in args]


def _evaluate_stably(rng, body, args):
    def evaluate(point):
        return [*body.run({}, point), *point]

    def nudge(x):
        return x + _NUDGE * np.reshape([rng.uniform(-1, 1) for _ in range(np.size(x))], np.shape(x))

    outputs, nudged = evaluate(_copied(args)), evaluate(_copied(args, nudge))
    change = max(np.max(np.abs(a - b)) for a, b in zip(outputs, nudged, strict=True))
    assert not np.isnan(change), "the generator has used memory that is freed or was never written"
    if change > _NUDGE * _MAX_GAIN:
        raise Unsuitable
    return outputs


def _options(rng, args, seed):
    held = {id(x) for x in args[1:] if not isinstance(x, int) and rng.random() < 0.2}
    const = [position for position, x in enumerate(args) if id(x) in held]
    if rng.random() < 0.1:
        return {"const": const, "seed": seed, "order": 2, "width": rng.choice([1, 1, 2])}
    return {"const": const, "seed": seed, "width": rng.choice([2, 2, 6])}
