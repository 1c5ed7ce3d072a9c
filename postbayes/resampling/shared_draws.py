"""The MMD and energy losses for iid rows, with one set of simulations for them all."""

from __future__ import annotations

from dataclasses import dataclass, field

import jax

from postbayes.losses.base import Loss
from postbayes.losses.expectations import Expectations
from postbayes.losses.kernel_scores import PairwiseScore
from postbayes.losses.rows import Rows
from postbayes.pytree import STATIC


@dataclass(frozen=True)
class SharedDraws(Loss):
    """Each draw meets every row and every other draw. With no key, the noise is fixed."""

    loss: PairwiseScore
    count: int = field(metadata=STATIC)

    def _expectations(self, rows: Rows) -> Expectations:
        function, points = self.loss._function(rows), rows.as_sample()[0]
        key = jax.random.key(0) if rows.key is None else rows.key
        draws = rows.distribution.sample(key, (self.count,)).reshape(self.count, -1)
        draws = draws.astype(points.dtype)
        between = function(draws[:, None], draws[None]).sum() - function(draws, draws).sum()
        with_data = function(draws[:, None], points[None]).mean(0).reshape(rows.shape)
        return Expectations(with_data, between / (self.count * (self.count - 1)))

    def _row_losses(self, rows: Rows) -> jax.Array:
        return self.loss._score(self._expectations(rows))

    def _log_heed(self, rows: Rows) -> jax.Array | None:
        return self.loss._log_heed_from(lambda: self._expectations(rows))
