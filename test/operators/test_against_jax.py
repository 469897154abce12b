"""Every operator gives what JAX does, and leaves all that it is given as it was."""

import jax
import numpy as np
import operator_functions as functions
import pytest
from operator_functions import assert_agrees, in_jax, prepared, random

POINTS = {
    "rosenbrock": (random(19), 3.0),
    "layer": (random(2, 5), random(5)),
    "clobber": (random(5), np.full(5, np.nan)),
    "wave": (0.7, random(11)),
    "in_place": (random(11), random(4), 0.6),
    "step": (random(6)[::2], 0.1),
}


def cases(*rows):
    return pytest.mark.parametrize(("name", "options"), rows, ids=str)


def call(operator, name, options, *seeds):
    given = [*POINTS[name], *seeds]
    before = [np.copy(x) for x in given]
    found = prepared(operator, name, **options)(*given)
    np.testing.assert_equal(given, before)
    return found


def restricted(name, options):
    """Return the function in JAX of what `wrt` picks, as one argument, and that argument."""
    point, wrt = POINTS[name], options.get("wrt", int(name == "in_place"))

    def function(x):
        chosen = dict(zip(wrt, x, strict=True)) if isinstance(wrt, tuple) else {wrt: x}
        arguments = (chosen.get(i, jax.numpy.asarray(fixed)) for i, fixed in enumerate(point))
        return getattr(functions, name)(*arguments)

    return function, tuple(point[i] for i in wrt) if isinstance(wrt, tuple) else point[wrt]


def expect(found, name, options, *orders):
    """Each of `orders` takes a function to a derivative. The lower ones come with the value."""
    function, x = restricted(name, options)
    if not options.get("value"):
        assert_agrees(found, in_jax(orders[-1](function), x))
        return
    value, *derivatives = in_jax(lambda x: [function(x), *(d(function)(x) for d in orders)], x)
    assert_agrees(found, ((*value, 11) if name == "wave" else value, *derivatives))


def like(tree, options):
    """Return seeds for `tree`, and what maps a product over them if they are a batch."""
    leading = (11,) * options.get("batch", False)
    seeds = jax.tree.map(lambda x: random(*leading, *np.shape(x), seed=1), tree)
    return seeds, jax.vmap if leading else lambda product: product


@cases(
    ("rosenbrock", {"wrt": (0, 1), "value": True}),
    ("layer", {"wrt": (1, 0)}),
    ("clobber", {"caches": 1}),
    ("clobber", {"value": True}),
)
def test_gradient(name, options):
    expect(call("gradient", name, options), name, options, jax.grad)


@cases(("wave", {"value": True}), ("in_place", {"wrt": 2}))
def test_derivative(name, options):
    expect(call("derivative", name, options), name, options, jax.jacfwd)


@cases(("wave", {}), ("in_place", {"wrt": 2, "value": True}))
def test_second_derivative(name, options):
    found = call("second_derivative", name, options)
    expect(found, name, options, jax.jacfwd, lambda f: jax.jacfwd(jax.jacfwd(f)))


@cases(
    ("wave", {"wrt": (0, 1), "batch": True, "width": 3}),
    ("in_place", {"value": True}),
    ("in_place", {"wrt": 2, "batch": True}),
    ("step", {"wrt": 0}),
)
def test_pushforward(name, options):
    tangents, over = like(restricted(name, options)[1], options)
    found = call("pushforward", name, options, *jax.tree.leaves(tangents))

    def product(f):
        return lambda x: over(lambda dx: jax.jvp(f, [x], [dx])[1])(tangents)

    expect(found, name, options, product)


@cases(
    ("wave", {"wrt": (0, 1), "value": True}),
    ("in_place", {"wrt": 2}),
    ("in_place", {"wrt": (1, 2), "batch": True, "width": 3}),
    ("step", {"wrt": 0, "value": True}),
)
def test_pullback_and_its_kept_form(name, options):
    value = in_jax(*restricted(name, options))
    seeds, over = like(value, options)

    def product(f):
        return lambda x: over(jax.vjp(f, x)[1])(seeds)[0]

    expect(call("pullback", name, options, *jax.tree.leaves(seeds)), name, options, product)

    point = [np.copy(x) for x in POINTS[name]]
    kept = prepared("pullback", name, **options).at(*point)
    for array in point:
        array[...] = np.nan
    assert_agrees(kept.value[:2] if name == "wave" else kept.value, value)
    for _ in range(2):
        expect(kept(*jax.tree.leaves(seeds)), name, {**options, "value": False}, product)


@cases(
    ("wave", {"wrt": (0, 1), "value": True}),
    ("in_place", {}),
    ("in_place", {"wrt": (2, 1), "mode": "reverse", "width": 3, "value": True}),
    ("step", {"wrt": (0, 1), "mode": "forward", "width": 1}),
    ("layer", {}),
)
def test_jacobian(name, options):
    expect(call("jacobian", name, options), name, options, jax.jacfwd)


@cases(
    ("rosenbrock", {}),
    ("layer", {"wrt": (0, 1), "value": True}),
    ("clobber", {"caches": 1, "batch": True}),
)
def test_hvp(name, options):
    tangents, over = like(restricted(name, options)[1], options)

    def product(f):
        return lambda x: over(lambda dx: jax.jvp(jax.grad(f), [x], [dx])[1])(tangents)

    found = call("hvp", name, options, *jax.tree.leaves(tangents))
    expect(found, name, options, jax.grad, product)


@cases(
    ("rosenbrock", {}),
    ("layer", {"wrt": (0, 1), "value": True}),
    ("clobber", {"caches": 1, "mode": "reverse", "width": 3}),
)
def test_hessian(name, options):
    expect(call("hessian", name, options), name, options, jax.grad, jax.hessian)
