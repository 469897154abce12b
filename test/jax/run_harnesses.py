"""Compare our jvp, vjp and vmap with JAX's, on the primitive harnesses of the installed JAX."""

import argparse
import os
import random
import signal
import sys
import time
import warnings
import zlib
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from itertools import chain, zip_longest
from multiprocessing import get_context

import jax
import numpy as np
from against_jax import Outcome, Verdict, batch, compare, derivatives, is_inexact
from hlo_harness import WIDTH

_LIFETIME = 250
"""How many harnesses one process checks. JAX's caches grow with each."""


def parse_arguments():
    parser = argparse.ArgumentParser(prog="tools/jax-harnesses", description=__doc__)
    parser.add_argument("--group", nargs="+", help="only these groups, such as scatter_add")
    parser.add_argument("--name", default="", help="only the harnesses whose name holds this")
    parser.add_argument("--sample", type=int, help="only so many, from each group in turn")
    parser.add_argument("--seed", type=int, default=0, help="chooses the sample and the inputs")
    parser.add_argument("--shard", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "COUNT"))
    parser.add_argument("--x64", action="store_true", help="add the harnesses of 64 bits")
    parser.add_argument("--jobs", type=int, default=1, help="how many to run at once")
    parser.add_argument("--limit", type=int, default=300, help="seconds allowed for one harness")
    options = parser.parse_args()
    if min(options.jobs, options.limit, 1 if options.sample is None else options.sample) < 1:
        parser.error("--sample, --jobs and --limit must be at least 1")
    if options.shard[0] not in range(options.shard[1]):
        parser.error("the index of --shard must be from 0 to one less than the count")
    if not (names := chosen(options)):
        parser.error("no harness is chosen")
    return options, names


@cache
def harnesses(x64):
    """Return those that run on the CPU, by name. Which there are is decided on import."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", x64)
    from jax._src.internal_test_util.test_harnesses import all_harnesses

    return {x.fullname: x for x in all_harnesses if x.filter("cpu")}


def chosen(options):
    groups, rng = defaultdict(list), random.Random(options.seed)
    for name, harness in sorted(harnesses(options.x64).items()):
        if options.name in name and harness.group_name in (options.group or [harness.group_name]):
            groups[harness.group_name].append(name)
    shuffled = [rng.sample(x, len(x)) for x in rng.sample(list(groups.values()), len(groups))]
    in_turn = list(filter(None, chain.from_iterable(zip_longest(*shuffled))))
    index, count = options.shard
    return sorted(in_turn[: options.sample])[index::count]


def _some(rng, positions):
    """Return all of them, or every other time a part."""
    part = [i for i in positions if rng.random() < 0.5]
    return part if part and rng.random() < 0.5 else positions


def _arguments(harness, rng, lane):
    """Floats that a harness fixes are scaled, so that lanes differ but ties and signs stay."""
    args = [x if isinstance(x, jax.Array) else np.asarray(x) for x in harness.dyn_args_maker(rng)]
    return [(x * (1 - lane / 8)).astype(x.dtype) if lane and is_inexact(x) else x for x in args]


def check(name, options):
    """Return the verdicts on one harness. This runs in a worker."""
    signal.alarm(options.limit)
    warnings.simplefilter("ignore")
    harness = harnesses(options.x64)[name]
    rng = np.random.RandomState([options.seed % 2**32, zlib.crc32(name.encode())])
    lanes = [_arguments(harness, rng, lane) for lane in range(WIDTH)]
    args = lanes[0]
    mapped = _some(rng, range(len(args)))
    axes = tuple(rng.randint(x.ndim + 1) if i in mapped else None for i, x in enumerate(args))
    recipes = batch(harness.dyn_fun, lanes, axes)
    if varied := _some(rng, [i for i, x in enumerate(args) if is_inexact(x)]):
        recipes |= derivatives(harness.dyn_fun, args, varied, rng)
    return compare(recipes)


def check_all(names, options):
    """Return the verdicts by name, from other processes, so that an abort costs one harness."""
    found = {}
    while len(found) < len(names):
        with ProcessPoolExecutor(1, get_context("spawn")) as worker:
            for name in names[len(found) :]:
                try:
                    found[name] = worker.submit(check, name, options).result()
                except BrokenProcessPool:
                    found[name] = {"all": Verdict(Outcome.FAILS, "it aborted, or ran out of time")}
                for mode, (outcome, reason) in found[name].items():
                    if outcome != Outcome.AGREES:
                        print(f"{_title(outcome)}: {mode} of {name}: {reason}", flush=True)
                if "all" in found[name]:
                    break
    return found


def _title(outcome):
    return outcome.name.lower().replace("_", " ").replace("jax", "JAX")


def main():
    # XLA hangs if each of its threads is in a batched LAPACK call, and we run six at once.
    os.environ.setdefault("PJRT_NPROC", "16")
    options, names = parse_arguments()
    began, parts = time.monotonic(), max(options.jobs, -(-len(names) // _LIFETIME))
    with ThreadPoolExecutor(options.jobs) as jobs:
        shares = jobs.map(lambda part: check_all(names[part::parts], options), range(parts))
        found = [verdicts for share in shares for verdicts in share.values()]
    rows = {x: Counter(y[x].outcome for y in found if x in y) for x in ("jvp", "vjp", "vmap")}
    rows["harnesses"] = Counter(max(x.outcome for x in verdicts.values()) for verdicts in found)
    print(f"{f'JAX {jax.__version__}':12}", *(f"{_title(x):>10}" for x in Outcome))
    for title, counts in rows.items():
        print(f"{title:12}", *(f"{counts[x]:10}" for x in Outcome))
    used = os.times().children_user + os.times().children_system
    print(f"{time.monotonic() - began:.0f} s, and {used:.0f} s of processor time")
    return bool(rows["harnesses"][Outcome.REFUSED] + rows["harnesses"][Outcome.FAILS])


if __name__ == "__main__":
    sys.exit(main())
