"""Posteriors that come from resampling the rows."""

from postbayes.resampling.bootstrap import PosteriorBootstrap

__all__ = ["PosteriorBootstrap"]
