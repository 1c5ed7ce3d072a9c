"""Generalised variational inference: any loss, any divergence, and a parametric family."""

from postbayes.variational.elbo import GeneralizedELBO
from postbayes.variational.functions import DeepGP, FunctionFit, GaussianWassersteinInference
from postbayes.variational.method import GVI
from postbayes.variational.result import VariationalPosterior

__all__ = [
    "GVI",
    "DeepGP",
    "FunctionFit",
    "GaussianWassersteinInference",
    "GeneralizedELBO",
    "VariationalPosterior",
]
