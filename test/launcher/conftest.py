"""A mock driver whose device is the emulator, and a program on it."""

import gc

import mock_driver
import pytest
from cuda_support import plan_of
from emulator import Emulator
from sample_program import SOURCE

from enzyme_mlir import launcher
from enzyme_mlir.launcher import driver


@pytest.fixture
def mock():
    mock_driver.install()
    driver._open.cache_clear()
    state = mock_driver.Driver.current = mock_driver.Driver()
    lowered, plan = plan_of(SOURCE)
    state.memory = state.devices[plan.ptx] = Emulator(lowered, memory=1 << 26)
    yield state
    # The library cannot be unloaded, so later tests find a driver without a device.
    state.failures = {"cuInit": mock_driver.NO_DEVICE}
    driver._open.cache_clear()
    driver._in_use.clear()
    gc.collect()
    assert not any(state.depths.values())
    assert not state.events
    assert not state.memory.buffers


@pytest.fixture
def program(mock):
    return launcher.Program(plan_of(SOURCE)[1])
