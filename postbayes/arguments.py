"""A model's arguments, as people hold them, made ready for the model."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from postbayes.tables import first_position, read_numbers

Form = Literal["traced", "numpy", "jax", "pandas"]

FORMS: tuple[Form, ...] = ("traced", "numpy", "jax", "pandas")
"""The ways to hand data to a model, best first. Traced arrays compile once for all data of a
shape. The others serve models that read their data: `int(group.max())` needs NumPy, `np.unique`
beside `y[t]` in a scan needs concrete JAX arrays, and `df["x"]` needs pandas."""


@dataclass(frozen=True)
class _Slot:
    """The place of one numeric argument, or of a numeric part of one."""

    label: str
    original: Any


@dataclass(frozen=True)
class Arguments:
    """Positional and keyword arguments, with their numbers copied into 64-bit arrays."""

    template: tuple[list[Any], dict[str, Any]]
    arrays: dict[str, np.ndarray]
    pandas: dict[str, Any]

    @classmethod
    def read(cls, model: Callable[..., Any], args: tuple, kwargs: Mapping[str, Any]) -> Arguments:
        """Collect the numbers in `args` and `kwargs`, refusing empty, infinite or shuffled ones."""
        arrays: dict[str, np.ndarray] = {}
        pandas: dict[str, Any] = {}

        def collect(label: str, value: Any) -> Any:
            if hasattr(value, "iloc"):
                pandas[label] = value
            if (array := read_numbers(value)) is not None:
                arrays[label] = array
                return _Slot(label, value)
            if type(value) is dict:
                return {key: collect(f"{label}[{key!r}]", item) for key, item in value.items()}
            if type(value) in (list, tuple):
                return type(value)(collect(f"{label}[{i}]", item) for i, item in enumerate(value))
            return value

        positional = list(map(collect, _positional_names(model, len(args)), args))
        keywords = {name: collect(name, value) for name, value in kwargs.items()}
        arguments = cls((positional, keywords), arrays, pandas)
        arguments._check()
        return arguments

    def _check(self) -> None:
        for label, value in {**self.arrays, **self.pandas}.items():
            if np.ndim(value) and len(value) == 0:
                raise ValueError(f"`{label}` is empty.")
        for label, array in self.plain_arrays.items():
            if np.isinf(array).any():
                raise ValueError(
                    f"`{label}` holds inf, first at position {first_position(np.isinf(array))}. "
                    "Mend or drop that row; NaN marks a missing observation."
                )
        for label, table in self.pandas.items():
            for other, peer in self.pandas.items():
                shuffled = len(table) == len(peer) and not table.index.equals(peer.index)
                if shuffled and set(table.index) == set(peer.index):
                    raise ValueError(
                        f"`{label}` and `{other}` have the same index in different orders, and "
                        "rows are matched by position. Sort both by their index first."
                    )

    @property
    def tables(self) -> dict[str, Any]:
        """The DataFrames."""
        return {label: table for label, table in self.pandas.items() if table.ndim == 2}

    @property
    def plain_arrays(self) -> dict[str, np.ndarray]:
        """Arrays that the model uses whole. A table may have columns that it never reads."""
        return {
            label: array
            for label, array in self.arrays.items()
            if array.ndim and label not in self.tables
        }

    def describe(self) -> str:
        """The shape of each array, and the columns that no arithmetic can use."""
        parts = [f"`{label}` of shape {array.shape}" for label, array in self.arrays.items()]
        parts += [
            f"`{label}` of dtype {column.dtype}, which is not numeric"
            for label, column in self.pandas.items()
            if column.ndim == 1 and label not in self.arrays
        ]
        return ", ".join(parts)

    def not_finite(self) -> dict[str, np.ndarray]:
        """The arguments and table columns that hold NaN or inf, by label."""
        arrays: dict[str, Any] = {k: v for k, v in self.arrays.items() if k not in self.tables}
        for label, table in self.tables.items():
            arrays |= {f"{label}[{name!r}]": read_numbers(column) for name, column in table.items()}
        return {k: v for k, v in arrays.items() if v is not None and not np.isfinite(v).all()}

    def with_gaps_filled(self, label: str) -> Arguments:
        """A copy in which one array's NaNs are replaced by a value from the same array."""
        array = self.arrays[label]
        present = array[~np.isnan(array)]
        filled = np.nan_to_num(array, nan=present[0] if present.size else 1.0)
        return replace(self, arrays={**self.arrays, label: filled})

    def label_of(self, value: np.ndarray) -> str | None:
        """The argument that holds exactly `value`, if there is one."""
        for label, array in self.arrays.items():
            if np.array_equal(array, value, equal_nan=True):
                return label
        return None

    def index_for(self, value: np.ndarray) -> Any:
        """The pandas index of an observed `value`: its own, or else that of a table as long."""
        own = self.pandas.get(self.label_of(value) or "")
        candidates = self.pandas.values() if own is None else [own]
        return next((t.index for t in candidates if value.shape[:1] == (len(t),)), None)

    def call(self, model: Callable[..., Any], form: Form, traced: Mapping[str, Any]) -> Any:
        """Call `model` with the arguments in one of `FORMS`."""

        def fill(value: Any) -> Any:
            if isinstance(value, _Slot):
                return self._in_form(value, form, traced)
            if type(value) is dict:
                return {key: fill(item) for key, item in value.items()}
            if type(value) in (list, tuple):
                return type(value)(map(fill, value))
            return _jax_friendly(value) if hasattr(value, "iloc") else value

        args, kwargs = fill(self.template)
        return model(*args, **kwargs)

    def _in_form(self, slot: _Slot, form: Form, traced: Mapping[str, Any]) -> Any:
        array = self.arrays[slot.label]
        if form == "traced":
            return traced[slot.label]
        if array.ndim == 0:
            return array.item()
        if form == "jax":
            with jax.ensure_compile_time_eval():
                return jnp.asarray(array)
        if form == "pandas" and slot.label in self.pandas:
            return _jax_friendly(slot.original)
        if form == "pandas" and isinstance(slot.original, tuple):
            return slot.original
        return array


def _positional_names(model: Callable[..., Any], count: int) -> list[str]:
    parameters = inspect.signature(model).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return (names + [f"args[{i}]" for i in range(len(names), count)])[:count]


def _jax_friendly(table: Any) -> Any:
    column, frame = _jax_friendly_types()
    return (column if table.ndim == 1 else frame)(table)


@cache
def _jax_friendly_types() -> tuple[type, type]:
    """Subclasses of Series and DataFrame under which `slope * df["x"]` is a JAX array."""
    import pandas as pd

    class Column(pd.Series):
        _constructor = property(lambda self: Column)

    class Frame(pd.DataFrame):
        _constructor = property(lambda self: Frame)
        _constructor_sliced = Column

    def to_jax(self: Any) -> jax.Array:
        if (array := read_numbers(self)) is None:
            subject = f"Column {self.name!r}" if self.ndim == 1 else "A table"
            raise ValueError(
                f"{subject} is not numeric. Turn labels into codes with pandas.factorize, and "
                "dates into days since the first."
            )
        return jnp.asarray(array)

    def deferring(base: type, name: str) -> Callable[[Any, Any], Any]:
        def method(self: Any, other: Any) -> Any:
            if isinstance(other, jax.Array):
                return getattr(operator, name)(to_jax(self), other)
            return getattr(base, f"__{name}__")(self, other)

        return method

    for kind, base in ((Column, pd.Series), (Frame, pd.DataFrame)):
        kind.__jax_array__ = to_jax  # type: ignore[union-attr]
        for name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
            setattr(kind, f"__{name}__", deferring(base, name))
    return Column, Frame
