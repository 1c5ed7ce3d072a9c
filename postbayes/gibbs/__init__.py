"""Gibbs posteriors by MCMC, the optimistically weighted likelihood, and generalised ABC."""

from postbayes.gibbs.abc import GeneralizedABC
from postbayes.gibbs.method import GibbsPosterior
from postbayes.gibbs.optimistic import OptimisticFit, OptimisticLikelihood

__all__ = ["GeneralizedABC", "GibbsPosterior", "OptimisticFit", "OptimisticLikelihood"]
