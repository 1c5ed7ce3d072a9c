"""Beliefs about functions: the deep GP and Gaussian Wasserstein inference."""

from postbayes.variational.functions.deep import DeepGP
from postbayes.variational.functions.result import FunctionFit
from postbayes.variational.functions.wasserstein import GaussianWassersteinInference

__all__ = ["DeepGP", "FunctionFit", "GaussianWassersteinInference"]
