"""What the accesses of an emulated launch would do on a GPU: race, trap, or waste its bandwidth."""

import numpy as np
from emulator.trace import ATOMIC, LOAD

WARP, SECTOR, WIDEST = 32, 32, 16


def _pieces(accesses, width):
    """Split each access into pieces of at most `width` bytes."""
    counts = -(-accesses["size"] // width)
    rows = np.repeat(np.arange(len(counts)), counts)
    steps = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    pieces = {name: column[rows] for name, column in accesses.items()}
    pieces["size"] = np.broadcast_to(width, counts.shape)[rows]
    pieces["address"] = pieces["address"] + steps * pieces["size"]
    return pieces | {"step": steps}


def _groups(*columns):
    """Number the rows, so that those that agree in these columns have the same number."""
    order = np.lexsort(columns)
    is_first = np.any([np.diff(x[order], prepend=-1) != 0 for x in columns], axis=0)
    numbers = np.empty(len(order), int)
    numbers[order] = np.cumsum(is_first) - 1
    return numbers


def _conflicts(groups, agents, kinds):
    """Whether a group has two agents, and accesses that are neither all loads nor all atomic."""
    some = np.empty(groups.max() + 1, int)
    some[groups] = agents
    is_shared, writes, is_plain = (
        np.bincount(groups, x) > 0 for x in (agents != some[groups], kinds != LOAD, kinds != ATOMIC)
    )
    return (is_shared & writes & is_plain).any()


def check(accesses, is_shared):
    """Assert that accesses are as aligned as they claim, and that barriers order conflicts."""
    assert not (accesses["address"] % accesses["alignment"]).any(), "an access is misaligned"
    if not len(accesses["address"]):
        return
    x = _pieces(accesses, int(np.gcd.reduce(accesses["size"])))
    places = _groups(x["address"], x["block"] * is_shared)
    contested = np.isin(places, places[x["kind"] != LOAD])
    if not contested.any():
        return
    x, places = {name: column[contested] for name, column in x.items()}, places[contested]
    warp, kinds = x["thread"] // WARP, x["kind"]
    assert not _conflicts(places, x["block"], kinds), "two blocks race"
    phases = _groups(places, x["block"], x["block_barriers"])
    assert not _conflicts(phases, warp, kinds), "two warps race"
    steps = _groups(phases, warp, x["warp_barriers"])
    assert not _conflicts(steps, x["thread"], kinds), "two threads of a warp race"


def traffic(accesses):
    """Return the sectors that the warps' accesses touch, and the fewest that could hold as much.

    The threads of a warp make one access together when each comes to an op for the nth time.
    """
    x = _pieces(accesses, np.minimum(np.minimum(accesses["size"], accesses["alignment"]), WIDEST))
    warp = _groups(x["block"], x["thread"] // WARP, x["warp_barriers"], x["site"], x["step"])
    own = _groups(warp, x["thread"])
    order = np.argsort(own, kind="stable")
    visits = np.empty(len(own), int)
    visits[order] = np.arange(len(own)) - np.searchsorted(own[order], own[order])
    requests = _groups(warp, visits)
    least = np.ceil(np.bincount(requests, x["size"]) / SECTOR).sum()
    return _groups(requests, x["address"] // SECTOR).max(initial=-1) + 1, int(least)
