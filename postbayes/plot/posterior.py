"""The picture of a posterior: its parameters above, and its rows' weights below."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from postbayes.plot.style import COLORS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_COLUMNS = 3
MAX_PANELS = 24
MAX_NAMED = 10
"""The names of more elements than this would overlap."""


def plot_posterior(
    samples: Mapping[str, np.ndarray],
    weights: Mapping[str, Any],
    outliers: Mapping[str, np.ndarray],
    kept: Mapping[str, np.ndarray],
    curves: Mapping[str, tuple[np.ndarray, np.ndarray]],
    spare_lines: int = 0,
    names: Mapping[str, tuple[str, ...]] | None = None,
) -> Figure:
    """A panel for each site of `samples`, and a wide one for each site of `weights`.

    A site with points and a density in `curves` shows that in place of a histogram. `names`
    holds those of a site's elements.
    """
    from postbayes.plot.figure import new_figure

    if len(samples) > MAX_PANELS:
        raise ValueError(
            f"A plot holds {MAX_PANELS} sites, not {len(samples)}: choose some with `names`."
        )
    num_columns = max(1, min(len(samples), MAX_COLUMNS))
    num_lines = math.ceil(len(samples) / num_columns)
    height = num_lines + len(weights) + spare_lines
    figure = new_figure(2 * height + 0.2)
    grid = figure.add_gridspec(height, num_columns)
    for number, (name, draws) in enumerate(samples.items()):
        axes = figure.add_subplot(grid[divmod(number, num_columns)])
        if draws[0].size == 1:
            _distribution(axes, name, draws.astype(float), curves.get(name))
        else:
            _intervals(axes, name, draws.astype(float), (names or {}).get(name, ()))
    for line, name in enumerate(weights, num_lines):
        flagged = np.zeros(kept[name].shape, bool)
        if name in outliers:
            np.atleast_1d(flagged)[tuple(np.atleast_2d(outliers[name].T))] = True
        _weights(
            figure.add_subplot(grid[line, :]),
            name,
            np.ravel(weights[name]),
            flagged.ravel(),
            kept[name].ravel(),
        )
    return figure


def plot_density(
    figure: Figure, data: np.ndarray, pdfs: Callable[[np.ndarray], np.ndarray]
) -> None:
    """In the figure's last line, the data's histogram under a band from draws of the density."""
    axes = figure.add_subplot(figure.axes[0].get_gridspec()[-1, :])  # type: ignore[index]
    low, high = np.quantile(data, [0.25, 0.75])
    near = data[np.abs(data - (low + high) / 2) <= 6 * (high - low)]
    edges = np.histogram_bin_edges(near, min(60, 2 * round(len(near) ** 0.5)))
    heights = np.histogram(near, edges)[0] / (len(near) * np.diff(edges))
    far = len(data) - len(near)
    label = f"data ({100 * far / len(data):.2g}% lie beyond)" if far else "data"
    axes.stairs(heights, edges, fill=True, color=COLORS["prior"], label=label)
    grid = np.linspace(edges[0], edges[-1], 400)
    lower, median, upper = np.quantile(pdfs(grid), [0.025, 0.5, 0.975], axis=0)
    axes.fill_between(grid, lower, upper, color=COLORS["log_gamma"], alpha=0.3, linewidth=0)
    axes.plot(grid, median, color=COLORS["log_gamma"], label="fit, with 95% band")
    axes.set(xlabel="x", ylabel="density", ylim=(0, 1.5 * heights.max()))
    axes.legend(loc="upper right", ncols=2)


def _distribution(
    axes: Axes, name: str, draws: np.ndarray, curve: tuple[np.ndarray, np.ndarray] | None
) -> None:
    first, low, median, high, last = np.quantile(draws, [0.001, 0.025, 0.5, 0.975, 0.999])
    if curve is None:
        edges = np.linspace(first, last, 41) if last - first > 1e-12 * abs(median) else 1
        axes.hist(draws.ravel(), edges, color=COLORS["log_gamma"], alpha=0.45)  # type: ignore[arg-type]
    else:
        points, density = (part[(curve[0] >= first) & (curve[0] <= last)] for part in curve)
        axes.fill_between(points, density, color=COLORS["log_gamma"], alpha=0.45, linewidth=0)
        axes.set_ylim(bottom=0)
    axes.locator_params(axis="x", nbins=4)  # Long labels would overlap.
    axes.plot([low, high], [0, 0], color=COLORS["log_gamma"], linewidth=4, clip_on=False)
    axes.plot(median, 0, "o", color=COLORS["log_gamma"], markersize=8, clip_on=False)
    axes.set_xlabel(name, parse_math=False)
    axes.set(yticks=[], ylabel="draws" if curve is None else "density")


def _intervals(axes: Axes, name: str, draws: np.ndarray, labels: tuple[str, ...]) -> None:
    low, median, high = np.quantile(draws.reshape(len(draws), -1), [0.025, 0.5, 0.975], axis=0)
    axes.vlines(np.arange(len(median)), low, high, color=COLORS["log_gamma"], linewidth=1.5)
    axes.plot(median, ".", color=COLORS["log_gamma"])
    axes.set_ylabel(name, parse_math=False)
    if 0 < len(labels) <= MAX_NAMED:
        axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right", parse_math=False)
        axes.set_xlim(-0.5, len(labels) - 0.5)
        return
    axes.set_xlabel("element")
    axes.locator_params(axis="x", integer=True)


def _weights(
    axes: Axes, name: str, weights: np.ndarray, flagged: np.ndarray, kept: np.ndarray
) -> None:
    rows = np.arange(len(weights))
    axes.plot(rows[kept & ~flagged], weights[kept & ~flagged], ".", color=COLORS["data"])
    if flagged.any():
        axes.plot(
            rows[flagged],
            weights[flagged],
            "X",
            color=COLORS["outlier"],
            markersize=7,
            label="outlier",
        )
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), handletextpad=0)
    axes.set_xlabel(f"row of {name}", parse_math=False)
    axes.set(ylabel="weight", ylim=(-0.08, 1.08 * max(1, weights.max())))
    axes.locator_params(axis="x", integer=True)
