"""Posteriors in closed form."""

from postbayes.conjugate.method import ConjugatePosterior
from postbayes.conjugate.result import ConjugateFit

__all__ = ["ConjugateFit", "ConjugatePosterior"]
