"""The copula update of Hahn, Martin and Walker (2018), for standardised data.

Each observation enters only through t = Φ⁻¹(v), where v is its predictive's cdf at it.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri
from scipy import special

from postbayes.caching import compiled

CLIP = 1e-6
"""Probabilities are kept this far from 0 and 1, as in the code of Fong, Holmes and Walker."""


def step_sizes(first: int, count: int) -> np.ndarray:
    """aᵢ for `count` observations, from number `first`, which counts from 1."""
    numbers = first + np.arange(count, dtype=float)
    return (2 - 1 / numbers) / (numbers + 1)


def normal_scores(v: Any) -> np.ndarray:
    return special.ndtri(np.clip(v, CLIP, 1 - CLIP))


def update(log_pdf: Any, cdf: Any, t: Any, a: Any, rho: Any) -> tuple[jax.Array, jax.Array]:
    z = ndtri(jnp.clip(cdf, CLIP, 1 - CLIP))
    u = (z - rho * t) / jnp.sqrt(1 - rho**2)
    copula = jnp.exp((z**2 - u**2) / 2) / jnp.sqrt(1 - rho**2)
    conditional = jnp.clip(ndtr(u), CLIP, 1 - CLIP)
    return log_pdf + jnp.log1p(a * (copula - 1)), cdf + a * (conditional - cdf)


def first_predictive(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return -(x**2 + np.log(2 * np.pi)) / 2, special.ndtr(x)


@compiled
def _learn(log_pdf: Any, cdf: Any, sizes: Any, rho: Any) -> tuple[jax.Array, jax.Array]:
    def step(carry: Any, row: Any) -> Any:
        (log_pdf, cdf), (number, a) = carry, row
        t = ndtri(jnp.clip(cdf[number], CLIP, 1 - CLIP))
        return update(log_pdf, cdf, t, a, rho), (log_pdf[number], t)

    return jax.lax.scan(step, (log_pdf, cdf), (jnp.arange(len(sizes)), sizes))[1]


def learn(data: np.ndarray, rho: float) -> tuple[jax.Array, jax.Array]:
    """Each observation's log density under the predictive from those before it, and its t."""
    return _learn(*first_predictive(data), step_sizes(1, len(data)), rho)


@compiled
def _replay(log_pdf: Any, cdf: Any, scores: Any, sizes: Any, rho: Any) -> Any:
    def step(carry: Any, row: Any) -> Any:
        return update(*carry, *row, rho), None  # type: ignore[call-arg]

    return jax.lax.scan(step, (log_pdf, cdf), (scores, sizes))[0]


def evaluate(x: np.ndarray, scores: np.ndarray, rho: float) -> tuple[jax.Array, jax.Array]:
    """The log pdf and the cdf at `x`, after the observations whose t are `scores`."""
    return _replay(*first_predictive(x), scores, step_sizes(1, len(scores)), rho)
