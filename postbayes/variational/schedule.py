"""How long to descend: runs of doubling length, until two in a row end in the same place."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from postbayes.variational.descent import Descent, Outcome
from postbayes.variational.families import Gaussians

FIRST_RUN = 2000, 200_000
"""Between these, long enough to average over one pass of the minibatches."""

NUM_RUNS = 5
SAME_PLACE = 0.04
"""The root mean square change in the means and sds, in sds."""

POINT = 0.01
"""A belief at this share of the Gibbs posterior's width need not settle any further."""

MANY_PARAMETERS = 30
SMALL_GAIN = 0.005
"""In nats a parameter. A network's weights wander for ever, so its objective must decide."""


def total_steps(descent: Descent) -> int:
    return _first_run(descent) * (2**NUM_RUNS - 1)


def until_settled(descent: Descent, step_size: float) -> Outcome:
    last, family = None, descent.family
    has_yardstick = isinstance(family, Gaussians) and family.curvature is not None
    least_sd = POINT * np.linalg.norm(family.curvature, axis=1) if has_yardstick else 0.0  # type: ignore[attr-defined]
    for number in range(NUM_RUNS):
        outcome = descent.run(_first_run(descent) * 2**number, step_size, math.sqrt(2) ** number)
        points = descent.family.sample(descent.frame, 256, 0)
        if last is not None and not outcome.is_pulled:
            if _change(last[0], points, least_sd) < SAME_PLACE:
                break
            if points.shape[1] > MANY_PARAMETERS and not _gained(last[1], outcome, points.shape[1]):
                break
        last = points, outcome
    return outcome


def _first_run(descent: Descent) -> int:
    return int(np.clip(8 * math.ceil(descent.steps_per_pass / 3 + 1), *FIRST_RUN))


def _change(before: np.ndarray, after: np.ndarray, least_sd: Any) -> float:
    """Both are drawn with the same noise."""
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.mean(((after - before) / np.maximum(after.std(0), least_sd)) ** 2)))


def _gained(before: Outcome, after: Outcome, size: int) -> bool:
    first, second = (each.values[np.isfinite(each.values)] for each in (before, after))
    return not (first.size and second.size) or first.mean() - second.mean() > SMALL_GAIN * size
