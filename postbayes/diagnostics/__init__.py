"""How far a posterior can be trusted."""

from postbayes.diagnostics.comparison import Comparison, compare
from postbayes.diagnostics.contamination import contamination_curve
from postbayes.diagnostics.distances import kl_divergence, total_variation
from postbayes.diagnostics.drift import MartingaleCheck, martingale_check
from postbayes.diagnostics.gradient_discrepancy import kernel_gradient_discrepancy
from postbayes.diagnostics.leave_one_out import LeaveOneOut, loo
from postbayes.diagnostics.sensitivity import Influence, influence
from postbayes.diagnostics.simulation import coverage

__all__ = [
    "Comparison",
    "Influence",
    "LeaveOneOut",
    "MartingaleCheck",
    "compare",
    "contamination_curve",
    "coverage",
    "influence",
    "kernel_gradient_discrepancy",
    "kl_divergence",
    "loo",
    "martingale_check",
    "total_variation",
]
