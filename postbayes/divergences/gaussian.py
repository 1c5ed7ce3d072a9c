"""Closed forms for two Gaussians. Diagonal ones cost O(d), and full ones O(d³)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag, solve_triangular


class Gaussian(NamedTuple):
    """`root` holds the sds, or a lower Cholesky factor of the covariance."""

    mean: jax.Array
    root: jax.Array

    @classmethod
    def joined(cls, parts: Sequence[Gaussian]) -> Gaussian:
        """Independent blocks as one law."""
        mean = jnp.concatenate([part.mean for part in parts])
        if all(part.is_diagonal for part in parts):
            return cls(mean, jnp.concatenate([part.root for part in parts]))
        return cls(mean, block_diag(*(part.dense().root for part in parts)))

    @property
    def is_diagonal(self) -> bool:
        return self.root.ndim == self.mean.ndim

    @property
    def sds(self) -> jax.Array:
        return self.root if self.is_diagonal else jnp.linalg.norm(self.root, axis=-1)

    @property
    def pivots(self) -> jax.Array:
        return self.root if self.is_diagonal else jnp.diagonal(self.root, axis1=-2, axis2=-1)

    @property
    def entropy(self) -> jax.Array:
        return jnp.sum(jnp.log(self.pivots) + jnp.log(2 * jnp.pi * jnp.e) / 2, -1)

    def dense(self) -> Gaussian:
        return Gaussian(self.mean, jnp.diag(self.root)) if self.is_diagonal else self

    def at(self, noise: jax.Array) -> jax.Array:
        """The points that standard Normal `noise`, shaped (..., d), stands for."""
        return self.mean + (noise * self.root if self.is_diagonal else noise @ self.root.T)

    def standardized(self, gaps: jax.Array) -> jax.Array:
        """root⁻¹ · gaps, for one vector or a stack of them."""
        if self.is_diagonal:
            return gaps / self.root
        return solve_triangular(self.root, gaps.T, lower=True).T

    def log_density(self, points: jax.Array) -> jax.Array:
        squares = self.standardized(points - self.mean) ** 2
        return jnp.sum(1 - squares, -1) / 2 - self.entropy

    def relative_to(self, other: Gaussian) -> Gaussian:
        """In the coordinates in which `other` is standard Normal."""
        root = self.root if other.is_diagonal else self.dense().root
        return Gaussian(other.standardized(self.mean - other.mean), other.standardized(root.T).T)


def kl(q: Gaussian, p: Gaussian) -> jax.Array:
    q = q.relative_to(p)
    return (jnp.sum(q.root**2) + jnp.sum(q.mean**2 - 1)) / 2 - jnp.sum(jnp.log(q.pivots))


def log_affinity(q: Gaussian, p: Gaussian, alpha: Any) -> jax.Array:
    """log ∫ q^α p^(1−α), which is +inf unless α·S_p + (1−α)·S_q is positive definite."""
    q, beta = q.relative_to(p), 1 - alpha
    if q.is_diagonal:
        excess = beta * (q.root**2 - 1)
        is_finite = jnp.all(excess > -1)
        excess = jnp.where(is_finite, excess, 0)
        distance, half_log_det = q.mean**2 / (1 + excess), jnp.log1p(excess) / 2
    else:
        root, is_finite = _safe_cholesky(alpha * jnp.eye(q.mean.size) + beta * q.root @ q.root.T)
        distance = solve_triangular(root, q.mean, lower=True) ** 2
        half_log_det = jnp.log(jnp.diagonal(root))
    value = jnp.sum(beta * jnp.log(q.pivots) - half_log_det - alpha * beta * distance / 2)
    return jnp.where(is_finite, value, jnp.inf)


def tilted(q: Gaussian, p: Gaussian, alpha: Any) -> Gaussian:
    """The law proportional to q^α p^(1−α). Its root need not be triangular."""
    relative, beta = q.relative_to(p), 1 - alpha
    if relative.is_diagonal:
        precision = alpha + beta * relative.root**2
        precision = jnp.where(precision > 0, precision, 1)
        shift = beta * relative.root * relative.mean / precision
        return Gaussian(q.mean - q.root * shift, q.root / jnp.sqrt(precision))
    precision = alpha * jnp.eye(q.mean.size) + beta * relative.root.T @ relative.root
    factor, _ = _safe_cholesky(precision)
    root = solve_triangular(factor, q.dense().root.T, lower=True).T
    shift = solve_triangular(factor, beta * relative.mean @ relative.root, lower=True)
    return Gaussian(q.mean - root @ shift, root)


def wasserstein(q: Gaussian, p: Gaussian) -> jax.Array:
    """W₂². The best coupling rotates one root onto the other."""
    if q.is_diagonal and p.is_diagonal:
        return jnp.sum((q.mean - p.mean) ** 2 + (q.root - p.root) ** 2)
    first, second = q.dense().root, p.dense().root
    # The rotation is optimal, so it adds nothing to the gradient; an SVD's own is NaN at ties.
    left, _, right = jnp.linalg.svd(jax.lax.stop_gradient(second.T @ first))
    return jnp.sum((q.mean - p.mean) ** 2) + jnp.sum((first - second @ left @ right) ** 2)


def rbf_mmd(q: Gaussian, p: Gaussian, kernel_root: jax.Array) -> jax.Array:
    """MMD² under the Gaussian kernel whose lengthscales, or their factor, are `kernel_root`."""
    kernel = Gaussian(p.mean, kernel_root)
    q, p = q.relative_to(kernel), p.relative_to(kernel)
    return _mean_kernel(q, q) + _mean_kernel(p, p) - 2 * _mean_kernel(q, p)


def _mean_kernel(q: Gaussian, p: Gaussian) -> jax.Array:
    """E exp(−‖x − y‖²/2), for independent x and y."""
    if q.is_diagonal and p.is_diagonal:
        root = jnp.sqrt(1 + q.root**2 + p.root**2)
    else:
        roots = jnp.hstack([q.dense().root, p.dense().root])
        root = jnp.linalg.cholesky(jnp.eye(len(roots)) + roots @ roots.T)
    blurred = Gaussian(p.mean, root)
    squares = blurred.standardized(q.mean - p.mean) ** 2
    return jnp.exp(-jnp.sum(squares / 2 + jnp.log(blurred.pivots)))


def _safe_cholesky(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The factor, and whether it exists. If not, the identity keeps NaN out of the gradient."""
    exists = jnp.all(jnp.diagonal(jnp.linalg.cholesky(jax.lax.stop_gradient(matrix))) > 0)
    return jnp.linalg.cholesky(jnp.where(exists, matrix, jnp.eye(len(matrix)))), exists
