"""Wherever a bounds check is put, it fails exactly if an access would leave its buffer."""

import os
import random
from contextlib import suppress

import numpy as np
import pytest
from llvm_effort import unoptimised
from random_indices import Nest, TooLong

import enzyme_mlir

MODULES, NESTS = int(os.environ.get("ENZYME_FUZZ_INDEX_MODULES", "1")), 50
INTEGERS = [*range(-2, 9)] * 3 + [2**31, 2**32 + 1, 2**62, 2**63 - 1, -(2**63), 1 - 2**63]


def is_accepted(function, n, k, rows, length):
    try:
        function(n, k, np.zeros(rows, np.int64), np.zeros(length, np.int64))
    except enzyme_mlir.Error as error:
        assert "'memref.load' is out of bounds" in error.message
        return False
    return True


@pytest.mark.parametrize("module", range(MODULES))
def test_a_check_fails_exactly_where_python_leaves_the_buffer(module):
    nests = {seed: Nest(seed) for seed in range(module * NESTS, (module + 1) * NESTS)}
    choose, outcomes = random.Random(module).choice, set()
    with unoptimised():
        program = enzyme_mlir.compile("".join(x.text for x in nests.values()))
        for seed, nest in nests.items():
            for _ in range(60):
                point = choose(INTEGERS), choose(INTEGERS), choose(range(9)), choose(range(9))
                with suppress(TooLong):
                    outcomes.add(fits := nest.fits(*point))
                    assert is_accepted(program[f"f{seed}"], *point) == fits, (nest.text, point)
    assert outcomes == {False, True}
