"""What holds for every test: how hard LLVM works, and which tests need JAX."""

import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
from llvm_effort import unoptimised

from enzyme_mlir.checking.checks import Checker

ABOUT_MACHINE_CODE = {"backends", "codegen", "fuzz", "manual", "runtime"}
"""The subject of the other folders is the IR that LLVM is given."""

ON_XLA = ("test/jax/*", "test/autodiff/stablehlo/*", "test_*against_jax.py")

# A shell's background job starts with Ctrl-C ignored, and its tests would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if any(map(item.path.match, ON_XLA)):
            item.add_marker("jax")


def pytest_addoption(parser):
    parser.addoption("--optimise", action="store_true", help="Run LLVM's optimiser in every folder")


@pytest.fixture(autouse=True, scope="module")
def only_tests_of_machine_code_are_optimised(request):
    folder = request.path.relative_to(Path(__file__).parent).parts[0]
    is_wanted = folder in ABOUT_MACHINE_CODE or request.config.getoption("optimise")
    with nullcontext() if is_wanted else unoptimised():
        yield


@pytest.fixture(autouse=True)
def only_first_derivatives_are_optimised(monkeypatch):
    """Within `check_derivatives`, that is. `tools/fuzz` optimises the higher ones too."""

    def check(checker, subject, point, usual=Checker.check):
        with nullcontext() if subject.title.startswith("@") else unoptimised():
            usual(checker, subject, point)

    monkeypatch.setattr(Checker, "check", check)
