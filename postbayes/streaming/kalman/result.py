"""What a filter, a smoother or a forecast returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from postbayes.diagnostics.rows import positions
from postbayes.inputs import check_count
from postbayes.plot.series import plot_sensors
from postbayes.streaming.kalman.weighing import FLAGGED
from postbayes.tables import Labels

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class KalmanResult:
    """The beliefs at every step.

    For many series, each array has a first axis for the series. For pandas readings, the tables
    with two axes are DataFrames with the readings' index.

    Attributes
    ----------
    means, covs : array
        Of the state, shaped (steps, states) and (steps, states, states).
    weights : array
        w, shaped (steps, sensors), and 0 at a gap. The sensor's noise variance became R/w².
    predictions, prediction_covs : array
        Of each reading, noise included, given the readings before it.
    log_likelihood : float
        The sum of the readings' log densities under those predictions, outliers and all.
    resets : array
        The steps at which the filter gave up its track. A smoother gives the steps at which the
        state jumped. For many series, rows of (series, step).
    state : KalmanState or EnsembleState
        After the last step, for `step` or `filter` to go on from. None for many series.

    Examples
    --------
    >>> import postbayes as pb
    >>> kf = pb.KalmanFilter(transition=1, process_cov=0.01, observation=1, noise_cov=1,
    ...                      initial_mean=0, initial_cov=10)
    >>> out = kf.filter([1.2, 0.8, 99.0, None, 1.1])
    >>> out.outliers, out.forecast(2).means.round(1).tolist()
    (array([2]), [[1.0], [1.0]])
    """

    means: Any
    covs: Any
    weights: Any
    predictions: Any
    prediction_covs: Any
    log_likelihood: Any
    resets: np.ndarray
    state: Any
    _variances: Any = field(kw_only=True)
    _y: np.ndarray = field(kw_only=True)
    _labels: Labels = field(kw_only=True)
    _readings: Callable[[], tuple[np.ndarray, np.ndarray]] = field(kw_only=True)
    _forecast: Callable[..., KalmanResult] = field(kw_only=True)

    @property
    def sds(self) -> Any:
        """The standard deviation of each state, shaped like `means`."""
        is_kept = self.covs is not None
        variances = np.diagonal(self.covs, axis1=-2, axis2=-1) if is_kept else self._variances
        return self._labels.on(np.sqrt(np.maximum(variances, 0)))

    @property
    def is_outlier(self) -> Any:
        """Whether each reading is there and has a weight below 0.5, shaped like `weights`."""
        flags = (np.asarray(self.weights) < FLAGGED) & ~np.isnan(self._y)
        return self._labels.on(flags, by_column=True)

    @property
    def outliers(self) -> np.ndarray:
        """The 0-based steps at which any sensor gave one. For many series, (series, step) rows."""
        return positions(np.asarray(self.is_outlier).any(-1))

    def forecast(self, num_steps: int, *, controls: Any = None, **changes: Any) -> KalmanResult:
        """The next `num_steps` steps, with no readings.

        `controls` and `changes` are for those steps, as for `KalmanFilter.filter`. A regular index
        of dates or whole numbers is continued.
        """
        check_count("num_steps", num_steps, 1)
        return self._forecast(num_steps, controls, changes)

    def plot(self, sensors: Any = None, *, series: int = 0) -> Figure:
        """Draw each sensor's readings and outliers, over a 95% band for what it should read.

        `sensors` lists the positions of those to show, by default the first six. `series` picks one
        of many.
        """
        is_many = self._y.ndim == 3
        check_count("series", series, 0, len(self._y) - 1 if is_many else 0)
        y, is_outlier, means, variances = (
            np.asarray(part)[series] if is_many else np.asarray(part)
            for part in (self._y, self.is_outlier, *self._readings())
        )
        resets = self.resets[self.resets[:, 0] == series, 1] if is_many else self.resets
        return plot_sensors(self._labels, y, is_outlier, means, variances, resets, sensors)

    def __repr__(self) -> str:
        *lead, num_sensors = self._y.shape
        return (
            f"KalmanResult(steps={' × '.join(map(str, lead))}, states={self.means.shape[-1]}, "
            f"sensors={num_sensors}, outliers={len(self.outliers)}, resets={len(self.resets)})"
        )
