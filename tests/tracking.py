"""Simulated tracks with known states, for the filters' tests and benchmarks."""

import numpy as np

import postbayes as pb

STEP = 0.1


def model(name):
    """The options of a local level, or of a constant-velocity tracker with 2 or 10 sensors."""
    if name == "level":
        transition, process_cov, observation, noise_var = np.eye(1), 0.1 * np.eye(1), np.eye(1), 1.0
    else:
        transition, process_cov, noise_var = (
            np.eye(4) + STEP * np.eye(4, k=2),
            0.1 * np.eye(4),
            10.0,
        )
        observation = np.tile(np.eye(2, 4), ({"tracker": 1, "ten sensors": 5}[name], 1))
    return {
        "transition": transition,
        "process_cov": process_cov,
        "observation": observation,
        "noise_cov": noise_var * np.eye(len(observation)),
        "initial_mean": np.zeros(len(transition)),
        "initial_cov": np.eye(len(transition)),
    }


def simulate(options, num_series, num_steps, rng):
    """States, and readings without noise, each shaped (series, steps, ...)."""
    zeros = np.zeros(len(options["transition"]))
    state = rng.multivariate_normal(options["initial_mean"], options["initial_cov"], num_series)
    states = rng.multivariate_normal(zeros, options["process_cov"], (num_series, num_steps))
    for step in range(num_steps):
        state = states[:, step] = state @ options["transition"].T + states[:, step]
    return states, states @ options["observation"].T


def errors(case, shape, rng):
    """Each reading's error in sds, and whether an oracle would skip it."""
    noise, is_bad = rng.normal(size=shape), np.zeros(shape, bool)
    offsets = rng.choice([-1, 1], shape) * rng.uniform(20, 100, shape)
    if case == "student":
        noise = rng.standard_t(2, shape)
        return noise, abs(noise) > 3
    if case == "spikes":
        is_bad = rng.random(shape) < 0.1
    elif case.startswith("bursts"):
        is_bad[:, np.arange(shape[1]) % 200 >= 200 - int(case.split()[-1])] = True
    elif case == "biased":
        is_bad[:, shape[1] // 10 :, 3], offsets = True, 20
    return noise + is_bad * offsets, is_bad


def in_units(options, unit):
    powers = {"process_cov": 2, "noise_cov": 2, "initial_cov": 2, "initial_mean": 1}
    return {name: value * unit ** powers.get(name, 0) for name, value in options.items()}


def accuracy(name, case, num_series, num_steps=1000, unit=1.0, seed=0, **settings):
    """The filter's RMSE over the oracle's, and the coverage of its 95% intervals."""
    rng, options = np.random.default_rng(seed), in_units(model(name), unit)
    states, signal = simulate(options, num_series, num_steps, rng)
    noise, is_bad = errors(case, signal.shape, rng)
    y = signal + noise * np.sqrt(options["noise_cov"][0, 0])
    out = pb.KalmanFilter(**options, **settings).filter(y)
    oracle = pb.KalmanFilter(**options, weight=None).filter(np.where(is_bad, np.nan, y))
    ratio = np.sqrt(np.mean((out.means - states) ** 2) / np.mean((oracle.means - states) ** 2))
    return ratio, np.mean(abs(out.means - states) < 1.96 * out.sds)


def recovery(name, case, num_series, unit=1.0, seed=0, **settings):
    """The steps until the first state is back within 3 of a sensor's sds, in each series."""
    rng, options = np.random.default_rng(seed), in_units(model(name), unit)
    sd, start = np.sqrt(options["noise_cov"][0, 0]), 0 if case == "far start" else 100
    states, _ = simulate(options, num_series, start + 200, rng)
    states[:, start:, 0] += sd * (1000 if case == "far start" else 50)
    y = states @ options["observation"].T
    y += sd * rng.normal(size=y.shape)
    if case == "jump, one biased":
        y[:, 30:, 2] += 20 * sd
    if case == "jump, one stuck":
        y[:, 30:, 2] = -9999 * unit
    out = pb.KalmanFilter(**options, **settings).filter(y)
    is_back = abs(out.means - states)[:, start:, 0] < 3 * sd
    return np.where(is_back.any(1), is_back.argmax(1), np.inf)
