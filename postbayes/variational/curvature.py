"""What the Gibbs posterior's shape says of a belief: how to steer it, and if it has collapsed."""

from __future__ import annotations

import jax
import numpy as np

from postbayes.compilation import Program
from postbayes.model.newton import derivatives

MAX_STEERED = 300
NUM_PROBES = 16


def cholesky_of(factor: np.ndarray) -> np.ndarray:
    """Of factor·factorᵀ. A QR factorisation keeps the digits that forming it would lose."""
    sds = np.linalg.norm(factor, axis=1)
    triangle = np.linalg.qr((factor / sds[:, None]).T).R.T
    return sds[:, None] * triangle * np.sign(np.diag(triangle))


def ridges(energy: Program, point: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """A Cholesky factor of the covariance that the Hessian implies, in conditional sds.

    Away from a mode the Hessian may bend either way, so only its eigenvalues' sizes are used, and
    the prior's `spread` keeps them from 0.
    """
    hessian = np.asarray(_hessian(energy, point))
    if not np.isfinite(hessian).all():
        return np.eye(point.size)
    scale = (np.abs(np.diag(hessian)) + spread**-2) ** -0.5
    sizes, axes = np.linalg.eigh(scale[:, None] * hessian * scale)
    precision = axes * np.abs(sizes) @ axes.T + np.diag((scale / spread) ** 2 + 1e-12)
    conditional = np.diag(precision) ** -0.5
    sizes, axes = np.linalg.eigh(conditional[:, None] * precision * conditional)
    return cholesky_of(axes / np.sqrt(np.maximum(sizes, 1e-13)))


def relative_width(energy: Program, points: np.ndarray) -> float:
    """About 1 for the Gibbs posterior's draws, whose energy is d/2 above that at their centre."""
    center = points.mean(0)
    probes = np.vstack([center, points[:NUM_PROBES], 2 * center - points[:NUM_PROBES]])
    values = energy.map(probes)
    with np.errstate(invalid="ignore"):
        return float(np.sqrt(2 * np.abs(values[1:].mean() - values[0]) / center.size))


@jax.jit
def _hessian(energy: Program, point: jax.Array) -> jax.Array:
    return derivatives(energy, point)[2]
