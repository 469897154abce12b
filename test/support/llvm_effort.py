"""LLVM's optimiser takes a third of the time of a test whose subject is the IR that it is given."""

from unittest import mock

from enzyme_mlir.runtime import engines


def unoptimised():
    """Return a context in which programs are compiled at -O0. The runtime keeps its own level."""

    def engine_for(module, opt_level, usual=engines.engine_for):
        return usual(module, 0 if opt_level == 3 else opt_level)

    return mock.patch.object(engines, "engine_for", engine_for)
