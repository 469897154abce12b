"""The values that enter and leave regions and calls."""

from random_programs import memory, scalars, tensors
from random_programs.writer import FLOAT, INDEX, STRIDED


def entering(w, buffers=True):
    """Return some values to carry: numbers, and perhaps an index, a tensor or two buffers."""
    values = [scalars.number(w) for _ in range(w.random.randint(1, 2))]
    if w.chance(0.15):
        values.append(scalars.index(w))
    if w.available(w.tensor) and w.chance(0.6):
        values.append(tensors.tensor(w))
    if buffers and w.buffers(writable=True) and w.chance(0.3):
        found = [memory.buffer(w, writable=True) for _ in range(w.random.randint(1, 2))]
        is_alike = found[0].type == found[-1].type
        values += found if is_alike else [memory.cast(w, m) for m in found]
    w.random.shuffle(values)
    return values


def leaving(w, like):
    """Return values of the types of `like` that can leave this block."""
    for m in w.block.values[:]:
        if m.is_buffer and m.depth == w.block.depth and w.chance(0.7):
            w.offer(memory.load(w, m, memory.place(w, m)))
    for t in w.unused(w.tensor)[-1:]:
        w.offer(tensors.extract(w, t))
    return [_leaving(w, value) for value in like]


def _leaving(w, like):
    if like.type == FLOAT:
        return scalars.summary(w) if w.chance(0.8) else scalars.number(w)
    if like.type == INDEX:
        return scalars.index(w)
    if not like.is_buffer:
        return tensors.tensor(w)
    lasting = [m for m in w.buffers(writable=True) if m.depth < w.block.depth]
    fitting = [m for m in lasting if like.type in (m.type, STRIDED)]
    return memory.cast(w, w.choose(fitting), like.type) if fitting else like


def body(w, like, most=3):
    """Write the statements of a block, and have it yield values like these."""
    w.statements(most=most)
    w.block.yields = leaving(w, like)
