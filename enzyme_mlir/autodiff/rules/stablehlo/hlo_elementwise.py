"""Elementwise ops. Their formulas are in `tblgen/StableHLO.td`."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.interface import Helper
from enzyme_mlir.autodiff.rules import elementwise
from enzyme_mlir.autodiff.rules.elementwise import register
from enzyme_mlir.autodiff.rules.stablehlo.common import ELEMENTWISE, lift
from enzyme_mlir.autodiff.rules.stablehlo.hlo_algebra import Algebra
from enzyme_mlir.ir import hlo

__all__ = ["Partials", "register"]


class Partials(elementwise.Partials):
    def algebra(self, driver: Helper, op: ir.Operation) -> Algebra:
        if op.name == "chlo.zeta" and driver.is_active(op.operands[0]):
            raise driver.refusal(op, "'chlo.zeta' has no derivative in its exponent")
        return Algebra(driver.algebra.strong_zero, hlo.SHARED_TIES in op.attributes)


@Batch.rules(*ELEMENTWISE, "stablehlo.cholesky", "stablehlo.fft", "stablehlo.triangular_solve")
def _batch_leading(b: Batch, op: ir.Operation) -> None:
    """These ops take any number of leading axes as they stand."""
    lift(b, op, range(len(op.operands)))
