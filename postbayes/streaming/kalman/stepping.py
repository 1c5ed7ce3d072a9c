"""A single step: pure for JAX's transformations, and packed for calls from Python."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from postbayes.loops import as_one_call
from postbayes.streaming.kalman.engine import Row, Settings, advance
from postbayes.streaming.kalman.shortcut import Shortcut
from postbayes.streaming.kalman.state import FORMAT_VERSION, KalmanInfo, to_carry, to_state
from postbayes.streaming.kalman.weighing import FLAGGED
from postbayes.streaming.states import Packing, check_finite_state
from postbayes.tables import read_array

OUTPUTS = ("weights", "predictions", "prediction_covs", "log_likelihoods", "is_reset")

_VERSION = np.int64(FORMAT_VERSION)

NOT_FINITE = (
    "The state is no longer finite at step {}. The model may be unstable, a function may have "
    "left its domain, or a reading may have overflowed a filter with weight=None."
)


def pure_step(settings: Settings, state: Any, y: jax.Array, changes: Any) -> tuple[Any, KalmanInfo]:
    carry, out = advance(replace(settings, outputs=OUTPUTS), to_carry(state), Row(y, changes))
    is_outlier = (out.weights < FLAGGED) & ~jnp.isnan(y)
    info = KalmanInfo(out.weights, is_outlier, *(getattr(out, name) for name in OUTPUTS[1:]))
    return to_state(carry, state.format_version), info


class Stepper:
    """`pure_step` for fixed settings, with every number in one vector on the way in and out."""

    def __init__(self, settings: Settings, state: Any, changes: Any, is_small: bool) -> None:
        leaves, tree = jax.tree.flatten(settings)
        layout = tuple((np.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
        # Integers, such as a key or a function's indices, cannot travel as floats.
        floats = [np.ravel(leaf) for leaf in leaves if leaf.dtype.kind == "f"]
        others = [leaf for leaf in leaves if leaf.dtype.kind != "f"]
        self._fixed = jax.device_put((np.concatenate([np.zeros(0), *floats]), *others))
        shapes, m = tuple(np.shape(field) for field in state), len(state.rejections)
        changing = tuple((name, np.shape(part)) for name, part in changes.items())
        kind: Any = type(state)
        self._call = _compiled(tree, layout, kind, shapes, changing, is_small)
        self._unpack = Packing([*shapes, (m,), (m,), (m,), (m, m), (), (), ()]).unpack
        is_plain = is_small and not changes and settings.weight is None
        self._shortcut = Shortcut(settings) if is_plain else None
        if is_plain:  # Compile now, and not at the first outlier of a live stream.
            self._call(np.zeros(sum(map(np.size, state)) + m), *self._fixed)

    def __call__(self, state: Any, y: Any, changes: Any) -> tuple[Any, KalmanInfo]:
        if self._shortcut and (taken := self._shortcut(state, y)):
            return taken
        vector = np.concatenate([*state, y, *changes.values()], axis=None, dtype=float)
        with jax.enable_x64(True):
            _, time, *fields, is_finite = self._unpack(np.asarray(self._call(vector, *self._fixed)))
        if not is_finite:
            check_finite_state(state)
            read_array("y", y, gaps=True)
            raise ValueError(NOT_FINITE.format(state.time))
        *fields, weights, is_outlier, prediction, cov, log_likelihood, is_reset = fields
        info = KalmanInfo(
            weights, is_outlier.astype(bool), prediction, cov, log_likelihood, bool(is_reset)
        )
        return type(state)(_VERSION, np.int64(int(time)), *fields), info


@functools.lru_cache(maxsize=32)
def _compiled(tree: Any, layout: Any, kind: Any, shapes: Any, changing: Any, is_small: bool) -> Any:
    def step(vector: jax.Array, floats: jax.Array, *others: Any) -> jax.Array:
        packed = iter(
            Packing([shape for shape, dtype in layout if dtype.kind == "f"]).unpack(floats)
        )
        rest = iter(others)
        leaves = [
            next(packed).astype(dtype) if dtype.kind == "f" else next(rest) for _, dtype in layout
        ]
        parts = Packing([*shapes, shapes[-1], *dict(changing).values()]).unpack(vector)
        state, (y, *changes) = kind(*parts[: len(shapes)]), parts[len(shapes) :]
        state, info = pure_step(
            jax.tree.unflatten(tree, leaves),
            state._replace(time=state.time.astype(int)),
            y,
            dict(zip(dict(changing), changes, strict=True)),
        )
        fields = Packing.pack(state)
        return Packing.pack([fields, *info, jnp.isfinite(fields).all() & ~jnp.isinf(y).any()])

    return jax.jit(as_one_call(step) if is_small else step)
