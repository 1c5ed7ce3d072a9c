"""Post-Bayesian inference for NumPyro models."""

from postbayes import (
    datasets,
    diagnostics,
    divergences,
    families,
    kernels,
    learning_rates,
    losses,
    plot,
    samplers,
    segments,
    weights,
)
from postbayes.conjugate import ConjugateFit, ConjugatePosterior, GPFit, RobustGP
from postbayes.distributions.exponential import ExponentialFamily
from postbayes.distributions.intractable import Unnormalized
from postbayes.distributions.simulator import Simulator
from postbayes.exact import Dual, GridPosterior, GridResult
from postbayes.gibbs import GeneralizedABC, GibbsPosterior, OptimisticFit, OptimisticLikelihood
from postbayes.inputs import PostBayesWarning
from postbayes.model.handler import generalize
from postbayes.model.sites import loss_term
from postbayes.posterior import Mode, Posterior
from postbayes.resampling import PosteriorBootstrap
from postbayes.streaming import (
    ChangepointDetector,
    ChangepointFit,
    ChangepointInfo,
    ChangepointState,
    EnsembleKalmanFilter,
    EnsembleState,
    KalmanFilter,
    KalmanInfo,
    KalmanResult,
    KalmanState,
)
from postbayes.variational import (
    GVI,
    DeepGP,
    FunctionFit,
    GaussianWassersteinInference,
    GeneralizedELBO,
    VariationalPosterior,
)

__all__ = [
    "GVI",
    "ChangepointDetector",
    "ChangepointFit",
    "ChangepointInfo",
    "ChangepointState",
    "ConjugateFit",
    "ConjugatePosterior",
    "DeepGP",
    "Dual",
    "EnsembleKalmanFilter",
    "EnsembleState",
    "ExponentialFamily",
    "FunctionFit",
    "GPFit",
    "GaussianWassersteinInference",
    "GeneralizedABC",
    "GeneralizedELBO",
    "GibbsPosterior",
    "GridPosterior",
    "GridResult",
    "KalmanFilter",
    "KalmanInfo",
    "KalmanResult",
    "KalmanState",
    "Mode",
    "OptimisticFit",
    "OptimisticLikelihood",
    "PostBayesWarning",
    "Posterior",
    "PosteriorBootstrap",
    "RobustGP",
    "Simulator",
    "Unnormalized",
    "VariationalPosterior",
    "datasets",
    "diagnostics",
    "divergences",
    "families",
    "generalize",
    "kernels",
    "learning_rates",
    "loss_term",
    "losses",
    "plot",
    "samplers",
    "segments",
    "weights",
]
