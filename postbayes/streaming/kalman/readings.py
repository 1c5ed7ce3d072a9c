"""A filter's readings and controls, shaped (series, steps, ...)."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from postbayes.inputs import check_result_size, is_traced
from postbayes.streaming.kalman.model import Model
from postbayes.tables import Labels, read_array


class Readings(NamedTuple):
    values: Any
    is_many: bool
    labels: Labels

    @classmethod
    def read(cls, y: Any, model: Model) -> Readings:
        if isinstance(y, Readings):
            return y
        values, m = 1.0 * y if is_traced(y) else read_array("y", y, gaps=True), model.num_sensors
        if values.ndim == 1 and m == 1:
            values = values[:, None]
        if values.ndim not in (2, 3) or values.shape[-1] != m:
            raise ValueError(
                f"`y` must have shape (steps, {m}), as the model has {m} sensors, or "
                f"(series, steps, {m}); got {np.shape(y)}."
            )
        labels = Labels.of(y)
        labels.check_order("y")
        return cls(values.reshape(-1, *values.shape[-2:]), values.ndim == 3, labels)

    def shaped(self, stack: np.ndarray) -> np.ndarray:
        """Rows of the series laid end to end, read-only and with the user's leading axes."""
        stack = stack.reshape(*self.values.shape[not self.is_many : 2], *stack.shape[1:])
        stack.flags.writeable = False
        return stack

    def initial_means(self, model: Model) -> Any:
        means, count = model.initial_mean, len(self.values)
        if means.ndim == 2 and len(means) != count:
            raise ValueError(f"`initial_mean` is for {len(means)} series, and `y` has {count}.")
        return (jnp if is_traced(means) else np).broadcast_to(means, (count, model.num_states))

    def gaps(self, num_steps: int) -> Readings:
        """The steps that follow, all missing."""
        shape = len(self.values), num_steps, self.values.shape[2]
        check_result_size("The forecast", int(np.prod(shape, dtype=float)), "Lower `num_steps`.")
        return Readings(np.full(shape, np.nan), self.is_many, _continued(self.labels, num_steps))


def read_controls(controls: Any, readings: Readings) -> Any:
    if controls is None:
        return None
    values = controls if is_traced(controls) else read_array("controls", controls, gaps=False)
    lead = readings.values.shape[:2]
    index, own = readings.labels.rows, Labels.of(controls).rows
    is_aligned = index is None or own is None or index.equals(own) or not own.isin(index).all()
    if not is_aligned and len(own) == len(index):
        raise ValueError("`y` and `controls` have the same index in different orders. Sort both.")
    if readings.is_many and values.ndim > 2 and values.shape[:2] == lead:
        return values
    if len(values) != lead[1]:
        each = f", or shape ({lead[0]}, {lead[1]}, inputs)" if readings.is_many else ""
        raise ValueError(
            f"`controls` must have a row for each of the {lead[1]} steps{each}; got {values.shape}."
        )
    xp = jnp if isinstance(values, jax.Array) else np
    return xp.broadcast_to(values, (lead[0], *values.shape))


def _frequency(dates: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Of a change in the type returned; both work.
        return dates.freq or dates.inferred_freq


def _continued(labels: Labels, count: int) -> Labels:
    """The next labels of a regular index, or else the steps' numbers."""
    if (rows := labels.rows) is None:
        return labels
    import pandas as pd

    following: Any = pd.RangeIndex(len(rows), len(rows) + count)
    if isinstance(rows, pd.PeriodIndex):
        following = pd.period_range(rows[-1] + 1, periods=count)
    elif isinstance(rows, pd.DatetimeIndex) and (frequency := _frequency(rows)):
        following = pd.date_range(rows[-1], periods=count + 1, freq=frequency)[1:]
    elif (
        rows.dtype.kind in "iuf" and len(rows) > 1 and np.allclose(np.diff(rows), rows[1] - rows[0])
    ):
        following = pd.Index(rows[-1] + (rows[1] - rows[0]) * np.arange(1, count + 1))
    return Labels(following.rename(rows.name), labels.columns)
