"""Posteriors from resampling: of the rows that were seen, or of those that were not."""

from postbayes.resampling.bagging import BayesBag
from postbayes.resampling.bootstrap import PosteriorBootstrap
from postbayes.resampling.copula import CopulaDensity, CopulaFit, DensityDraws
from postbayes.resampling.martingale import MartingalePosterior, predictive_resampling

__all__ = [
    "BayesBag",
    "CopulaDensity",
    "CopulaFit",
    "DensityDraws",
    "MartingalePosterior",
    "PosteriorBootstrap",
    "predictive_resampling",
]
