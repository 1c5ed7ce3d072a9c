"""The martingale posterior of a density on the line."""

from postbayes.resampling.copula.draws import DensityDraws
from postbayes.resampling.copula.method import CopulaDensity, CopulaFit

__all__ = ["CopulaDensity", "CopulaFit", "DensityDraws"]
