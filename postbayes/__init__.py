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
    predictives,
    samplers,
    segments,
    weights,
)
from postbayes.alerts import PostBayesWarning
from postbayes.conjugate import ConjugateFit, ConjugatePosterior, GPFit, RobustGP
from postbayes.distributions.exponential import ExponentialFamily
from postbayes.distributions.intractable import Unnormalized
from postbayes.distributions.simulator import Simulator
from postbayes.exact import Dual, GridPosterior, GridResult
from postbayes.flows import ParticleFlow, ParticlePosterior, PredictivelyOrientedPosterior
from postbayes.gibbs import GeneralizedABC, GibbsPosterior, OptimisticFit, OptimisticLikelihood
from postbayes.model.handler import generalize
from postbayes.model.sites import loss_term
from postbayes.posterior import Mode, Posterior
from postbayes.resampling import (
    BayesBag,
    CopulaDensity,
    CopulaFit,
    DensityDraws,
    MartingalePosterior,
    PosteriorBootstrap,
    predictive_resampling,
)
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
    "BayesBag",
    "ChangepointDetector",
    "ChangepointFit",
    "ChangepointInfo",
    "ChangepointState",
    "ConjugateFit",
    "ConjugatePosterior",
    "CopulaDensity",
    "CopulaFit",
    "DeepGP",
    "DensityDraws",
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
    "MartingalePosterior",
    "Mode",
    "OptimisticFit",
    "OptimisticLikelihood",
    "ParticleFlow",
    "ParticlePosterior",
    "PostBayesWarning",
    "Posterior",
    "PosteriorBootstrap",
    "PredictivelyOrientedPosterior",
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
    "predictive_resampling",
    "predictives",
    "samplers",
    "segments",
    "weights",
]
