"""A density with its bands."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from postbayes.plot.style import COLORS

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_density(
    grid: np.ndarray,
    mean: np.ndarray,
    bands: Mapping[float, np.ndarray],
    data: np.ndarray,
    name: str,
) -> Figure:
    from postbayes.plot.figure import new_figure

    figure = new_figure(3.6)
    axes = figure.subplots()
    color = COLORS["martingale"]
    axes.plot(grid, mean, color=color, label="mean")
    for (level, band), alpha in zip(sorted(bands.items()), (0.4, 0.18), strict=False):
        axes.fill_between(
            grid, *band, color=color, alpha=alpha, linewidth=0, label=f"{level:.0%} band"
        )
    axes.plot(data, 0 * data, "|", color=COLORS["data"], markersize=9, label="data")
    axes.set_xlabel(name, parse_math=False)
    axes.set_ylabel("density")
    figure.legend(loc="outside upper center", ncols=4)
    return figure
