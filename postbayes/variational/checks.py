"""The reasons not to trust a variational fit, each with what to do about it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from postbayes.divergences import KL, Divergence
from postbayes.variational.descent import Descent, Outcome
from postbayes.variational.families import Gaussians
from postbayes.variational.objective import Objective

MIN_STEPS = 200
MANY_INFINITE = 0.01
COLLAPSED = 0.01
"""As a share of the Gibbs posterior's width."""

MAX_BIAS = 0.5
"""In nats."""


def infinite_objective(divergence: Divergence) -> str:
    return (
        f"The objective is infinite or NaN wherever the belief starts. Either {divergence!r} is, "
        "as for a guide that is wider than the prior or leaves its support, χ² over many "
        "parameters, or Wasserstein from a Cauchy prior; or the guide has draws under which a "
        "row is impossible. Start a guide of your own narrower, or use pb.divergences.KL()."
    )


def about_convergence(descent: Descent, outcome: Outcome) -> Iterator[str]:
    if (share := np.isinf(outcome.values).mean()) > MANY_INFINITE:
        yield (
            f"The objective was infinite or NaN at {share:.0%} of the last steps, which were "
            "skipped, so the fit is biased. The guide reaches parameters that the prior or a row "
            "rules out: put that constraint into the prior's support."
        )
    elif descent.num_steps < MIN_STEPS:
        yield (
            f"{descent.num_steps} steps are too few to tell whether the fit has converged. Raise "
            '`num_steps`, or leave it "auto".'
        )
    elif outcome.is_pulled:
        yield (
            f"The fit has not converged: after {descent.num_steps:,} steps the gradient still "
            "points one way. Look at .plot_objective(), and raise `num_steps`."
        )


def about_divergence(objective: Objective, frame: Any) -> Iterator[str]:
    family, divergence = objective.family, objective.divergence
    if all(isinstance(part, KL) for _, part in divergence._terms):
        return
    has_yardstick = isinstance(family, Gaussians) and family.curvature is not None
    if has_yardstick and family.relative_width(frame) < COLLAPSED:  # type: ignore[attr-defined]
        yield (
            f"The belief has shrunk almost to a point, so its intervals mean nothing: "
            f"{divergence!r} charges too little for certainty. Add a multiple of KL() to it."
        )
    elif (bias := objective.divergence_bias(frame)) > MAX_BIAS:
        yield (
            f"{divergence!r} is estimated from draws here, and with more draws the estimate moves "
            f"by {bias:.2g}, so the fit minimised a rough stand-in. Write a hierarchy in "
            "non-centred form and use a Gaussian guide, or use pb.divergences.KL()."
        )
