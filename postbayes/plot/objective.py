"""The trace of a stochastic optimiser."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from postbayes.plot.style import COLORS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NUM_WINDOWS = 100


def plot_objective(values: np.ndarray) -> Figure:
    from postbayes.plot.figure import new_figure

    windows = np.array_split(values, min(NUM_WINDOWS, len(values)))
    steps, means = np.cumsum([len(w) for w in windows]), np.array([w.mean() for w in windows])
    figure = new_figure(3.4)
    axes = figure.subplots()
    axes.plot(steps, means, color=COLORS["log_gamma"])
    # The first steps can be orders of magnitude above the rest, and would flatten it.
    later = means[len(means) // 10 :]
    if (later := later[np.isfinite(later)]).size and (span := np.ptp(later)) > 0:
        axes.set_ylim(later.min() - span / 5, later.max() + span)
    axes.set(xlabel="step", ylabel=f"objective, mean of {len(windows[0])} steps")
    return figure
