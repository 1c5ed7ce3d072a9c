"""Post-Bayesian inference for NumPyro models."""

from postbayes import (
    datasets,
    diagnostics,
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
from postbayes.exact import GridPosterior, GridResult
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

__all__ = [
    "ChangepointDetector",
    "ChangepointFit",
    "ChangepointInfo",
    "ChangepointState",
    "ConjugateFit",
    "ConjugatePosterior",
    "EnsembleKalmanFilter",
    "EnsembleState",
    "ExponentialFamily",
    "GPFit",
    "GeneralizedABC",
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
    "datasets",
    "diagnostics",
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
