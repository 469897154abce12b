"""A few random programs. `tools/fuzz` runs any number of them."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import random_nests
import random_programs
from random_nests import array_nests

import enzyme_mlir

FEATURES = (
    "affine.for cf.cond_br scf.execute_region scf.for scf.if scf.index_switch scf.parallel"
    " scf.while no_inline memref.alloca memref.copy memref.get_global memref.subview"
    " linalg.generic tensor.insert checkpoint_period binomial_checkpointing"
)


@pytest.mark.parametrize("kind", [[], ["--nests"]], ids=["programs", "nests"])
def test_a_few_seeds(kind):
    command = [sys.executable, Path(__file__).with_name("run_seeds.py"), "0", "5", *kind]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "5 of 5 seeds, 0 failed" in run.stdout


@pytest.mark.parametrize("kind", [random_programs, random_nests])
def test_a_seed_decides_its_program(kind):
    first, again, other = (str(kind.generate(seed)) for seed in (5, 5, 6))
    assert first == again != other


def test_programs_use_every_feature():
    text = "".join(random_programs.generate(seed).text for seed in range(200))
    assert [feature for feature in FEATURES.split() if feature not in text] == []


def test_a_wrong_primal_is_caught():
    case = random_programs.generate(0)
    case.expected[0] += 1e-6
    with pytest.raises(AssertionError, match="the primal is wrong"):
        case.check()


def test_a_nest_is_held_to_its_last_bit_and_to_its_gradient():
    cases = (array_nests.Case(seed, 1) for seed in range(100))
    case = next(x for x in cases if x.is_exact and x.request.is_reverse and x.arrays[0].is_active)
    program, array = enzyme_mlir.compile(case.text), case.arrays[0]
    point = next(x for x in case.points() if x.sizes["n"] > 3)
    case.check_at(program, point)
    point.tangents[array] += 1e-6
    with pytest.raises(AssertionError, match="the gradient is wrong"):
        case.check_at(program, point)
    point.outputs[array] = np.nextafter(point.outputs[array], 1)
    with pytest.raises(AssertionError, match="the primal is wrong"):
        case.check_at(program, point)
