"""Where a stack of GPs starts: as the best single sparse GP from a small grid of them."""

from __future__ import annotations

import math
from functools import partial

import jax
import numpy as np

from postbayes.variational.functions.layers import Kernel, Layer
from postbayes.variational.functions.rows import Rows, in_blocks

MAX_ROWS = 2048
"""The start is found from this many rows at most."""

LENGTHSCALES = 2.0 ** np.arange(1, -7, -1)
"""In units of √inputs. From one that is too long, the descent takes all of y for noise."""

NOISES = 10 ** np.arange(0, -4.1, -0.5)

INNER_INDUCING, INNER_AMPLITUDE, INNER_SD = 30, 0.3, 0.03


def first_layers(
    rows: Rows, num_layers: int, num_inducing: int, is_robust: bool, rng: np.random.Generator
) -> tuple[list[Layer], float]:
    """The layers, and the noise variance. The inner ones start out as the identity."""
    chosen = np.sort(rng.permutation(len(rows.y))[:MAX_ROWS])
    X, y = rows.X[chosen], rows.y[chosen]
    inducing, kept = _centers(X, num_inducing, rng), np.ones(len(y), bool)
    if is_robust:
        kept = np.abs(y - np.median(y)) <= max(4, np.quantile(np.abs(y - np.median(y)), 0.5))
    for _ in range(1 + 2 * is_robust):
        last, noise_var, means = _best_single(inducing, X, y, kept, len(rows.y) / len(y))
        gaps = np.abs(y - means)
        kept = gaps <= 4 * max(math.sqrt(noise_var), np.median(gaps))

    pins, width = _centers(X, min(num_inducing, INNER_INDUCING), rng), X.shape[1]
    zeros = np.zeros((len(pins), width))
    kernel = Kernel(pins, np.full(width, math.log(width) / 2))
    # A layer moves its inputs by a share of the distance over which the last one varies.
    amplitudes = np.minimum(last.kernel.log_lengthscales, 0) + math.log(INNER_AMPLITUDE)
    inner = Layer(kernel, amplitudes, zeros, zeros + math.log(INNER_SD))
    return [*[inner] * (num_layers - 1), last], noise_var


def _centers(X: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    from scipy.cluster.vq import kmeans

    distinct = np.unique(X, axis=0)
    if len(distinct) <= count:
        return distinct
    return kmeans(distinct, rng.choice(distinct, count, replace=False))[0]


def _best_single(
    inducing: np.ndarray, X: np.ndarray, y: np.ndarray, kept: np.ndarray, share: float
) -> tuple[Layer, float, np.ndarray]:
    """By Titsias's (2009) bound on the `kept` rows. Also its noise, and its mean at every row."""
    y, width, best = y[kept], X.shape[1], []
    for lengthscale in math.sqrt(width) * LENGTHSCALES:
        kernel = Kernel(inducing, np.full(width, math.log(lengthscale)))
        features = in_blocks(partial(_features, kernel), X)
        heights, axes = np.linalg.eigh(features[kept].T @ features[kept])
        heights, pulls = np.maximum(heights, 0), y @ features[kept] @ axes
        noises = NOISES[:, None]
        misfit = y @ y - np.sum(pulls**2 / (heights + noises), 1) + len(y) - heights.sum()
        costs = misfit / NOISES + len(y) * np.log(NOISES) + np.log1p(heights / noises).sum(1)
        best.append((costs.min(), NOISES[costs.argmin()], kernel, features, heights, axes, pulls))
    _, noise_var, kernel, features, heights, axes, pulls = min(best, key=lambda each: each[0])
    means = axes @ (pulls / (heights + noise_var / share))
    root = np.linalg.cholesky(axes / (1 + share * heights / noise_var) @ axes.T)
    sds = np.diag(root)[:, None]
    layer = Layer(kernel, np.zeros(1), means[:, None], np.log(sds), root / sds)
    return layer, noise_var, features @ means


_features = jax.jit(Kernel.features)
