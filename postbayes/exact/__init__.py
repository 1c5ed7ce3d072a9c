"""Exact posteriors, by quadrature on a grid."""

from postbayes.exact.dual import Dual
from postbayes.exact.method import GridPosterior
from postbayes.exact.result import GridResult

__all__ = ["Dual", "GridPosterior", "GridResult"]
