"""The kinds of nest that a program is made of. Each function writes one."""

from random_nests.contractions import product, triangular_product, whole_arrays, window
from random_nests.tree import CHOICES, Op


def _subtract_products(w, array, place, bounds, term):
    """Sum through memory, or in a scalar that is stored afterwards."""
    if w.chance(0.5):
        for k in w.loop(*bounds):
            array[place] -= term(k)
        return
    rest = w.array(0)
    rest[()] = array[place]
    for k in w.loop(*bounds):
        rest[()] -= term(k)
    array[place] = rest[()]


def _maybe_transposed(w):
    order = w.one_of(1, 1, -1)
    return lambda *subscripts: subscripts[::order]


def elimination(w):
    a, n, at = w.array(2, is_dominant=True), w.size(), _maybe_transposed(w)
    columns, is_apart = w.one_of(n, n, w.size()), w.chance(0.3)
    for k in w.loop(n):
        for i in w.loop(k + 1, n) if is_apart else ():
            a[at(i, k)] /= a[k, k]
        for i in w.loop(k + 1, n):
            ratio = w.array(0)[()] if not is_apart and w.chance(0.4) else a[at(i, k)]
            if not is_apart:
                ratio.array[ratio.subscripts] = a[at(i, k)] / a[k, k]
            for j in w.loop(k + 1, w.one_of(columns, columns, i + 1)):
                a[at(i, j)] -= ratio * a[at(k, j)]
            if not ratio.subscripts:
                a[at(i, k)] = w.one_of(ratio, 0.0)


def factorization_by_rows(w):
    a, n, at = w.array(2, is_dominant=True), w.size(), _maybe_transposed(w)
    is_cholesky = w.chance(0.5)

    def reduce(i, j, end):
        def term(k):
            return a[at(i, k)] * a[at(j, k) if is_cholesky else at(k, j)]

        _subtract_products(w, a, at(i, j), [end], term)

    for i in w.loop(n):
        for j in w.loop(i):
            reduce(i, j, j)
            a[at(i, j)] /= a[j, j]
        if is_cholesky:
            reduce(i, i, i)
            a[i, i] = Op("sqrt", [a[i, i]])
        else:
            for j in w.loop(i, n):
                reduce(i, j, i)


def triangular_in_place(w):
    """A solve if it runs towards the elements that it has yet to read, and else a product."""
    a, n, at = w.array(2, is_dominant=True), w.size(), _maybe_transposed(w)
    columns = w.one_of([], [[w.size()]], [[w.size()]])
    x, place, is_lower = w.array(1 + len(columns)), _maybe_transposed(w), w.chance(0.5)
    for i in w.loop(n, down=w.chance(0.5)):
        bounds = (i,) if is_lower else (i + 1, n)
        if w.chance(0.6):
            for j in w.loops(*columns):
                _subtract_products(
                    w, x, place(i, *j), bounds, lambda k, i=i, j=j: a[at(i, k)] * x[place(k, *j)]
                )
                old = x[place(i, *j)]
                x[place(i, *j)] = w.one_of(old / a[i, i], old * w.factor())
        else:
            for j in w.loops(*columns):
                x[place(i, *j)] /= a[i, i]
            for k, *j in w.loops(bounds, *columns):
                x[place(k, *j)] -= a[at(k, i)] * x[place(i, *j)]


def orthogonalization(w):
    a, q, r, norm = w.array(2), w.array(2), w.array(2), w.array(0)
    n, m = w.size(), w.size()
    for k in w.loop(n):
        norm[()] = 0.5
        for i in w.loop(m):
            norm[()] += a[i, k] * a[i, k]
        r[k, k] = Op("sqrt", [norm[()]])
        for i in w.loop(m):
            q[i, k] = a[i, k] / r[k, k]
        for j in w.loop(k + 1, n):
            r[k, j] = 0.0
            for i in w.loop(m):
                r[k, j] += q[i, k] * a[i, j]
            for i in w.loop(m):
                a[i, j] -= q[i, k] * r[k, j]


def rotations(w):
    """Each old element is needed after it is overwritten."""
    a, cosine, old, at = w.array(2), w.array(2), w.array(0), _maybe_transposed(w)
    n, m = w.size(), w.size()
    for i in w.loop(n):
        for j in w.loop(*w.one_of([i], [i + 1, n])):
            for k in w.loop(m):
                old[()] = a[at(i, k)]
                a[at(i, k)] = w.one_of(a[at(j, k)], old[()] + cosine[i, j] * a[at(j, k)])
                a[at(j, k)] = w.one_of(old[()], a[at(j, k)] - cosine[i, j] * old[()])


def symmetric_product(w):
    """One triangle serves twice: for a sum in a scalar, and for earlier rows of the output."""
    out, a, b, dot, n = w.array(2), w.array(2), w.array(2), w.array(0), w.size()
    for i, j in w.loops([n], [w.size()]):
        dot[()] = 0.0
        for k in w.loop(i):
            out[k, j] += w.factor() * b[i, j] * a[i, k]
            dot[()] += b[k, j] * a[i, k]
        out[i, j] = w.factor() * out[i, j] + b[i, j] * a[i, i] + dot[()]


def scratch_row(w):
    outer = [[w.size()] for _ in range(w.one_of(1, 1, 2))]
    a, b, row = w.array(len(outer) + 1), w.array(2), w.array(1, is_local=w.chance(0.5))
    out, n, m = w.one_of(a, w.array(a.rank)), w.size(), w.size()
    for i in w.loops(*outer):
        if w.chance(0.6):
            for j in w.loop(n):
                row[j] = w.one_of(0.0, 0.0, 0.0, 0.5 * row[j])
                for k in w.loop(m):
                    row[j] += a[*i, k] * b[k, j]
        else:
            for j in w.loop(n):
                row[j] = a[*i, j] * b[i[0], j]
        for j in w.loop(n):
            out[*i, j] = w.one_of(row[j], row[j] * row[n - 1 - j], row[j] * a[*i, j])


def _neighbours(w, array, point):
    """Return a weighted mean of elements near `point`."""
    reach, count = w.one_of(1, 1, 1, 2), w.rng.randint(1, 4)
    total = array[point]
    for _ in range(count):
        moves = (w.rng.randint(-reach, reach) * w.chance(0.7) for _ in point)
        total += array[[x + move for x, move in zip(point, moves, strict=True)]]
    return total * (1 / (count + 1))


def stencil(w):
    rank = w.one_of(1, 2, 2, 3)
    ranges = [(1, w.size() - 1) for _ in range(rank)]
    u, v = w.array(rank), w.array(rank, is_local=w.chance(0.3))
    for t in w.loop(w.steps):
        if w.chance(0.2):
            for edge in w.loops(*ranges[1:]):
                u[0, *edge] = w.array(1)[t]
        for source, target in w.one_of([(u, v), (v, u)], [(u, v), (v, u)], [(u, u)]):
            for point in w.loops(*ranges):
                mean, here = _neighbours(w, source, point), source[point]
                target[point] = w.one_of(
                    mean,
                    here,
                    mean * (0.9 - here * here),
                    0.5 * target[point] + w.array(rank)[point] * mean,
                    Op("tanh", [mean + w.alpha[()]]),
                )
        if w.chance(0.2):
            for point in w.loops(*ranges):
                w.total[()] += u[point] * u[point]


def iteration(w):
    """Another kernel, in a time loop."""
    for _ in w.loop(w.steps):
        w.one_of(product, triangular_product, window, recurrence, scratch_row, gather)(w)


def recurrence(w):
    """Sweeps there and back along one axis, as in a tridiagonal solve or a recursive filter."""
    x, y, z, last = w.array(2), w.array(2), w.array(2), w.array(0)
    n, m, at = w.size(), w.size(), _maybe_transposed(w)
    if w.chance(0.3):
        for i, j in w.loops([1, n], [m]):
            y[at(i, j)] = x[at(i, j)] * y[at(i - 1, j)] + w.factor() * y[at(i, j)]
        return
    for j in w.loop(m):
        last[()] = 0.0
        for i in w.loop(1, n):
            before = w.one_of(last[()], y[at(i - 1, j)], y[at(i - 2, j)])
            here = x[at(i, j)]
            y[at(i, j)] = w.one_of(here / (2.0 + before * before), here + before * w.factor())
            last[()] = y[at(i, j)]
        for i in w.loop(n - 1, down=True) if w.chance(0.6) else ():
            z[at(i, j)] = y[at(i, j)] * z[at(i + 1, j)] + last[()]


def _choice(w, x, y):
    return Op(w.rng.choice(CHOICES), [x, y])


def dynamic_programming(w):
    a, x, y, n, m = w.array(2), w.array(1), w.array(1), w.size(), w.size()
    match w.one_of("alignment", "alignment", "paths", "intervals", "pooling"):
        case "alignment":
            for i in w.loop(1, n):
                for j in w.loop(1, m, within=w.one_of(None, None, (i - 3, i + w.window))):
                    best = _choice(w, a[i - 1, j - 1], _choice(w, a[i - 1, j], a[i, j - 1]))
                    a[i, j] = (x[i] - y[j]) * (x[i] - y[j]) + best
        case "paths":
            for k, i, j in w.loops([n], [n], [n]):
                a[i, j] = _choice(w, a[i, j], 0.5 * (a[i, k] + a[k, j]))
        case "intervals":
            for i in w.loop(n, down=True):
                for j in w.loop(i + 1, n):
                    for k in w.loop(i + 1, j):
                        a[i, j] = _choice(w, a[i, j], a[i, k] + a[k + 1, j])
        case "pooling":
            best = w.array(0)
            for i in w.loop(n):
                best[()] = x[i]
                for j in w.loop(m):
                    with w.if_less(best[()], a[i, j] * y[j]):
                        best[()] = a[i, j] * y[j]
                x[i] = best[()] * best[()]


def _interact(w, x, force, i, j):
    gap = w.array(0)
    gap[()] = x[i] - x[j]

    def push():
        soft = gap[()] * gap[()] + 0.5
        gap[()] *= w.one_of(soft, 1.0 / (soft * Op("sqrt", [soft])), Op("exp", [0.0 - soft]))
        force[i] += gap[()]
        if w.chance(0.7):
            force[j] -= gap[()]

    if w.chance(0.6):
        push()
        return
    with w.if_less(*w.one_of((gap[()], 0.02), (gap[()], 0.02), (j, i))):
        push()
    if w.chance(0.3):
        with w.otherwise():
            force[i] *= w.factor()


def pairs(w):
    x, force, n = w.array(1), w.array(1), w.size()
    for i in w.loop(n):
        for j in w.loop(*w.one_of([i], [i + 1, n], [n])):
            _interact(w, x, force, i, j)


def gather(w):
    """Subscripts and bounds that are read from arrays, and repeat."""
    x, y, n, m = w.array(1), w.array(1), w.size(), w.size()
    match w.one_of("rows", "neighbours", "elements", "lookup"):
        case "rows":
            a, start, column = w.array(1), w.array(1, limit=m * 4), w.array(1, limit=n)
            for i in w.loop(n):
                with w.index(start[i]) as first, w.index(start[i + 1]) as end:
                    for k in w.loop(first, end):
                        with w.index(column[k]) as j:
                            to, source = w.one_of((i, j), (i, j), (j, i))
                            y[to] += a[k] * x[source]
        case "neighbours":
            near = w.array(2, limit=n)
            for i, k in w.loops([n], [w.one_of(m, w.window)]):
                with w.index(near[i, k]) as j:
                    _interact(w, x, y, i, j)
        case "elements":
            node, basis, flux = w.array(2, limit=m), w.array(2), w.array(0)
            for e in w.loop(n):
                flux[()] = 0.0
                for k in w.loop(w.window):
                    with w.index(node[e, k]) as j:
                        flux[()] += basis[e, k] * x[j]
                for k in w.loop(w.window):
                    with w.index(node[e, k]) as j:
                        y[j] += flux[()] * flux[()] * basis[e, k]
        case "lookup":
            a, b, row = w.array(2), w.array(2), w.array(1, limit=m)
            for i in w.loop(n):
                with w.index(row[i]) as r:
                    for j in w.loop(w.size()):
                        to, source = w.one_of((i, r), (r, i))
                        a[to, j] = w.one_of(0.0, a[to, j]) + b[source, j] * x[j]


KERNELS = {
    product: 6,
    triangular_product: 4,
    window: 3,
    whole_arrays: 4,
    elimination: 1.5,
    factorization_by_rows: 1.5,
    triangular_in_place: 2,
    orthogonalization: 0.5,
    rotations: 0.7,
    symmetric_product: 0.7,
    scratch_row: 1.5,
    stencil: 2.5,
    iteration: 1.5,
    recurrence: 1.5,
    dynamic_programming: 2,
    pairs: 1,
    gather: 2,
}
"""How often each is chosen."""
