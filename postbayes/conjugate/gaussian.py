"""The Gaussian prior, and its update by a quadratic loss."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
from scipy.linalg import solve_triangular

from postbayes.conjugate.quadratic import Quadratic, joined
from postbayes.distributions.intractable import unwrapped

SINGULAR = 1e-12
"""A direction is undetermined if its precision's root, free of units, is below this."""


class Gaussian(NamedTuple):
    """The covariance is `factor @ factor.T`."""

    mean: np.ndarray
    factor: np.ndarray

    @property
    def sd(self) -> np.ndarray:
        return np.linalg.norm(self.factor, axis=1)


class Prior(NamedTuple):
    """The precision is rootᵀ·root, which has no rows if the prior is flat."""

    mean: np.ndarray
    root: np.ndarray

    @classmethod
    def read(cls, prior: Any, size: int) -> Prior:
        if prior is None:
            return cls(np.zeros(size), np.zeros((0, size)))
        law = unwrapped(prior)
        if prior.shape() not in ((size,), *[()] * isinstance(law, dist.Normal)):
            raise ValueError(
                f"`prior` has shape {prior.shape()}, and the family has {size} parameters."
            )
        mean = np.broadcast_to(np.array(law.loc, float).ravel(), size)
        # What the user gave is still in their precision. NumPyro's Cholesky factor may not be.
        given = {name: np.array(v, float) for name, v in vars(law).items() if "_matrix" in name}
        with np.errstate(all="ignore"):
            try:
                if isinstance(law, dist.Normal):
                    root = np.diag(np.broadcast_to(np.array(law.scale, float), size) ** -1.0)
                elif "covariance_matrix" in given:
                    root = np.linalg.inv(np.linalg.cholesky(given["covariance_matrix"]))
                elif "precision_matrix" in given:
                    root = np.linalg.cholesky(given["precision_matrix"]).T
                else:
                    root = np.linalg.inv(np.array(law.scale_tril, float))
            except np.linalg.LinAlgError:
                root = np.full((size, size), np.nan)
        if not (np.isfinite(mean).all() and np.isfinite(root).all() and (np.diag(root) > 0).all()):
            raise ValueError("`prior` needs a finite mean and a positive definite covariance.")
        return cls(mean, root)

    def updated(self, loss: Quadratic, rate: float) -> Gaussian:
        """Σₙ = (Σ₀⁻¹ + 2λA)⁻¹ and μₙ = Σₙ(Σ₀⁻¹μ₀ − λv)."""
        root = joined(np.sqrt(2 * rate) * loss.root, self.root)
        if not len(self.root):
            lengths = np.linalg.norm(root, axis=0)
            if not lengths.all() or np.linalg.svd(root / lengths, compute_uv=False)[-1] < SINGULAR:
                raise ValueError(
                    "The data do not determine every parameter, so give a `prior`. There may be "
                    "too few distinct rows, a statistic that is constant or repeats others, or "
                    "data so far from 0, for their spread, that they need centring."
                )
        factor = solve_triangular(root, np.eye(len(root)))
        shift = self.root.T @ (self.root @ self.mean) - rate * loss.v
        return Gaussian(factor @ (shift @ factor), factor)


def check_prior(prior: Any) -> None:
    gaussians = dist.Normal, dist.MultivariateNormal, dist.LowRankMultivariateNormal
    if not (prior is None or isinstance(unwrapped(prior), gaussians)):
        raise ValueError(
            "`prior` must be None, a dist.Normal or a dist.MultivariateNormal, since only those "
            f"are conjugate; got {type(prior).__name__}. For bounds, give `constraint`. For any "
            "other prior, observe family(theta) in a model, and use pb.GibbsPosterior."
        )
