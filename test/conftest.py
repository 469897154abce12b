"""What holds for every test."""

from contextlib import nullcontext

import pytest
from llvm_effort import unoptimised

from enzyme_mlir.checking.checks import Checker


@pytest.fixture(autouse=True)
def only_first_derivatives_are_optimised(monkeypatch):
    """Within `check_derivatives`, that is. `tools/fuzz` optimises the higher ones too."""

    def check(checker, subject, point, usual=Checker.check):
        with nullcontext() if subject.title.startswith("@") else unoptimised():
            usual(checker, subject, point)

    monkeypatch.setattr(Checker, "check", check)
