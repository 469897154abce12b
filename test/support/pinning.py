"""Compiling for vector registers of a given width, whichever this CPU has."""

from dataclasses import replace
from unittest import mock

from enzyme_mlir.passes import targets


def vector_registers(bits):
    """Return a context in which the stages take the host's registers to be so wide."""
    target = replace(targets.host(), vector_bits=bits, registers=32 if bits == 512 else 16)
    return mock.patch.object(targets, "host", lambda: target)
