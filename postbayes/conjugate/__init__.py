"""Posteriors in closed form."""

from postbayes.conjugate.gp.method import RobustGP
from postbayes.conjugate.gp.result import GPFit
from postbayes.conjugate.method import ConjugatePosterior
from postbayes.conjugate.result import ConjugateFit

__all__ = ["ConjugateFit", "ConjugatePosterior", "GPFit", "RobustGP"]
