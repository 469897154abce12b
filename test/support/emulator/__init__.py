"""A device without a GPU, for tests: it runs the lowered kernels on the CPU, thread by thread."""

from emulator.device import Emulator

__all__ = ["Emulator"]
