"""Minimise a loss that can only be simulated, by preconditioned and averaged gradient steps.

Nothing is left to tune. The preconditioner is the loss's curvature over the bootstrap's own
spread, and the step and the number of steps follow from how noisy the simulations are beside the
resampling. The noise left in each draw then adds a set, small share to the posterior's variance.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from postbayes.compilation import Program
from postbayes.inputs import as_key, warn
from postbayes.resampling.objective import Objective, Resample
from postbayes.resampling.quasi_newton import Found

MAX_ROUNDS = 12
MAX_CHANGE = 3.0
"""In one round an axis grows or shrinks by at most this factor, and the centre moves this many."""

NUM_GRADIENTS, NUM_SECANTS = 48, 12

LEFTOVER_NOISE = 0.04
"""The share that simulation adds to the variance, in the noisiest direction."""

JITTER = 0.3
"""The variance of the steps about their minimum, over the posterior's. Averaging cannot undo the
bias that a larger one brings where the loss is not quadratic."""

MAX_STEP, MEMORIES = 0.5, 6
MIN_AVERAGED, MAX_AVERAGED = 16, 2000
MAX_DRIFT = 1.0
"""In posterior sds: how far a draw's average may lie from where its own gradients point."""


class Frame(NamedTuple):
    """`axes` span one posterior sd. Along them, `inverse` inverts the curvature."""

    center: np.ndarray
    axes: np.ndarray
    inverse: np.ndarray
    noise: float


def survey(objective: Objective, center: np.ndarray, axes: np.ndarray, rng: Any) -> Frame:
    """Walk to the minimum for the unweighted rows, while measuring the frame there."""
    count = max(NUM_GRADIENTS, 4 * len(center))
    for _ in range(MAX_ROUNDS):
        plain = objective.gradients(center, count, rng, is_plain=True) @ axes
        seed = rng.integers(2**63)  # The same simulations, so that only the weights differ.
        weighted, twin = (
            objective.gradients(center, count, np.random.default_rng(seed), is_plain=is_plain)
            for is_plain in (False, True)
        )
        inverse = _inverse_curvature(objective, center, axes, rng)
        if not (np.isfinite(plain).all() and np.isfinite(inverse).all()):
            raise ValueError(
                "The simulations, or their gradients, are NaN or infinite near the best fit. Keep "
                "the simulator finite over the support of the priors."
            )
        spreads, turn = np.linalg.eigh(_moment((weighted - twin) @ axes @ inverse))
        spreads = np.sqrt(np.maximum(spreads, 1e-12))
        move = -plain.mean(0) @ inverse
        noise = _moment((plain - plain.mean(0)) @ inverse @ turn / spreads)
        distance = np.linalg.norm(move @ turn / spreads)
        change = turn * np.clip(spreads, 1 / MAX_CHANGE, MAX_CHANGE)
        back = np.linalg.inv(change)
        center = center + axes @ move * min(1, MAX_CHANGE / np.linalg.norm(move))
        axes = axes @ change
        frame = Frame(center, axes, back @ inverse @ back.T, np.linalg.eigvalsh(noise)[-1])
        is_near = distance**2 < len(center) + 3 * np.trace(noise) / count
        if is_near and np.abs(np.log(spreads)).max() < math.log(2):
            break
    return frame


def _moment(rows: np.ndarray) -> np.ndarray:
    return rows.T @ rows / len(rows)


def _inverse_curvature(objective: Objective, center: Any, axes: Any, rng: Any) -> np.ndarray:
    """From secants one axis long, which see the curvature that lies in corners too."""
    seed = rng.integers(2**63)

    def slope(point: np.ndarray) -> np.ndarray:
        stream = np.random.default_rng(seed)
        return objective.gradients(point, NUM_SECANTS, stream, is_plain=True).mean(0) @ axes

    secants = np.array([slope(center + axis) - slope(center - axis) for axis in axes.T]) / 2
    if not np.isfinite(secants).all():
        return secants
    values, vectors = np.linalg.eigh((secants + secants.T) / 2)
    return vectors / np.maximum(np.abs(values), 1e-6 * np.abs(values).max()) @ vectors.T


def draw(objective: Objective, frame: Frame, count: int, rng: np.random.Generator) -> Found:
    needed = frame.noise / LEFTOVER_NOISE
    averaged = int(np.clip(needed, MIN_AVERAGED, MAX_AVERAGED))
    if needed > 3 * MAX_AVERAGED:
        warn(
            "The simulations are so noisy that they widen the posterior, by up to "
            f"{math.sqrt(1 + frame.noise / averaged) - 1:.0%}. Raise the loss's `num_simulations`."
        )
    step = float(np.clip(2 * JITTER / max(frame.noise, 1e-9), MEMORIES / MAX_AVERAGED, MAX_STEP))
    schedule = step, math.ceil(MEMORIES / step), averaged
    return objective.over_resamples(
        lambda stack: _descend_each(objective.program, frame, *schedule, stack),
        count,
        rng,
        "Minimising",
    )


@jax.jit
def _descend_each(
    program: Program, frame: Frame, step: float, discarded: int, averaged: int, stack: Resample
) -> Found:
    size = len(frame.center)
    longest = MAX_CHANGE * jnp.sqrt(size * (1 + frame.noise))

    def descend(resample: Resample) -> Found:
        def turn(number: Any, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            place, total, pull = carry
            key = jax.random.key_data(jax.random.fold_in(as_key(resample.key), number))
            point = frame.center + frame.axes @ place
            move = jax.grad(program)(point, resample._replace(key=key)) @ frame.axes @ frame.inverse
            move *= jnp.minimum(1, longest / jnp.linalg.norm(move))
            place -= step * jnp.nan_to_num(move)
            share = (number >= discarded) / averaged
            return place, total + share * place, pull + share * move

        zeros = jnp.zeros(size)
        _, mean, pull = jax.lax.fori_loop(0, discarded + averaged, turn, (zeros, zeros, zeros))
        return Found(frame.center + frame.axes @ mean, 0.0, jnp.abs(pull).max() < MAX_DRIFT)

    return jax.vmap(descend)(stack)
