"""Series and tables as people hold them, read as arrays, and their labels put back on results."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from postbayes.arguments import read_numbers


class Labels(NamedTuple):
    """The pandas index and columns that data came with, if any."""

    rows: Any = None
    columns: Any = None

    @classmethod
    def of(cls, data: Any) -> Labels:
        if not hasattr(data, "iloc"):
            return cls()
        return cls(data.index, data.columns if data.ndim == 2 else [data.name or 0])

    def on(self, values: np.ndarray, name: str | None = None, *, by_column: bool = False) -> Any:
        """Read-only `values` with the data's rows, and their columns too if `by_column`."""
        values.flags.writeable = False
        if self.rows is None:
            return values
        import pandas as pd

        if values.ndim == 1:
            return pd.Series(values, self.rows, name=name)
        return pd.DataFrame(values, self.rows, self.columns if by_column else None)

    def axis(self, length: int) -> tuple[np.ndarray, str]:
        """Places for the rows along a plot's axis, and its label."""
        rows = self.rows.to_timestamp() if hasattr(self.rows, "to_timestamp") else self.rows
        if rows is None or rows.dtype.kind not in "iufM" or not rows.is_monotonic_increasing:
            return np.arange(length), "step"
        is_date = rows.dtype.kind == "M"
        places = (rows.tz_localize(None) if is_date else rows).to_numpy()
        return places, str(rows.name or ("date" if is_date else "step"))

    def check_order(self, name: str) -> None:
        """A stream is read from the first row to the last, so its dates must not go back."""
        is_dated = self.rows is not None and self.rows.dtype.name.startswith(("datetime", "period"))
        if is_dated and not self.rows.is_monotonic_increasing:
            raise ValueError(f"The dates of `{name}` are not in order. Call .sort_index() first.")


def read_array(name: str, data: Any, *, gaps: bool) -> np.ndarray:
    """A float64 copy of `data`, which may hold NaN only if it can have `gaps`."""
    array = read_numbers([data] if np.isscalar(data) or _is_gap(data) else data)
    if array is None:
        kinds: Any = getattr(data, "dtypes", None)
        others = (
            [c for c, kind in kinds.items() if kind.kind not in "fiub"] if np.ndim(kinds) else []
        )
        blame = f" Column {others[0]!r} does not." if others else ""
        raise ValueError(f"`{name}` must hold numbers only, in rows of equal length.{blame}")
    array = np.atleast_1d(array.astype(float, copy=False))
    if array.size == 0:
        raise ValueError(f"`{name}` is empty.")
    if (is_bad := np.isinf(array) if gaps else ~np.isfinite(array)).any():
        first = tuple(np.argwhere(is_bad)[0].tolist())
        advice = " NaN marks a missing observation." if gaps else ""
        place = first[0] if len(first) == 1 else first
        raise ValueError(f"`{name}` holds {array[first]}, first at position {place}.{advice}")
    return array


def _is_gap(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType"


def read_rows(name: str, data: Any, *, gaps: bool) -> np.ndarray:
    """Shaped (rows, columns)."""
    array = read_array(name, data, gaps=gaps)
    if array.ndim > 2:
        raise ValueError(f"`{name}` must have shape (rows,) or (rows, columns); got {array.shape}.")
    return array.reshape(len(array), -1)


def rounding_variance(values: np.ndarray) -> float:
    """The noise that rounding adds, if most values are tied on a grid, and otherwise 0."""
    levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(levels) < 2 or len(levels) > counts.sum() / 2:
        return 0.0
    closest = np.argmin(steps := np.diff(levels))
    is_grid = counts[closest : closest + 2].min() > 1 and steps[closest] < 1e150
    return float(steps[closest] ** 2 / 12) if is_grid else 0.0
