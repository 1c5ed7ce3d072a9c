"""Models for what happens between two changepoints, for `ChangepointDetector`."""

from postbayes.streaming.changepoints.conjugate import BetaScored, Gaussian, Poisson
from postbayes.streaming.changepoints.matched import ScoreMatched

__all__ = ["BetaScored", "Gaussian", "Poisson", "ScoreMatched"]
