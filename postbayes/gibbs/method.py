"""`GibbsPosterior`: the front door to a robust posterior."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal

import jax
import numpy as np

from postbayes import progress
from postbayes.gibbs.attempt import Attempt
from postbayes.gibbs.calibration import Plan, calibrate
from postbayes.gibbs.checks import doubts
from postbayes.gibbs.evenness import uneven_sites
from postbayes.gibbs.result import as_posterior
from postbayes.gibbs.rules import apply_rule
from postbayes.gibbs.scoring import Scoring
from postbayes.inputs import (
    check_count,
    check_result_size,
    copy_mappings,
    in_float64,
    seed_words,
    warn,
)
from postbayes.learning_rates.base import Rule
from postbayes.losses.base import LossLike
from postbayes.losses.log_gamma import SCALAR_GAMMA, LogGammaDivergence
from postbayes.losses.simulation import NUM_SIMULATIONS
from postbayes.model import sites
from postbayes.model.freezing import frozen_losses
from postbayes.model.target import Target
from postbayes.posterior import Posterior
from postbayes.samplers.base import RunSize, Sampler
from postbayes.samplers.nuts import NUTS

PILOT_WARMUP, PILOT_SAMPLES = 150, 300

FALLBACK_GAMMA = 0.1
"""Still ignores gross outliers, and holds a scale up with as many parameters as rows."""

GAMMAS = SCALAR_GAMMA, 0.25, FALLBACK_GAMMA
"""An automatic γ is the first of these at which the model's own rows get fairly even weights."""


@dataclass(frozen=True)
class GibbsPosterior:
    r"""A robust, calibrated posterior for a NumPyro model, with nothing to tune.

    It samples the Gibbs posterior of Bissiri, Holmes and Walker (2016),

    .. math:: \pi_n(\theta) \propto \pi(\theta) \exp(-\lambda L(\theta)).

    It searches for the modes from many starts, chooses λ at the best one so that intervals have
    the right width, and runs NUTS from there. It issues a `PostBayesWarning` when the result
    should not be trusted.

    Parameters
    ----------
    model : callable
        A NumPyro model whose latent sites are continuous.
    loss : loss, function or dict of them by site
        A site that a dict leaves out keeps its likelihood. The default is anchored to the
        training rows. ``NegLogLikelihood()`` with ``learning_rate=1.0`` is ordinary Bayes.
    learning_rate : "auto", float, dict of floats by site, or rule
        λ, at least 0. A site that a dict leaves out gets 1. The rules are in
        ``pb.learning_rates``, and "auto" is ``InvariantTrace()``.
    sampler : "auto" or one of pb.samplers
        "auto" is NUTS. For a loss that simulates, see the notes.
    num_samples, num_warmup : int
        Iterations kept, and discarded first, in each chain.
    num_chains : int
    seed : int or JAX key
    progress : bool
        Whether a stage that lasts over three seconds shows a progress bar.

    Notes
    -----
    The default suits a model that is right for the bulk of the data. It does not repair
    overdispersion, and random label flips still bias it. Logistic regression with a strong signal
    needs a weakly informative prior. It fails with two rows or fewer for each latent effect, with
    40% ties, and with mixture components of 15% or less. With over 300 parameters, or under five
    rows a parameter in a large or hierarchical model, pilot runs replace the search: `modes` is
    then None, and outliers at extreme covariates may be fitted and not flagged.

    With a loss that simulates, NUTS freezes m independent simulations for each row. It targets
    :math:`\pi \exp(-\lambda \hat L)`, the Gibbs posterior of that one estimate of the loss. For
    an unbiased estimate, this lies :math:`1/\sqrt{m}` to :math:`2/\sqrt{m}` posterior sds from
    :math:`\pi_n`, whatever n is. A location-scale law and its like freeze their noise. Counts,
    mixtures and Gamma-like laws freeze draws at the best mode and reweight them. That is accurate
    only near the mode, and widens intervals by a share of about 2/m.
    `postbayes.samplers.ZigZag` targets :math:`\pi_n` itself.

    Examples
    --------
    >>> import numpyro, numpyro.distributions as dist
    >>> import postbayes as pb
    >>> def model(y):
    ...     mean = numpyro.sample("mean", dist.Normal(0, 100))
    ...     sd = numpyro.sample("sd", dist.HalfNormal(10))
    ...     numpyro.sample("y", dist.Normal(mean, sd), obs=y)
    >>> y = [9.1, 10.4, 9.8, 11.0, 10.1, 8.7, 10.9, 9.5, 10.6, 9.9, 11.4, 8.9, 1030.0]
    >>> post = pb.GibbsPosterior(model).fit(y)
    >>> round(post.summary().loc["mean", "median"]), post.outliers.tolist()
    (10, [12])
    """

    model: Callable[..., Any]
    _: KW_ONLY
    loss: LossLike | Mapping[str, LossLike] = LogGammaDivergence()  # noqa: RUF009 (immutable)
    learning_rate: float | Mapping[str, float] | Rule | Literal["auto"] = "auto"
    sampler: Sampler | Literal["auto"] = "auto"
    num_samples: int = 1000
    num_warmup: int = 500
    num_chains: int = 4
    seed: int | jax.Array = 0
    progress: bool = True

    def __post_init__(self) -> None:
        sites.check_model(self.model)
        sites.read_losses(self.loss)
        if isinstance(self.learning_rate, str | type) and self.learning_rate != "auto":
            raise ValueError(
                '`learning_rate` must be "auto", a number or a rule, such as '
                f"pb.learning_rates.SafeBayes(); got {self.learning_rate!r}."
            )
        if not isinstance(self.learning_rate, str | Rule):
            sites.check_rates(self.learning_rate)
        if not (isinstance(self.sampler, Sampler) or self.sampler == "auto"):
            raise ValueError(
                f'`sampler` must be "auto" or a sampler, such as pb.samplers.NUTS(); '
                f"got {self.sampler!r}."
            )
        check_count("num_samples", self.num_samples, 4)
        check_count("num_warmup", self.num_warmup, 0)
        check_count("num_chains", self.num_chains, 1)
        seed_words(self.seed)
        copy_mappings(self, "loss", "learning_rate")

    @in_float64
    def fit(self, /, *args: Any, **kwargs: Any) -> Posterior:
        """Fit the model to data.

        Parameters
        ----------
        *args, **kwargs
            The model's arguments: lists, NumPy or JAX arrays, or pandas objects. NaN in an
            observation marks it as missing. A subsampling plate takes all its rows.

        Returns
        -------
        Posterior

        Raises
        ------
        ValueError
            For inf, NaN in a covariate, empty data, an observation outside its support, shapes
            that would broadcast, a discrete latent site, or a model with no data term.
        """
        return self._fit(Target.of(self.model, args, kwargs))

    def _fit(self, target: Target) -> Posterior:
        num_values = self.num_chains * self.num_samples * target.layout.size
        check_result_size("The draws", num_values, "Lower num_samples or num_chains.")
        rng = np.random.default_rng(seed_words(self.seed))
        with progress.shown(self.progress):
            attempt = self._attempt(target, rng)
        posterior = as_posterior(attempt, self, int(rng.integers(2**63)))
        for message in doubts(attempt, posterior.modes or ()):
            warn(message)
        return posterior

    def _attempt(self, target: Target, rng: np.random.Generator) -> Attempt:
        sampler = NUTS() if isinstance(self.sampler, str) else self.sampler
        sample = (sampler if isinstance(sampler, NUTS) else NUTS())._sample
        # A sampler that simulates afresh may use few draws. The search and the rate need more.
        least_draws = NUM_SIMULATIONS if sampler._simulates_afresh else 0
        freeze = partial(frozen_losses, seed=sum(seed_words(self.seed)), least_draws=least_draws)
        pilot_size = RunSize(self.num_chains, PILOT_WARMUP, PILOT_SAMPLES)
        pilot = partial(sample, size=pilot_size, rng=rng, stage="Pilot run")

        rule = self.learning_rate if isinstance(self.learning_rate, Rule) else None
        rate = "auto" if rule else self.learning_rate

        def run(scoring: Scoring, plan: Plan) -> Attempt:
            if rule:
                plan = apply_rule(rule, target, scoring, plan, pilot, rng)
            size = RunSize(self.num_chains, self.num_warmup, self.num_samples)
            draws = sampler._draw(target, plan.losses, plan.rates, plan.start, size, rng)
            return Attempt.of(target, scoring, plan, draws, rng)

        def prepare(gamma: float) -> tuple[Scoring, Plan]:
            scoring = Scoring.of(target, self.loss, rate, gamma / SCALAR_GAMMA, freeze)
            return scoring, calibrate(target, scoring, pilot, rng)

        for gamma in GAMMAS:
            scoring, plan = prepare(gamma)
            if not (scoring.has_auto_gamma and uneven_sites(target, plan)):
                break
        can_lower = scoring.has_auto_gamma and gamma > FALLBACK_GAMMA
        if not (plan.is_collapsed and can_lower):
            attempt = run(scoring, plan)
            if not (attempt.collapsed_sites and can_lower):
                return attempt
        warn(
            f"At the default gamma the fit ignored most rows, so it was repeated at gamma = "
            f"{FALLBACK_GAMMA}, which is less robust. Ties, many parameters, or far more spread "
            "than the model allows cause this. Look at .weights."
        )
        return run(*prepare(FALLBACK_GAMMA))
