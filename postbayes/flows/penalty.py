"""A divergence as the two forces that it exerts: KL's noise, and MMD's repulsion."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from postbayes.divergences import KL, MMD, Divergence
from postbayes.divergences.base import check_divergence
from postbayes.divergences.gaussian import Gaussian
from postbayes.inputs import draw_keys
from postbayes.kernels import RBF, RadialKernel, squared_distance
from postbayes.model.bound import Run
from postbayes.model.predictive import prior_sampler
from postbayes.model.prior import Prior
from postbayes.model.target import Target

PRIOR_DRAWS = 2048
MAX_BROADCAST = 8
"""With more coordinates than this, distances come from a matrix product."""


def split_divergence(divergence: Divergence | None) -> tuple[float, list[tuple[float, Any]]]:
    """The weight of KL, and the weight and kernel of each MMD."""
    if divergence is None:
        return 0.0, []
    check_divergence(divergence)
    terms = [(float(weight), part) for weight, part in divergence._terms if weight > 0]
    if others := [part for _, part in terms if not isinstance(part, KL | MMD)]:
        raise ValueError(
            f"{others[0]!r} has no particle flow. Those that have one are KL(), MMD(), their "
            "sums and multiples, and None, which is the deep ensemble. For any other divergence, "
            "use pb.GVI or pb.GridPosterior."
        )
    heat = sum(weight for weight, part in terms if isinstance(part, KL))
    return heat, [(weight, part.kernel) for weight, part in terms if isinstance(part, MMD)]


class Repulsion(NamedTuple):
    """One MMD. `prior` is draws, or for an RBF the Gaussian prior blurred by the kernel."""

    weight: Any
    kernel: Any
    prior: Any

    def energies(self, points: jax.Array) -> jax.Array:
        """2w(μ_q − μ_π) at each particle. The others stand still when it is differentiated."""
        crowd = _gram(self.kernel, points, jax.lax.stop_gradient(points)).mean(1)
        if isinstance(self.prior, Gaussian):
            own = jnp.log(_root(self.kernel, points.shape[1]).pivots / self.prior.pivots).sum()
            gaps = self.prior.standardized(points - self.prior.mean)
            pull = jnp.exp(own - jnp.sum(gaps**2, 1) / 2)
        else:
            pull = _gram(self.kernel, points, self.prior).mean(1)
        return 2 * self.weight * (crowd - pull)


def repulsions(target: Target, terms: list[tuple[float, Any]], rng: Any) -> list[Repulsion]:
    if not terms:
        return []

    def describe(run: Run) -> tuple[Gaussian | None, jax.Array]:
        prior = Prior(run, target.layout.latents)
        if names := prior.unnormalized_sites:
            raise ValueError(f"MMD needs a prior that can be sampled, and {names} prevent that.")
        return prior.gaussian, prior.spread()

    gaussian, spread = target.bound.program(describe).run()
    size, found = target.layout.size, []
    for weight, given in terms:
        kernel = RBF(spread * size**0.5) if isinstance(given, str) else given
        if isinstance(kernel, RadialKernel):
            kernel._check_size(size)
        else:
            kernel = jax.tree_util.Partial(kernel)
        if gaussian is not None and isinstance(kernel, RBF):
            prior = _blurred(gaussian, _root(kernel, size))
        else:
            prior = prior_sampler(target, "MMD").map(draw_keys(rng, PRIOR_DRAWS))
        found.append(Repulsion(weight, kernel, prior))
    return found


def _root(kernel: RadialKernel, size: int) -> Gaussian:
    if kernel.cov is None:
        return Gaussian(jnp.zeros(size), jnp.full(size, kernel.lengthscale, float))
    return Gaussian(jnp.zeros(size), jnp.linalg.cholesky(kernel.cov))


def _blurred(prior: Gaussian, kernel: Gaussian) -> Gaussian:
    if prior.is_diagonal and kernel.is_diagonal:
        return Gaussian(prior.mean, jnp.hypot(prior.root, kernel.root))
    roots = np.hstack([prior.dense().root, kernel.dense().root])
    return Gaussian(prior.mean, jnp.asarray(np.linalg.cholesky(roots @ roots.T)))


def _gram(kernel: Any, first: jax.Array, second: jax.Array) -> jax.Array:
    if not isinstance(kernel, RadialKernel):
        return jax.vmap(jax.vmap(kernel, (None, 0)), (0, None))(first, second)
    root, center = _root(kernel, first.shape[1]), second.mean(0, keepdims=True)
    x, y = (root.standardized(points - center) for points in (first, second))
    if x.shape[1] <= MAX_BROADCAST:
        squares = (
            squared_distance(a[:, None, None], b[None, :, None])
            for a, b in zip(x.T, y.T, strict=True)
        )
        return kernel._profile(sum(squares, jnp.zeros(())))
    return kernel._profile(jnp.sum(x**2, 1)[:, None] + jnp.sum(y**2, 1)[None] - 2 * x @ y.T)
