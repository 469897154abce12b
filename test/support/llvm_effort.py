"""LLVM's optimiser takes a third of the time of a test whose subject is the IR that it is given."""

from contextlib import contextmanager
from unittest import mock

from enzyme_mlir.backends.cpu import conversion
from enzyme_mlir.runtime import engines


def own_remarks_only():
    """Return a context in which LLVM's optimiser is not run a second time, for its remarks."""
    return mock.patch.object(conversion, "remark_on_llvm", lambda _: None)


@contextmanager
def unoptimised():
    """Compile programs at -O0. The runtime keeps its own level."""

    def engine_for(module, opt_level, usual=engines.engine_for):
        return usual(module, 0 if opt_level == 3 else opt_level)

    with mock.patch.object(engines, "engine_for", engine_for), own_remarks_only():
        yield
