"""Check random programs. Each runs in a process of its own, so that an abort costs one seed."""

import argparse
import faulthandler
import importlib
import os
import signal
import sys
import time
import traceback

import random_nests
import random_programs

import enzyme_mlir

_DIALECTS = "affine bufferization cf complex linalg memref scf tensor ub vector"
_WARM_UP = "func.func @f(%x: f64) -> f64 {\n %y = math.sin %x : f64\n return %y : f64\n}"


def parse_arguments():
    parser = argparse.ArgumentParser(prog="tools/fuzz", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument(
        "end", type=int, nargs="?", help="the seed after the last (default: one seed)"
    )
    parser.add_argument("--jobs", type=int, default=1, help="how many to run at once")
    parser.add_argument(
        "--size", type=int, default=random_programs.SIZE, help="statements, at most"
    )
    parser.add_argument(
        "--nests",
        dest="kind",
        action="store_const",
        const=random_nests,
        default=random_programs,
        help="loop nests over arrays, for the tape planner and the rewrites of loops",
    )
    parser.add_argument("--limit", type=int, default=300, help="seconds allowed for one seed")
    parser.add_argument("--print", action="store_true", help="print the programs and run nothing")
    parser.add_argument("--quiet", action="store_true", help="do not print a program that fails")
    options = parser.parse_args()
    if min(options.jobs, options.size, options.limit) < 1:
        parser.error("--jobs, --size and --limit must be at least 1")
    return options


def start(seed, options):
    """Check one seed in a copy of this process, and return the copy's id."""
    sys.stdout.flush()
    if child := os.fork():
        return child
    status = 1
    try:
        faulthandler.enable()
        signal.alarm(options.limit)
        options.kind.generate(seed, options.size).check()
        status = 0
    except enzyme_mlir.Error as error:
        print(f"seed {seed}: {error}")
    except Exception:
        print(f"seed {seed}: {traceback.format_exc(-4)}")
    finally:
        sys.stdout.flush()
        os._exit(status)


def outcomes(seeds, options):
    """Yield each seed with its exit code, which is negative for a signal."""
    waiting, running = list(reversed(seeds)), {}
    while waiting or running:
        while waiting and len(running) < options.jobs:
            seed = waiting.pop()
            running[start(seed, options)] = seed
        child, status = os.wait()
        yield running.pop(child), os.waitstatus_to_exitcode(status)


def main():
    options = parse_arguments()
    seeds = range(options.first, options.first + 1 if options.end is None else options.end)
    if options.print:
        for seed in seeds:
            print(options.kind.generate(seed, options.size))
        return 0
    # Load everything once, for all the copies.
    for name in ("islpy", "numpy.testing", *(f"mlir.dialects.{x}" for x in _DIALECTS.split())):
        importlib.import_module(name)
    enzyme_mlir.check_derivatives(_WARM_UP, "f", 0.5)
    failed, began = [], time.monotonic()
    for done, (seed, code) in enumerate(outcomes(seeds, options), 1):
        if code < 0:
            print(f"seed {seed}: {signal.strsignal(-code)}")
        if code:
            failed.append(seed)
            if not options.quiet:
                print(options.kind.generate(seed, options.size))
        if done % 25 == 0 or done == len(seeds):
            pace = (time.monotonic() - began) / done
            print(f"{done} of {len(seeds)} seeds, {len(failed)} failed, {pace:.2f} s each")
    if failed:
        print("Failed:", *sorted(failed))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
