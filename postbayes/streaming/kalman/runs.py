"""Running a filter over whole series, from the user's readings to the result."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from postbayes.alerts import warn
from postbayes.diagnostics.rows import positions
from postbayes.inputs import in_float64
from postbayes.streaming.kalman.algebra import diagonal
from postbayes.streaming.kalman.batch import Batch
from postbayes.streaming.kalman.beliefs import Moments
from postbayes.streaming.kalman.configuration import Configuration
from postbayes.streaming.kalman.engine import Carry, Record, Row, opening
from postbayes.streaming.kalman.model import stacks, varies
from postbayes.streaming.kalman.readings import Readings, read_controls
from postbayes.streaming.kalman.result import KalmanResult
from postbayes.streaming.kalman.smoothing import smoothed
from postbayes.streaming.kalman.state import FORMAT_VERSION, to_carry, to_state
from postbayes.streaming.kalman.weighing import FLAGGED
from postbayes.streaming.states import check_finite_state, check_state, has_tracer

ALWAYS = ("weights", "predictions", "log_likelihoods", "is_reset")

LOST, MIN_TO_DOUBT = 0.6, 30
"""Warn if over this share of so many readings is rejected. One dead sensor of two is not that."""


def bind(
    kf: Configuration, readings: Readings, controls: Any, state: Any, changes: Any, time: int = 0
) -> Batch:
    model, (num_series, num_steps, m) = kf._model, readings.values.shape
    controls, parts = read_controls(controls, readings), model.changed(changes)
    example = None if controls is None else controls[0, 0]
    if has_tracer(kf, readings.values, controls, state, changes):
        raise ValueError("Under a JAX transformation, use `step` in a scan, or `loss`.")
    settings = kf._settings(parts, example, is_pure=False)
    centered, means = kf._first_belief(), readings.initial_means(model)
    carry: Carry = opening(centered.shifted(means[0]), m, np)
    carry = carry._replace(time=np.int64(time))
    if state is not None:
        if readings.is_many:
            raise ValueError("`state` continues one series, and `y` holds many.")
        check_state(state, *kf._state_form, FORMAT_VERSION)
        check_finite_state(state)
        fields = [np.asarray(part, float) for part in state[2:]]
        carry = to_carry(type(state)(FORMAT_VERSION, np.int64(state.time), *fields))
    own = {name: part for name, part in parts.items() if name not in changes}
    varying = stacks(own, int(carry.time), num_steps)
    varying |= stacks({name: parts[name] for name in changes}, 0, num_steps)
    varying = {name: np.tile(stack, (num_series, 1, 1)) for name, stack in varying.items()}
    if controls is not None:
        varying["controls"] = controls.reshape(-1, *controls.shape[2:])
    rows = Row(readings.values.reshape(-1, m), varying)
    if num_series > 1:
        is_first = np.arange(len(rows.y)) % num_steps == 0
        rows = rows._replace(start=(np.repeat(means, num_steps, 0), is_first))
    shared = centered if num_series > 1 else None
    return Batch(settings, carry, rows, shared, num_steps, kf._is_small(settings))


@in_float64
def run(
    kf: Configuration, y: Any, controls: Any, state: Any, changes: Any, spreads: Any
) -> KalmanResult:
    """Filter, keeping the outputs named in `spreads`. With none, smooth."""
    readings = Readings.read(y, kf._model)
    batch = bind(kf, readings, controls, state, changes)
    if spreads is None:
        carry, record = smoothed(batch, (*ALWAYS, "prediction_covs"))
    else:
        carry, record = batch.run(*ALWAYS, "means", *spreads)
    batch.check_finite(record.means, carry)
    if callable(kf.weight) and not ((record.weights >= 0) & (record.weights <= 1)).all():
        raise ValueError("`weight` must return a number from 0 to 1.")
    if kf._is_default:
        _warn_if_lost(record.weights, batch.rows.y)
    last = None if readings.is_many else to_state(carry, np.int64(FORMAT_VERSION))
    ahead = functools.partial(_ahead, kf, readings, batch, changes, last, spreads)
    return _result(readings, batch, record, last, ahead)


def _warn_if_lost(weights: np.ndarray, y: np.ndarray) -> None:
    count = y.size - np.count_nonzero(np.isnan(y))
    if count >= MIN_TO_DOUBT and (share := 1 - np.count_nonzero(weights >= FLAGGED) / count) > LOST:
        warn(
            "lost-track",
            f"The filter rejected {share:.0%} of the readings, so it has probably lost the track. "
            "`process_cov` or `noise_cov` may be far too small: kf.fit(y) learns them.",
        )


def _result(
    readings: Readings, batch: Batch, record: Record, state: Any, ahead: Callable[..., Any]
) -> KalmanResult:
    shaped, labels = jax.tree.map(readings.shaped, record), readings.labels
    log_likelihood = shaped.log_likelihoods.sum(-1)
    return KalmanResult(
        labels.on(shaped.means),
        shaped.covs,
        labels.on(shaped.weights, by_column=True),
        labels.on(shaped.predictions, by_column=True),
        shaped.prediction_covs,
        log_likelihood if readings.is_many else float(log_likelihood),
        positions(shaped.is_reset),
        state,
        _variances=shaped.variances,
        _y=readings.shaped(batch.rows.y),
        _labels=labels,
        _readings=functools.partial(_expected_readings, readings, batch, record),
        _forecast=ahead,
    )


@in_float64
def _expected_readings(readings: Readings, batch: Batch, record: Record) -> Any:
    """The mean and variance of another reading at each step, under the result's beliefs."""

    def expected(belief: Moments, changes: Any) -> Any:
        system = batch.settings.system._replace(**changes)
        outlook = belief.observe(system)
        return outlook.mean, diagonal(outlook.cov) + diagonal(system.noise_cov)

    moments = record.predictions, record.prediction_vars
    if record.covs is not None:
        moments = jax.jit(jax.vmap(expected))(
            Moments(record.means, record.covs), batch.rows.changes
        )
    return [readings.shaped(np.asarray(part)) for part in moments]


@in_float64
def _ahead(
    kf: Configuration,
    past: Readings,
    batch: Batch,
    past_changes: Any,
    state: Any,
    spreads: Any,
    num_steps: int,
    controls: Any,
    changes: Any,
) -> KalmanResult:
    """The filter, run on gaps from where each series ended."""
    used = kf._model.changed(past_changes)
    later = {k: used[k][batch.num_steps :] if varies(used[k]) else used[k] for k in past_changes}
    stacks({k: part for k, part in later.items() if k not in changes}, 0, num_steps)
    changes, spreads = later | changes, spreads or ("covs", "prediction_covs")
    future = past.gaps(num_steps)
    if not past.is_many:
        return run(kf, future, controls, state, changes, spreads)

    beliefs = jax.tree.map(lambda a: past.shaped(a)[:, -1], batch.run("belief")[1].belief)
    whole = bind(kf, future, controls, None, changes, batch.num_steps)
    records = []
    for number in range(len(past.values)):
        span = slice(number * num_steps, (number + 1) * num_steps)
        belief = jax.tree.map(lambda stack, at=number: stack[at], beliefs)
        carry = whole.carry._replace(belief=belief)
        rows = jax.tree.map(lambda stack, at=span: stack[at], whole.rows._replace(start=None))
        one = replace(whole, carry=carry, rows=rows, centered=None)
        records.append(one.run(*ALWAYS, "means", *spreads)[1])
    record = jax.tree.map(lambda *parts: np.concatenate(parts), *records)
    return _result(future, whole, record, None, _no_further)


def _no_further(*arguments: Any) -> Any:
    raise ValueError("This is a forecast of many series. Ask the filter's result for a longer one.")
