"""A loss on a filter's one-step forecasts, in plain JAX so that it can be differentiated."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from postbayes.inputs import is_traced
from postbayes.losses.base import Loss
from postbayes.streaming.kalman.engine import Carry, Row, Settings, advance
from postbayes.streaming.kalman.weighing import farthest

MAX_TRACED_SENSORS = 3
"""Gaps in traced readings cannot be seen, so every subset of up to this many sensors is scored."""

OUTPUTS = ("predictions", "prediction_covs")


def forecasts(settings: Settings, carry: Carry, rows: Row) -> tuple[jax.Array, jax.Array]:
    settings = replace(settings, outputs=OUTPUTS)
    record = jax.lax.scan(lambda carry, row: advance(settings, carry, row), carry, rows)[1]
    return record.predictions, record.prediction_covs


def total_loss(loss: Loss, y: Any, means: Any, covs: Any, key: jax.Array) -> jax.Array:
    """Each row is scored under the forecast of the sensors that it has."""
    size, total = y.shape[1], jnp.zeros((), jnp.result_type(means))
    is_seen = ~(jnp if is_traced(y) else np).isnan(y)
    if not is_traced(y):
        patterns = np.unique(is_seen, axis=0)
    elif size <= MAX_TRACED_SENSORS:
        patterns = np.array(list(itertools.product([False, True], repeat=size)))
    else:
        patterns = np.ones((1, size), bool)
    limit = farthest(total.dtype) * jnp.sqrt(jnp.diagonal(covs, axis1=1, axis2=2))
    near = jax.lax.stop_gradient((means - limit, means + limit))
    readings = jnp.where(is_seen, jnp.clip(jnp.nan_to_num(y), *near), jax.lax.stop_gradient(means))
    for number, pattern in enumerate(patterns[patterns.any(1)]):
        matches, seen = (is_seen == pattern[None]).all(1), np.flatnonzero(pattern)
        at = slice(None) if is_traced(y) else np.flatnonzero(matches)
        mean, cov, value = means[at][:, seen], covs[at][:, seen][:, :, seen], readings[at][:, seen]
        if len(seen) == 1:
            law, value = dist.Normal(mean[:, 0], jnp.sqrt(cov[:, 0, 0])), value[:, 0]
        else:
            law = dist.MultivariateNormal(mean, cov)
        own_key = jax.random.fold_in(key, number)
        total += loss.total(law, value, row_weights=1.0 * matches[at], key=own_key)
    return total
