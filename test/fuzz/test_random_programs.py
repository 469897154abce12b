"""A few random programs. `tools/fuzz` runs any number of them."""

import subprocess
import sys
from pathlib import Path

import pytest
import random_programs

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


def test_a_seed_decides_its_program():
    first, again, other = (str(random_programs.generate(seed)) for seed in (5, 5, 6))
    assert first == again != other


def test_programs_use_every_feature():
    text = "".join(random_programs.generate(seed).text for seed in range(200))
    assert [feature for feature in FEATURES.split() if feature not in text] == []


def test_a_wrong_primal_is_caught():
    case = random_programs.generate(0)
    case.expected[0] += 1e-6
    with pytest.raises(AssertionError, match="the primal is wrong"):
        case.check()
