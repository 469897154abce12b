"""The `nn` kernels and their derivatives on the emulated grid."""

import re

import numpy as np
import pytest
from cuda_support import Emulated, caller, random, request

from enzyme_mlir import nn

F64 = {"dtype": "f64"}
IMAGES = (None, 2, 6, 5)
KERNELS = {
    "conv": lambda: nn.conv("f", (None, 2, 3, 2), (3, 2, 3, 2), padding=1, **F64),
    "max_pool": lambda: nn.max_pool("f", IMAGES, 2, stride=1, **F64),
    "gather": lambda: nn.gather("f", (5, 4), (None,), **F64),
    "scatter": lambda: nn.scatter("f", (5, 4), (None,), **F64),
    "dropout": lambda: nn.dropout("f", IMAGES, 0.4, **F64),
}


def sample(type_, salt):
    if not type_.startswith("memref"):
        return 12345
    shape = [7 if x == "?" else int(x) for x in re.findall(r"(\d+|\?)x", type_)]
    values = np.roll(random(*shape), salt)
    return values if "f64" in type_ else (values * 100).astype(np.int64) % 5


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_and_both_derivatives_run_on_many_threads(name):
    kernel = KERNELS[name]()
    activities = " ".join("dup" if "f64" in x else "const" for x in kernel.types)
    doubled = [x for x in kernel.types for _ in range(1 + ("f64" in x))]
    gpu = Emulated(
        f"{kernel}\n"
        + caller("main_forward", request("fwddiff", "f", activities), doubled)
        + caller("main_reverse", request("autodiff", "f", activities), doubled),
        max_blocks=1,
    )
    for entry, kinds in (("f", kernel.types), ("main_forward", doubled), ("main_reverse", doubled)):
        gpu.agrees(*(sample(x, k) for k, x in enumerate(kinds)), name=entry)
        assert gpu.threads.count(1) <= (name == "conv") < gpu.threads.count(128), entry


def test_each_output_of_small_images_gets_a_thread():
    gpu = Emulated(str(nn.conv("f", (None, 1, 4, 4), (2, 1, 1, 1), **F64)))
    gpu.agrees(random(8, 2, 4, 4), random(8, 1, 4, 4), random(2, 1, 1, 1), name="f")
    assert min(gpu.threads) == 256


def test_threads_share_the_rows_of_a_scatter():
    gpu = Emulated(str(nn.scatter("f", (5,), (None,), **F64)), traced=True)
    gpu.agrees(random(5), random(300), np.arange(300) % 5, name="f")
    assert gpu.threads == [384, 384]
