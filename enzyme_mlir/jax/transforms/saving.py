"""Which known values are kept for a later computation, and which it computes again from those."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.autodiff.reverse import costs
from enzyme_mlir.autodiff.reverse.mincut import INFINITE, SINK, SOURCE, Network
from enzyme_mlir.autodiff.stablehlo.hoisting import follows_from_constants
from enzyme_mlir.ir import walk


class Price(NamedTuple):
    """What it costs to keep a value, and to compute it again from its `ingredients`."""

    saving: int
    repeating: int = INFINITE
    ingredients: Sequence[ir.Value] = ()


def price(value: ir.Value, count: int = 1) -> Price:
    """Return the price of a value that is computed `count` times."""
    op, saving = walk.definer(value), costs.saving(value.type) * count
    if op is not None and follows_from_constants(value):
        return Price(saving, 0, walk.inputs(op))
    if op is None or not costs.is_cheap(op):
        return Price(saving)
    return Price(saving, costs.repeating(op, value.type) * count, list(op.operands))


def choose(
    wanted: Iterable[ir.Value], price_of: Callable[[ir.Value], Price]
) -> tuple[list[ir.Value], list[ir.Value]]:
    """Return the values to keep and those to compute again, by a minimum cut."""
    wanted, price_of, network = list(wanted), cache(price_of), Network()
    considered = post_order(wanted, lambda x: price_of(x).ingredients)
    made, had = ({x: network.node() for x in considered} for _ in range(2))
    for value in considered:
        saving, repeating, ingredients = price_of(value)
        network.connect(SOURCE, made[value], repeating)
        network.connect(made[value], had[value], saving)
        for ingredient in ingredients:
            network.connect(had[ingredient], made[value], INFINITE)
    for value in wanted:
        network.connect(had[value], SINK, INFINITE)
    side = network.sink_side()
    needed = post_order(wanted, lambda x: price_of(x).ingredients if made[x] in side else ())
    return [x for x in needed if made[x] not in side], [x for x in needed if made[x] in side]
