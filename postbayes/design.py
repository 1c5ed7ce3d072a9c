"""A regression's data as people hold them: arrays, tables and dates."""

from __future__ import annotations

import datetime
from dataclasses import dataclass
from typing import Any

import numpy as np

from postbayes.tables import Labels, read_array, read_rows


@dataclass(frozen=True)
class Design:
    """The columns of the training inputs. A column of dates is read as days since its `origin`."""

    names: tuple[Any, ...] | None
    origins: tuple[Any, ...]

    @classmethod
    def read(cls, X: Any) -> tuple[Design, np.ndarray]:
        columns = _columns(X)
        if columns is None:
            values = read_rows("X", X, gaps=False)
            return cls(None, (None,) * values.shape[1]), values
        names = tuple(X.columns) if hasattr(X, "columns") else None
        design = cls(names, tuple(c.min() if c.dtype.kind in "Mm" else None for c in columns))
        return design, design.encode("X", X)

    @property
    def axis_name(self) -> str:
        """What a plot calls the first column."""
        return str(self.names[0]) if self.names else "date" if self._has_dates(0) else "x"

    def encode(self, name: str, X: Any) -> np.ndarray:
        """Shaped (rows, inputs). A table's columns are matched by name."""
        if self.names is not None and hasattr(X, "columns") and tuple(X.columns) != self.names:
            if missing := [each for each in self.names if each not in X.columns]:
                raise ValueError(f"`{name}` lacks the column {missing[0]!r}.")
            X = X[list(self.names)]
        if self.origins != (None,) * len(self.origins) and np.asarray(X).dtype.kind == "U":
            raise ValueError(f"`{name}` holds text. Make it dates with pandas.to_datetime.")
        if (columns := _columns(X)) is None:
            columns = list(read_rows(name, X, gaps=False).T)
        if len(columns) != len(self.origins):
            raise ValueError(
                f"`{name}` must have shape (rows, {len(self.origins)}), like the training inputs; "
                f"got {np.shape(X)}."
            )
        labels = [name] if self.names is None else [f"{name}[{each!r}]" for each in self.names]
        labels *= len(columns) // len(labels)
        return np.hstack(list(map(_in_days, labels, columns, self.origins)))

    def decode(self, values: np.ndarray, column: int) -> np.ndarray:
        """Dates again, for a plot."""
        if not self._has_dates(column):
            return values
        origin = self.origins[column].tz_localize(None).to_datetime64()
        return origin + (values * 864e8).astype("timedelta64[us]")

    def _has_dates(self, column: int) -> bool:
        return hasattr(self.origins[column], "tz_localize")


def _columns(X: Any) -> list[Any] | None:
    """pandas columns if `X` is a table or holds dates, and otherwise None."""
    if not hasattr(X, "iloc") and not _holds_dates(X):
        return None
    import pandas as pd

    table = pd.DataFrame(X if np.ndim(X) else [X])
    return [_as_dates(table.iloc[:, number]) for number in range(table.shape[1])]


def _holds_dates(X: Any) -> bool:
    if hasattr(X, "dtype") and X.dtype != object:
        return X.dtype.kind in "Mm" or X.dtype.name.startswith("period")
    first = X[0] if isinstance(X, list | tuple | np.ndarray) and len(X) else X
    return isinstance(first, datetime.date | np.datetime64)


def _as_dates(column: Any) -> Any:
    import pandas as pd

    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    is_date = column.dtype == object and len(column) and isinstance(column.iloc[0], datetime.date)
    return pd.to_datetime(column) if is_date else column


def _in_days(name: str, column: Any, origin: Any) -> np.ndarray:
    if (column.dtype.kind in "Mm") != (origin is not None):
        raise ValueError(f"`{name}` must hold dates if, and only if, the training inputs did.")
    if origin is not None:
        if (getattr(origin, "tz", None) is None) != (getattr(column.dtype, "tz", None) is None):
            raise ValueError(
                f"`{name}` must have a time zone if, and only if, the training dates did."
            )
        column = (column - origin) / np.timedelta64(1, "D")
    return read_rows(name, column, gaps=False)


def read_targets(X: Any, y: Any) -> np.ndarray:
    values, count = read_array("y", y, gaps=True), len(X) if np.ndim(X) else 1
    if values.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"`y` must have one number for each of the {count} rows of `X`; got {values.shape}."
        )
    ours, theirs = Labels.of(y).rows, Labels.of(X).rows
    if (
        ours is not None
        and theirs is not None
        and not ours.equals(theirs)
        and set(ours) == set(theirs)
    ):
        raise ValueError(
            "`X` and `y` have the same index in different orders, and rows are matched by "
            "position. Sort both by their index first."
        )
    return values.ravel()
