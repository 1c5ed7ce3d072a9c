"""Series with known changes, for the detector's tests and benchmarks."""

import numpy as np

import postbayes as pb

STEPS = [250, 500, 750]


def spiked_steps(rng):
    y = rng.normal(size=1000) + np.repeat(np.cumsum([0, *rng.choice([-3, 3], 3)]), 250)
    y[rng.choice(1000, 12, replace=False)] += rng.choice([-1, 1], 12) * rng.uniform(8, 20, 12)
    return y


def _after(rng, change):
    time = np.arange(600)
    return change(rng.normal(size=600), time, time >= 300)


# Each has its generator, the true changes, and the margin within which they must be found.
CASES = {
    "steps and spikes": (spiked_steps, STEPS, 5),
    "with gaps": (
        lambda rng: np.where(rng.random(1000) < 0.1, np.nan, spiked_steps(rng)),
        STEPS,
        5,
    ),
    "sd × 3": (lambda rng: _after(rng, lambda e, t, on: e * (1 + 2 * on)), [300], 20),
    "step on a trend": (lambda rng: _after(rng, lambda e, t, on: e + 0.05 * t + 4 * on), [300], 20),
    "slope": (lambda rng: _after(rng, lambda e, t, on: e + 0.1 * (t - 300) * on), [300], 20),
    "Poisson 2 → 6": (lambda rng: rng.poisson(np.repeat([2, 6], 300)), [300], 20),
}


def is_exact(found, truth, margin):
    return len(found) == len(truth) and bool(np.all(np.abs(found - np.array(truth)) <= margin))


def success_rate(case, seeds, **options):
    make, truth, margin = CASES[case]
    detector = pb.ChangepointDetector(**options)
    fits = (detector.fit(make(np.random.default_rng(seed))) for seed in range(seeds))
    return np.mean([is_exact(fit.changepoints, truth, margin) for fit in fits])
