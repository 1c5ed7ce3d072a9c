"""Closed forms for two Gaussians. Diagonal ones cost O(d), and full ones O(d³)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag, solve_triangular

MAX_SWEPT = 12
"""Up to this side, plain elimination beats a call to LAPACK, which keeps XLA from fusing a loop."""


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

    def at(self, noise: Any) -> jax.Array:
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
    return tilt(q, p, alpha, np.zeros(0, int)).log_mass


class Tilt(NamedTuple):
    """q^α p^(1−α) is a Gaussian times exp(`log_mass`). `part` is its law on some coordinates."""

    log_mass: jax.Array
    mean: jax.Array
    part: Gaussian


def tilt(q: Gaussian, p: Gaussian, alpha: Any, chosen: np.ndarray) -> Tilt:
    relative, beta = q.relative_to(p), 1 - alpha
    if relative.is_diagonal:
        excess = beta * (relative.root**2 - 1)
        is_finite = jnp.all(excess > -1)
        excess = jnp.where(is_finite, excess, 0)
        pull, log_det = relative.mean / (1 + excess), jnp.log1p(excess).sum()
        mean = q.mean - beta * q.root * relative.root * pull
        root = (q.root / jnp.sqrt(1 + excess))[chosen]
    else:
        # With R the relative root and C the blend, the covariance is root_q·RᵀC⁻¹·root_pᵀ.
        blend = alpha * jnp.eye(q.mean.size) + beta * _gram(relative.root)
        own, others = (law.dense().root for law in (q, p))
        solved, log_det = _solve(blend, jnp.vstack([relative.mean, others[chosen]]).T)
        moved = own @ (relative.root.T @ solved)
        pull, mean, is_finite = solved[:, 0], q.mean - beta * moved[:, 0], jnp.isfinite(log_det)
        root = jnp.where(is_finite, moved[chosen, 1:], jnp.eye(len(chosen)))
        root = jnp.sqrt(root) if len(chosen) <= 1 else jnp.linalg.cholesky(root)
    value = (
        beta * jnp.log(relative.pivots).sum() - (log_det + alpha * beta * relative.mean @ pull) / 2
    )
    return Tilt(jnp.where(is_finite, value, jnp.inf), mean, Gaussian(mean[chosen], root))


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


@jax.custom_jvp
def _gram(root: jax.Array) -> jax.Array:
    """root·rootᵀ, whose gradient takes one product and not two."""
    return root @ root.T


@_gram.defjvp
def _gram_slope(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    half = tangents[0] @ primals[0].T
    return _gram(*primals), half + half.T


@jax.custom_jvp
def _solve(matrix: jax.Array, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
    """matrix⁻¹·columns and log|matrix|. With no Cholesky factor, 0 and inf, whose slopes are 0.

    Its slopes reuse the inverse, at a fraction of the cost of differentiating a factorisation.
    """
    inverse, log_det = _invert(matrix)
    return inverse @ columns, log_det


@_solve.defjvp
def _solve_slopes(primals: Any, tangents: Any) -> Any:
    inverse, log_det = _invert(primals[0])
    solved = inverse @ primals[1]
    slopes = inverse @ (tangents[1] - tangents[0] @ solved), jnp.sum(inverse * tangents[0])
    return (solved, log_det), slopes


def _invert(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    size = len(matrix)
    eye = jnp.eye(size, dtype=matrix.dtype)
    if size > MAX_SWEPT:
        root = jnp.linalg.cholesky(matrix)
        whitener = solve_triangular(root, eye, lower=True)
        inverse, log_det = whitener.T @ whitener, 2 * jnp.log(jnp.diagonal(root)).sum()
    else:

        def eliminate(place: jax.Array, state: Any) -> Any:
            table, log_det = state
            pivot, row = table[place, place], table[place] / table[place, place]
            table = jnp.where(eye[place, :, None] > 0, row, table - table[:, place, None] * row)
            return table, log_det + jnp.log(pivot)

        start = jnp.hstack([matrix, eye]), jnp.zeros((), matrix.dtype)
        table, log_det = jax.lax.fori_loop(0, size, eliminate, start)
        inverse = table[:, size:]
    exists = jnp.isfinite(log_det)
    return jnp.where(exists, inverse, 0), jnp.where(exists, log_det, jnp.inf)
