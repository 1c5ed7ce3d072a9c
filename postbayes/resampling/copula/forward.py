"""The copula update for imagined observations, in single precision, which is many times faster."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from postbayes import progress
from postbayes.compilation import in_parallel
from postbayes.resampling.copula.recursion import CLIP, normal_scores, step_sizes

BLOCK_VALUES, CHUNK_STEPS = 2**12, 1000
"""A block of paths stays in the processor's cache, and takes this many steps at a call."""


def resample(
    pdf: np.ndarray,
    cdf: np.ndarray,
    rho: float,
    num_seen: int,
    shape: tuple[int, int],
    uniforms: np.ndarray | np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The pdf and the cdf at the end of each path. `shape` is (paths, steps)."""
    count, num_steps = shape
    size = int(np.clip(BLOCK_VALUES // len(pdf), 1, count))
    # Single precision has no digits to spare near 1, so the right half holds 1 − cdf.
    sides = np.where(cdf > 0.5, -1.0, 1.0)
    first = [
        np.tile(part, (size, 1)).astype(np.float32) for part in (pdf, (1 - sides) / 2 + sides * cdf)
    ]
    starts = range(0, count, size)
    streams = uniforms.spawn(len(starts)) if isinstance(uniforms, np.random.Generator) else None

    def block(number: int) -> Any:
        state, paths = tuple(first), np.minimum(starts[number] + np.arange(size), count - 1)
        for done in range(0, num_steps, CHUNK_STEPS):
            length = min(CHUNK_STEPS, num_steps - done)
            scores = np.zeros((CHUNK_STEPS, size), np.float32)
            scores[:length] = normal_scores(
                streams[number].random((length, size))
                if streams
                else uniforms[paths, done : done + length].T  # type: ignore[index]
            )
            sizes = step_sizes(num_seen + done + 1, CHUNK_STEPS).astype(np.float32)
            settings = np.array([rho * sides, sides * 0 + (1 - rho**2) ** -0.5], np.float32)
            state = jax.block_until_ready(_steps(state, scores, sizes, settings, length))
        return state

    pdfs, tails = np.empty((2, len(starts) * size, len(pdf)))
    with progress.bar("Resampling", len(starts)) as bar:
        for start, (own_pdfs, own_tails) in zip(
            starts, in_parallel(block, range(len(starts))), strict=True
        ):
            pdfs[start : start + size], tails[start : start + size] = own_pdfs, own_tails
            bar.update()
    return pdfs[:count], (1 - sides) / 2 + sides * tails[:count]


@jax.jit
def _steps(state: Any, scores: Any, sizes: Any, settings: Any, length: int) -> Any:
    signed_rho, sharpness = settings[0][None], settings[1, 0]

    def step(number: Any, state: Any) -> Any:
        (pdf, tail), a = state, sizes[number]
        # In units of √2, which the error function wants.
        z = jax.lax.erf_inv(2 * jnp.clip(tail, CLIP, 1 - CLIP) - 1)
        u = (z - signed_rho * scores[number][:, None] * 0.5**0.5) * sharpness
        copula = sharpness * jnp.exp(z**2 - u**2)
        conditional = jnp.clip((1 + jax.lax.erf(u)) / 2, CLIP, 1 - CLIP)
        return pdf + pdf * (a * (copula - 1)), tail + a * (conditional - tail)

    return jax.lax.fori_loop(0, length, step, state)
