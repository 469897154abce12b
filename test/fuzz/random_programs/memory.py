"""Buffers: accesses, allocations, views and globals."""

from dataclasses import replace

import numpy as np

from random_programs import scalars
from random_programs.scalars import apply
from random_programs.writer import DYNAMIC, FIXED, FLOAT, INDEX, STRIDED, Statement


def length(w, m):
    zero = w.constant(0)
    return w.op(INDEX, f"memref.dim {m}, {zero} : {m.type}", len, m)


def place(w, m, i=None):
    return apply(w, "arith.remui", i or scalars.index(w), length(w, m))


def load(w, m, i):
    return w.op(FLOAT, f"memref.load {m}[{i}] : {m.type}", lambda a, k: float(a[k]), m, i)


def store(w, x, m, i):
    w.effect(f"memref.store {x}, {m}[{i}] : {m.type}", np.ndarray.__setitem__, m, i, x)


def cast(w, m, type_=STRIDED):
    if m.type == type_:
        return m
    return w.op(type_, f"memref.cast {m} : {m.type} to {type_}", lambda a: a, m, like=m)


def for_each(w, m, body):
    """Write a loop over the elements of `m`."""
    zero, one, end, i = w.constant(0), w.constant(1), length(w, m), w.value(INDEX)
    with w.inside([i]) as block:
        body(i)
    text = f"scf.for {i} = {zero} to {end} step {one} {{\n{block.text('')}\n}}"
    w.emit(text, lambda env: [block.run(env, [k]) for k in range(env[end.name])])


def allocate(w, name="alloc", size=None):
    """Return a new buffer of NaN, which the caller must fill and free."""
    if size is None:
        return w.op(FIXED, f"memref.{name}() : {FIXED}", lambda: np.full(4, np.nan))
    return w.op(DYNAMIC, f"memref.{name}({size}) : {DYNAMIC}", lambda n: np.full(n, np.nan), size)


def fill(w, m):
    x = scalars.number(w)
    if w.buffers() and w.chance(0.6):
        source = w.choose(w.buffers())
        for_each(
            w, m, lambda i: store(w, scalars.mix(w, load(w, source, place(w, source, i)), x), m, i)
        )
    else:
        w.effect(f"linalg.fill ins({x} : f64) outs({m} : {m.type})", np.ndarray.fill, m, x)


def new_buffer(w, name="alloc"):
    size = apply(w, "arith.addi", scalars.small(w, 4), 1) if w.chance(0.5) else None
    fill(w, m := allocate(w, name, size))
    return m


def local(w):
    name = w.random.choice(["alloc", "alloc", "alloca"])
    w.offer(m := new_buffer(w, name))
    w.block.owned += [m] * (name == "alloc")
    return m


def buffer(w, writable=False):
    found = w.buffers(writable)
    return w.choose(found) if found else local(w)


def _load(w):
    m = buffer(w)
    w.offer(load(w, m, place(w, m)))


def _store(w):
    m = buffer(w, writable=True)
    store(w, scalars.number(w), m, place(w, m))


def _update(w):
    m = buffer(w, writable=True)

    def update(i):
        other = load(w, m, place(w, m, apply(w, "arith.addi", i, w.random.choice([1, 3]))))
        store(w, scalars.mix(w, load(w, m, i), other), m, i)

    if w.chance(0.3):
        for_each(w, m, update)
    else:
        update(place(w, m))


def _atomic_add(w):
    def add(array, i, x):
        old = float(array[i])
        array[i] += x
        return old

    m = buffer(w, writable=True)
    x, i = apply(w, "arith.mulf", scalars.number(w), 0.1), place(w, m)
    text = f"memref.atomic_rmw addf {x}, {m}[{i}] : (f64, {m.type}) -> f64"
    w.offer(w.op(FLOAT, text, add, m, i, x))


def copy(w, source, target):
    text = f"memref.copy {source}, {target} : {source.type} to {target.type}"
    w.effect(text, np.copyto, target, source)


def _copy(w):
    """Copy to a new buffer, and perhaps back after a change."""
    m = buffer(w)
    twin = allocate(w, size=None if m.type == FIXED else length(w, m))
    copy(w, m, twin)
    w.block.owned.append(twin)
    w.offer(twin)
    if m.writable and w.chance(0.5):
        store(w, scalars.number(w), twin, place(w, twin))
        copy(w, twin, m)


def _column(w, m):
    """View four elements as a matrix, and take a row of its transpose."""
    square, turned = "memref<2x2xf64>", "memref<2x2xf64, strided<[1, 2]>>"
    row, i = "memref<2xf64, strided<[2], offset: ?>>", scalars.small(w, 2)
    text = f"memref.expand_shape {m} [[0, 1]] output_shape [2, 2] : {FIXED} into {square}"
    m = w.op(square, text, lambda a: a.reshape(2, 2), m, like=m)
    text = f"memref.transpose {m} (i, j) -> (j, i) : {square} to {turned}"
    m = w.op(turned, text, np.transpose, m, like=m)
    text = f"memref.subview {m}[{i}, 0] [1, 2] [1, 1] : {turned} to {row}"
    return cast(w, w.op(row, text, lambda a, k: a[k], m, i, like=m))


def _view(w):
    m = buffer(w)
    if m.type == FIXED and w.chance(0.5):
        w.offer(_column(w, m))
        return
    start, stride = place(w, m), w.constant(w.random.randint(1, 2))
    rest = apply(w, "arith.subi", length(w, m), start)
    size = w.op(
        INDEX, f"arith.ceildivui {rest}, {stride} : index", lambda n, s: -(-n // s), rest, stride
    )
    text = f"memref.subview {m}[{start}] [{size}] [{stride}] : {m.type} to {STRIDED}"
    w.offer(w.op(STRIDED, text, lambda a, k, s: a[k::s], m, start, stride, like=m))


def _select(w):
    a, b = buffer(w), buffer(w)
    a, b = (a, b) if a.type == b.type else (cast(w, a), cast(w, b))
    both = replace(a, writable=a.writable and b.writable, depth=max(a.depth, b.depth))
    w.offer(scalars.select(w, a, b, like=both))


def _global(w):
    """Use a table of constants, or a variable that the main function fills before all else."""
    if "scratch" in w.globals and not w.block.in_parallel and w.chance(0.7):
        w.offer(get_global(w, "scratch"))
        return
    name, numbers = w.fresh("table"), [scalars.fraction(w) for _ in range(4)]
    w.symbols.append(f'memref.global "private" constant @{name} : {FIXED} = dense<{numbers}>')
    w.globals[name] = np.array(numbers)
    w.offer(replace(get_global(w, name), writable=False))


def get_global(w, name):
    m = w.op(FIXED, f"memref.get_global @{name} : {FIXED}", lambda: w.globals[name])
    return replace(m, depth=0)


def add_scratch(w):
    w.symbols.append(f'memref.global "private" @scratch : {FIXED} = uninitialized')
    w.globals["scratch"] = np.full(4, np.nan)
    fill(w, m := get_global(w, "scratch"))
    w.offer(m)


STATEMENTS = [
    Statement(_load, 3),
    Statement(_store, 2.5),
    Statement(_update, 2.5),
    Statement(local, 1),
    Statement(_view, 1),
    Statement(_select, 0.5),
    Statement(_copy, 0.5),
    Statement(_global, 0.4),
    Statement(_atomic_add, 0.3),
]
