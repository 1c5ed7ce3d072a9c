"""A Normal-gamma regression, whose power posteriors and learning-rate rules have closed forms.

The tests hold the package to these, and the benchmarks use them where a sampler is too slow.
The rules work in the package's coordinates: the coefficients, and the log of the precision.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats


class Prior(NamedTuple):
    """The precision is Gamma(shape, shape·unit²), and a coefficient's sd is `spread` noise sds."""

    unit: float = 1.0
    spread: float = 100.0
    shape: float = 0.5


def model(x, y, unit=1.0, spread=100.0, shape=0.5):
    precision = numpyro.sample("precision", dist.Gamma(shape, shape * unit**2))
    sigma = 1 / jnp.sqrt(precision)
    intercept = numpyro.sample("intercept", dist.Normal(0, spread * sigma))
    slopes = numpyro.sample("slopes", dist.Normal(0, spread * sigma).expand([x.shape[1]]))
    numpyro.sample("y", dist.Normal(intercept + x @ slopes, sigma), obs=y)


class NormalGamma(NamedTuple):
    """τ is Gamma(shape, rate), and the coefficients are Normal with covariance `cov` / τ."""

    mean: np.ndarray
    cov: np.ndarray
    shape: np.ndarray
    rate: np.ndarray

    @property
    def modal_precision(self):
        """At the joint mode of the coefficients and log τ."""
        return (self.shape + self.mean.shape[-1] / 2) / self.rate


class Regression:
    def __init__(self, x, y, **prior):
        self.design, self.y = np.column_stack([np.ones(len(y)), x]), y
        self.prior = Prior(**prior)
        self.squares = self.design[:, :, None] * self.design[:, None, :]

    def posterior(self, rate, counts=None):
        """One posterior for each line of `counts`, which says how often each row is used."""
        unit, spread, shape = self.prior
        weights = rate * (np.ones(len(self.y)) if counts is None else counts)
        ridge = np.eye(self.design.shape[1]) / spread**2
        cov = np.linalg.inv(np.tensordot(weights, self.squares, 1) + ridge)
        moment = weights * self.y @ self.design
        mean = np.einsum("...ij,...j", cov, moment)
        scatter = weights @ self.y**2 - np.sum(mean * moment, -1)
        return NormalGamma(mean, cov, shape + weights.sum(-1) / 2, shape * unit**2 + scatter / 2)

    def draws(self, rate, rng, size=4000):
        post = self.posterior(rate)
        precision = rng.gamma(post.shape, 1 / post.rate, size)
        noise = rng.normal(size=(size, len(post.mean))) @ np.linalg.cholesky(post.cov).T
        return {"slopes": (post.mean + noise / np.sqrt(precision)[:, None])[:, 1:]}

    def held_out_log_densities(self, rate):
        post = self.posterior(rate, 1 - np.eye(len(self.y)))
        center, leverage = np.sum(post.mean * self.design, 1), (post.cov * self.squares).sum((1, 2))
        scale = np.sqrt(post.rate / post.shape * (1 + leverage))
        return stats.t.logpdf(self.y, 2 * post.shape, center, scale)

    def curvature_and_variance(self, rate):
        """J and V of the summed log loss, at the mode."""
        post = self.posterior(rate)
        tau, residuals = post.modal_precision, self.y - self.design @ post.mean
        pulls = -tau * residuals[:, None] * self.design
        gradients = np.column_stack([pulls, (tau * residuals**2 - 1) / 2])
        cross, corner = pulls.sum(0)[:, None], tau * residuals @ residuals / 2
        curvature = np.block([[tau * self.squares.sum(0), cross], [cross.T, corner]])
        return curvature, len(self.y) * np.cov(gradients.T, ddof=0)

    def invariant_trace(self):
        rate = 1.0
        for _ in range(6):
            post, (curvature, variance) = self.posterior(rate), self.curvature_and_variance(rate)
            cov = np.zeros_like(curvature)
            cov[:-1, :-1] = post.cov / post.modal_precision
            cov[-1, -1] = 1 / (post.modal_precision * post.rate)
            rate = np.sum(cov * curvature) / np.sum(cov * variance)
        return rate

    def information_matching(self):
        curvature, variance = self.curvature_and_variance(self.invariant_trace())
        return np.trace(curvature @ np.linalg.solve(variance, curvature)) / np.trace(curvature)

    def information_gain(self):
        unit, spread, shape = self.prior
        tau, tau_squared = unit**-2, (1 + 1 / shape) * unit**-4
        lengths = np.sum(self.design**2, 1)
        blur = spread**2 * lengths  # The prior variance of a row's mean, in noise variances.

        def gain(second, fourth):
            # With z = √τ·(y − mean), the squared score is τz²‖x‖² + (1 − z²)²/4.
            z2 = tau * second + blur
            z4 = tau_squared * fourth + 6 * tau * second * blur + 3 * blur**2
            return np.sum(lengths * (tau_squared * second + tau * blur) + (1 - 2 * z2 + z4) / 4)

        post = self.posterior(1.0)
        m2, s2 = (self.design @ post.mean) ** 2, 1 / post.modal_precision
        return np.sqrt(gain(m2 + s2, m2**2 + 6 * m2 * s2 + 3 * s2**2) / gain(self.y**2, self.y**4))

    def sequential_losses(self, rate, num_seen=None):
        """Each row's expected log loss, given the rows before it, or the first `num_seen`."""
        rows = np.arange(len(self.y))
        post = self.posterior(
            rate, 1.0 * (rows < (rows if num_seen is None else num_seen)[:, None])
        )
        residuals = self.y - np.sum(post.mean * self.design, 1)
        squared = post.shape / post.rate * residuals**2 + (post.cov * self.squares).sum((1, 2))
        return (np.log(2 * np.pi * post.rate) - special.digamma(post.shape) + squared) / 2

    def safe_bayes(self):
        """With an update after every row, where the package has twelve in all."""
        first = min(2 * (self.design.shape[1] + 1) + 2, len(self.y) // 4)
        return min(2.0 ** -np.arange(9), key=lambda r: self.sequential_losses(r)[first:].sum())

    def bootstrap_calibration(self, rng, level=0.95, num_resamples=500, slopes_only=False):
        """With Laplace's approximation to each resample's posterior, as in the package."""
        n = len(self.y)
        counts = rng.multinomial(n, np.full(n, 1 / n), num_resamples).astype(float)
        rate = self.invariant_trace()
        for _ in range(5):
            full, each = self.posterior(rate), self.posterior(rate, counts)
            sds = np.sqrt(np.einsum("bii,b->bi", each.cov, 1 / each.modal_precision))
            log_ratio = np.log(each.modal_precision / full.modal_precision)
            misses = np.column_stack(
                [
                    (each.mean - full.mean) / sds,
                    log_ratio * np.sqrt(each.modal_precision * each.rate),
                ]
            )
            needed = np.quantile(abs(misses[:, 1:-1] if slopes_only else misses), level, axis=0)
            rate *= (stats.norm.ppf((1 + level) / 2) / needed.max()) ** 2
        return rate
