"""Observations of an exponential family, as people hold them, made into clean rows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from postbayes.alerts import warn
from postbayes.arguments import Arguments
from postbayes.distributions.supports import Box


class Sample(NamedTuple):
    """The complete rows, their places among all the rows, and any pandas index."""

    values: np.ndarray
    is_present: np.ndarray
    labels: Any
    columns: tuple[str, ...] | None = None

    @classmethod
    def read(cls, x: Any, event_shape: tuple[int, ...] | None, names: Any = None) -> Sample:
        """With no `event_shape`, the first axis holds the rows and the rest one observation.

        A table whose columns are the first of `names` is put into their order.
        """
        columns = None
        if hasattr(x, "iloc") and (x.ndim == 2 or x.shape == event_shape):
            columns = tuple(map(str, x.keys()))
            wanted = tuple(names or ())[: len(columns)]
            if sorted(wanted) == sorted(set(columns)):
                x, columns = x.take(list(map(columns.index, wanted)), axis=x.ndim - 1), wanted
        arguments = Arguments.read(lambda x: None, ([x] if np.isscalar(x) else x,), {})
        if "x" not in arguments.arrays:
            raise ValueError("`x` must hold numbers only, with one observation in each row.")
        values, labels = np.atleast_1d(arguments.arrays["x"]).astype(float), None
        shape = values.shape[1:] if event_shape is None else event_shape
        if values.shape == shape:
            values = values[None]
        elif "x" in arguments.pandas:
            labels = x.index
        if values.shape[1:] not in (shape, (*shape, 1)) or not values.size:
            raise ValueError(
                f"`x` must have one observation of shape {shape} in each row; got {values.shape}."
            )
        flat = values.reshape(len(values), -1)
        if (is_infinite := np.isinf(flat).any(1)).any():
            raise ValueError(f"`x` holds inf, first at row {is_infinite.argmax()}.")
        gaps = np.isnan(flat)
        is_present = ~gaps.any(1)
        if partial := np.sum(~is_present & ~gaps.all(1)):
            warn(
                "missing-values",
                f"`x` has {partial} rows that are partly NaN, and they are dropped whole.",
            )
        kept = flat if is_present.all() else flat[is_present]
        return cls(kept.reshape(len(kept), *shape), is_present, labels, columns)

    @property
    def points(self) -> np.ndarray:
        """Shaped (n, k)."""
        return self.values.reshape(len(self.values), math.prod(self.values.shape[1:]))

    def position(self, number: Any) -> int:
        """Where a complete row stood among all the rows."""
        return int(np.flatnonzero(self.is_present)[number])

    def check_inside(self, box: Box) -> None:
        if (outside := ((self.points < box.lower) | (self.points > box.upper)).any(1)).any():
            number = outside.argmax()
            raise ValueError(
                f"`x` is outside the family's support: row {self.position(number)} is "
                f"{self.values[number]}."
            )

    def cluster_codes(self, clusters: Any) -> np.ndarray:
        """A number from 0 for each complete row's cluster, given a label for each of the rows."""
        import pandas as pd

        labels = np.atleast_1d(np.asarray(clusters, object))
        if labels.shape != self.is_present.shape:
            raise ValueError(
                f"`clusters` must hold a label for each of the {len(self.is_present)} rows of `x`; "
                f"got shape {labels.shape}."
            )
        are_indexed = isinstance(clusters, pd.Series) and self.labels is not None
        if are_indexed and not clusters.index.equals(self.labels):
            raise ValueError(
                "`clusters` and `x` have different indexes. Take the labels from the same table, "
                "or pass them as an array to match them by position."
            )
        codes = np.asarray(pd.factorize(labels[self.is_present])[0])
        if (codes < 0).any():
            raise ValueError(
                f"`clusters` has no label at row {self.position(codes.argmin())}. Give each such "
                "row a label of its own."
            )
        return codes

    def labeled(self, weights: np.ndarray) -> Any:
        """One weight for each of the user's rows, with 0 where it is missing."""
        spread = np.zeros(len(self.is_present))
        spread[self.is_present] = weights
        spread.flags.writeable = False
        if self.labels is None:
            return spread
        import pandas as pd

        return pd.Series(spread, self.labels, name="weight")
