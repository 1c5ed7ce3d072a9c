"""Where every figure is made. Import this only to draw, since pyplot is slow to load."""

from __future__ import annotations

import sys
from typing import Any

import matplotlib.figure
import matplotlib.pyplot as plt


class Figure(matplotlib.figure.Figure):
    """A figure that a notebook draws once, even when it is the value of the cell."""

    _is_flushing = False

    def _repr_mimebundle_(self, **options: Any) -> None:
        # The inline backend draws what is still open when a cell ends, so a figure that is being
        # drawn as the cell's value leaves pyplot. Returning None leaves the drawing to IPython.
        if Figure._is_flushing or not _is_sending_a_value():
            return
        if plt.get_backend().endswith("inline"):
            from matplotlib_inline.backend_inline import flush_figures

            plt.close(self)
            Figure._is_flushing = True
            try:
                flush_figures()  # Or the cell's earlier figures would come after this one.
            finally:
                Figure._is_flushing = False


def new_figure(height: float) -> matplotlib.figure.Figure:
    """An empty pyplot figure, as wide as a page and `height` inches high."""
    return plt.figure(figsize=(7, height), layout="constrained", FigureClass=Figure)


def _is_sending_a_value() -> bool:
    """Whether a kernel is sending a cell's value, which `display` and `glue` do not do."""
    return getattr(sys.displayhook, "msg", None) is not None
