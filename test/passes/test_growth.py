"""The work of a stage, counted in calls, grows no faster than the program."""

from unittest import mock

import pytest

import enzyme_mlir
from benchmarks import growth
from enzyme_mlir.analysis import privatizable
from enzyme_mlir.codegen.parallel import parallelize
from enzyme_mlir.compiling import compiling
from enzyme_mlir.ir import walk
from enzyme_mlir.passes.manager import run_pipeline


def calls(source, stage, module, name):
    parsed = enzyme_mlir.parse(source)
    with mock.patch.object(module, name, wraps=getattr(module, name)) as spy, compiling():
        run_pipeline(parsed.operation, [f"enzyme-{stage}"])
    return spy.call_count


@pytest.mark.parametrize(
    ("family", "size", "stage", "module", "name", "most"),
    [
        (growth.nests_on_one_buffer, 3, "parallelize-loops", privatizable, "_covers", 3.5),
        (growth.nest_on_buffers, 7, "parallelize-loops", parallelize, "_Draft", 1),
        (growth.nested_branches, 20, "expand-requests", walk, "blocks", 3),
    ],
)
def test_three_times_the_program(family, size, stage, module, name, most):
    small, large = (calls(family(n), stage, module, name) for n in (size, 3 * size))
    assert 0 < large <= most * small


@pytest.mark.parametrize("family", growth.FAMILIES.values(), ids=growth.FAMILIES)
def test_the_benchmark_has_valid_programs(family):
    enzyme_mlir.parse(family.source(12))
