"""Tensors of three numbers, and `linalg` on those and on buffers."""

import numpy as np

from random_programs import memory, scalars
from random_programs.scalars import apply
from random_programs.writer import FLOAT, Statement, names

_TRIPLE = "tensor<3xf64>"


def _cast(w, t, type_):
    if t.type == type_:
        return t
    return w.op(type_, f"tensor.cast {t} : {t.type} to {type_}", lambda a: a, t)


def _new(w):
    elements = [scalars.number(w) for _ in range(3)]
    text = f"tensor.from_elements {names(elements)} : {_TRIPLE}"
    return _cast(w, w.op(_TRIPLE, text, lambda *x: np.array(x), *elements), w.tensor)


def tensor(w):
    found = w.available(w.tensor)
    return w.choose(found) if found and w.chance(0.9) else _new(w)


def extract(w, t):
    i = scalars.small(w, 3)
    return w.op(FLOAT, f"tensor.extract {t}[{i}] : {t.type}", lambda a, k: float(a[k]), t, i)


def _insert(w):
    def inserted(array, i, x):
        array = array.copy()
        array[i] = x
        return array

    t, i, x = tensor(w), scalars.small(w, 3), scalars.number(w)
    w.offer(w.op(t.type, f"tensor.insert {x} into {t}[{i}] : {t.type}", inserted, t, i, x))


def _elementwise(w):
    a, b = tensor(w), tensor(w)
    name, compute = w.random.choice([("mulf", np.multiply), ("addf", np.add)])
    both = w.op(a.type, f"arith.{name} {a}, {b} : {a.type}", compute, a, b)
    w.offer(w.op(a.type, f"math.sin {both} : {a.type}", np.sin, both))


def _slices(w):
    def moved(target, part, start):
        target = target.copy()
        target[start : start + 2] = part
        return target

    a, b, i, j = tensor(w), tensor(w), scalars.small(w, 2), scalars.small(w, 2)
    text = f"tensor.extract_slice {a}[{i}] [2] [1] : {a.type} to tensor<2xf64>"
    part = w.op("tensor<2xf64>", text, lambda x, k: x[k : k + 2], a, i)
    text = f"tensor.insert_slice {part} into {b}[{j}] [2] [1] : {part.type} into {b.type}"
    w.offer(w.op(b.type, text, moved, b, part, j))


def _generic(w, maps, iterators, inputs, output, combine):
    """Return the text of a `linalg.generic` whose body also uses a number from outside, and it."""
    captured, elements = scalars.number(w), [w.value(FLOAT) for _ in [*inputs, output]]
    with w.inside(elements) as block:
        block.yields = [
            combine(
                scalars.mix(w, scalars.mix(w, elements[0], elements[-2]), captured), elements[-1]
            )
        ]
    loops = ", ".join("ij"[: len(iterators)])
    spelt = ", ".join(f"affine_map<({loops}) -> ({each})>" for each in maps)
    kinds = ", ".join(f'"{kind}"' for kind in iterators)
    text = (
        f"linalg.generic {{indexing_maps = [{spelt}], iterator_types = [{kinds}]}}\n"
        f"    ins({names(inputs)} : {', '.join(x.type for x in inputs)})"
        f" outs({output} : {output.type}) {{\n"
        f"^bb0({', '.join(f'{element}: f64' for element in elements)}):\n"
        f"{block.text(f'linalg.yield {block.yields[0]} : f64')}\n}}"
    )
    return text, block


def _contraction(w):
    """`out[i] = c[i] + sum over j of f(a[i], b[j])`."""
    a, b, c = tensor(w), tensor(w), tensor(w)
    iterators = ["parallel", "reduction"]
    text, block = _generic(
        w, "iji", iterators, [a, b], c, lambda x, y: apply(w, "arith.addf", x, y)
    )

    def compute(env):
        out = env[c.name].copy()
        for i, j in np.ndindex(3, 3):
            (out[i],) = block.run(env, [env[a.name][i], env[b.name][j], out[i]])
        return [out]

    (total,) = w.define([w.value(c.type)], f"{text} -> {c.type}", compute)
    w.offer(w.op(c.type, f"math.tanh {total} : {c.type}", np.tanh, total))


def _map_buffer(w):
    """Update each element of a buffer from a copy of it."""
    m = memory.buffer(w, writable=True)
    twin = memory.allocate(w, size=memory.length(w, m))
    memory.copy(w, m, twin)
    w.block.owned.append(twin)
    text, block = _generic(w, "ii", ["parallel"], [twin], m, lambda x, y: scalars.mix(w, x, y))

    def step(env):
        for i, x in enumerate(env[twin.name]):
            (env[m.name][i],) = block.run(env, [x, env[m.name][i]])

    w.emit(text, step)


def _dot(w):
    a, b, x = tensor(w), tensor(w), scalars.number(w)
    start = w.op("tensor<f64>", f"tensor.from_elements {x} : tensor<f64>", float, x)
    text = (
        f"linalg.dot ins({a}, {b} : {a.type}, {b.type}) outs({start} : tensor<f64>) -> tensor<f64>"
    )
    total = w.op(start.type, text, lambda p, q, r: r + p @ q, a, b, start)
    element = w.op(FLOAT, f"tensor.extract {total}[] : tensor<f64>", float, total)
    w.offer(apply(w, "math.sin", element))


STATEMENTS = [
    Statement(lambda w: w.offer(extract(w, tensor(w))), 2),
    Statement(_insert, 1.5),
    Statement(_elementwise, 1.5),
    Statement(_slices, 0.7),
    Statement(_contraction, 0.7),
    Statement(_dot, 0.5),
]
ON_BUFFERS = Statement(_map_buffer, 0.4)
