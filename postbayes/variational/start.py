"""Where a Gaussian belief starts: at a mode of the Gibbs posterior, or near the prior's centre."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from postbayes.model import modes
from postbayes.model.newton import Minimum
from postbayes.model.target import Losses, Rates, Target
from postbayes.variational.families import GaussianFrame, Gaussians

MAX_SEARCHED = 40
"""With more parameters, Hessians cost more than the steps that they save."""

JITTER, NARROW = 0.1, 0.01
"""In prior widths, with no mode to start from. The jitter parts a network's hidden units."""


def best_mode(
    target: Target, losses: Losses, rates: Rates, rng: np.random.Generator
) -> Minimum | None:
    """Or, under a loss with corners, the point next to it at which Newton's method stopped."""
    if target.layout.size > MAX_SEARCHED or not modes.is_searchable(target):
        return None
    starts = [fit.point for fit in modes.ordinary_fits(target, rng, losses)]
    modes.check_integrals(target, losses, starts)
    found = modes.search(target, losses, rates, starts)
    if found and (found[0].minimum.is_mode or target.num_rows >= 5 * target.layout.size):
        return found[0].minimum
    return None


def gaussian_start(
    target: Target, is_full: bool, mode: Minimum | None, rng: np.random.Generator
) -> tuple[Gaussians, GaussianFrame, np.ndarray]:
    """The family, its first frame, and the first scales of a move."""
    center, spread, shapes = target.start.point, target.start.spread, target.layout.latents
    if mode is not None and mode.is_mode:
        sds = np.linalg.norm(mode.factor, axis=1)
        # A QR factorisation keeps the digits that forming the covariance would lose.
        triangle = np.linalg.qr((mode.factor / sds[:, None]).T).R.T
        family = Gaussians(shapes, is_full, sds[:, None] * triangle * np.sign(np.diag(triangle)))
        frame = family.frame(mode.point, family.laplace_root)
        return family, frame, family.scales(frame)
    family, root = Gaussians(shapes, is_full, None), NARROW * spread
    mean = center + JITTER * spread * rng.normal(size=center.size) if mode is None else mode.point
    frame = family.frame(mean, np.diag(root) if is_full else root)
    scales = family.scales(frame)
    return family, frame, np.where(family.may_travel(frame) & (mode is None), 10, 1) * scales


def other_starts(
    target: Target, family: Gaussians, frame: GaussianFrame
) -> Iterator[GaussianFrame]:
    """Wider, narrower and nearer the prior, where another divergence may have its optimum."""
    center, spread = target.start.point, target.start.spread
    for share in (1, 1 / 2, 1 / 4, 1 / 16, 1 / 64, 0):
        mean = center + share * (frame.mean - center)
        yield family.frame(mean, np.diag(spread) if family.is_full else spread)
        for width in (1 / 4, 1, 4, 16):
            yield family.frame(mean, width * frame.root)
