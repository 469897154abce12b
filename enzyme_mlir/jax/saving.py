"""Which known values are kept for a later computation, and which it computes again from those."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.autodiff.reverse import costs
from enzyme_mlir.autodiff.reverse.mincut import INFINITE, SINK, SOURCE, Network
from enzyme_mlir.ir import walk

_MOVES = "broadcast_in_dim constant dynamic_slice iota reshape reverse slice transpose"
_FREE = frozenset(
    {"enzyme.ignore_derivatives", "tensor.extract", "tensor.from_elements"}
    | {f"stablehlo.{name}" for name in _MOVES.split()}
)
_ARITHMETIC = """abs add and clamp compare complex concatenate convert imag maximum minimum multiply
    negate not or pad real select sign subtract xor"""
_CHEAP = _FREE | {f"stablehlo.{name}" for name in _ARITHMETIC.split()}


class Price(NamedTuple):
    """What it costs to keep a value, and to compute it again from its `ingredients`."""

    saving: int
    repeating: int = INFINITE
    ingredients: Sequence[ir.Value] = ()


def is_cheap(op: ir.Operation) -> bool:
    """Whether XLA fuses it into its users, at less than the cost of reading its result."""
    return op.name in _CHEAP or op.name.startswith("arith.")


def price(value: ir.Value, count: int = 1) -> Price:
    """Return the price of a value that is computed `count` times."""
    op, saving = walk.definer(value), costs.saving(value.type) * count
    if op is None or not is_cheap(op):
        return Price(saving)
    repeating = 0 if op.name in _FREE else costs.repeating(op, value.type) * count
    return Price(saving, repeating, list(op.operands))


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
