"""How a result shows itself, as text and in a notebook."""

from __future__ import annotations

import html
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

FOUR_DIGITS = "{:.4g}".format


class Overview:
    """A few lines of notes above a table."""

    def _overview(self) -> tuple[pd.DataFrame, list[str]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        table, notes = self._overview()
        return "\n".join([*notes, table.to_string(float_format=FOUR_DIGITS)])

    def _repr_html_(self) -> str:
        table, notes = self._overview()
        lines = "<br>".join(map(html.escape, notes))
        return f"<div><p>{lines}</p>{table.to_html(float_format=FOUR_DIGITS)}</div>"
