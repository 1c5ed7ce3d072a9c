"""Regression problems with known outliers, for the GP's tests and benchmarks."""

from typing import NamedTuple

import numpy as np

import postbayes as pb


class Case(NamedTuple):
    """If `is_latent`, the test targets are f itself, and otherwise noisy observations."""

    X: np.ndarray
    y: np.ndarray
    is_bad: np.ndarray
    test_X: np.ndarray
    test_y: np.ndarray
    is_latent: bool


def sine(rng, amplitude=1.0, num_rows=150):
    x, grid = np.sort(rng.uniform(0, 10, num_rows)), np.linspace(0.2, 9.8, 200)
    y = amplitude * np.sin(x) + 0.2 * rng.normal(size=num_rows)
    return Case(x, y, np.zeros(num_rows, bool), grid, amplitude * np.sin(grid), True)


def split(X, y, rng, test=None):
    """With the rows in `test` held out, or else a random fifth."""
    test = rng.permutation(len(y))[: len(y) // 5] if test is None else test
    train = np.setdiff1d(np.arange(len(y)), test)
    return Case(X[train], y[train], np.zeros(len(train), bool), X[test], y[test], False)


def shifted(case, rng, signs=(-1, 1)):
    """A tenth of the rows off by 3 to 9 sds of y."""
    is_bad = rng.permutation(len(case.y)) < len(case.y) // 10
    offsets = rng.choice(signs, len(is_bad)) * rng.uniform(3, 9, len(is_bad)) * case.y.std()
    return case._replace(y=case.y + is_bad * offsets, is_bad=is_bad)


def at_the_mean(rng):
    """A tenth of the rows, all where the signal is large, read as 0."""
    case = sine(rng, amplitude=10)
    rows = rng.choice(np.flatnonzero(abs(case.y) > 5), len(case.y) // 10, replace=False)
    is_bad = np.isin(np.arange(len(case.y)), rows)
    return case._replace(y=np.where(is_bad, 0, case.y), is_bad=is_bad)


def neighbors(rng, count=8):
    case, first = sine(rng), rng.integers(10, 130)
    is_bad = np.isin(np.arange(len(case.y)), first + np.arange(count))
    return case._replace(y=case.y + 3 * is_bad, is_bad=is_bad)


SYNTHETIC = {
    "sine": sine,
    "sine, shifted": lambda rng: shifted(sine(rng), rng),
    "sine, shifted up": lambda rng: shifted(sine(rng), rng, [1]),
    "at the mean": at_the_mean,
    "8 neighbours": neighbors,
}


def score(case, fit):
    """RMSE, and the coverage of 95% intervals."""
    means, variances = fit.predict(case.test_X, noise=not case.is_latent)
    errors = means - case.test_y
    return np.sqrt(np.mean(errors**2)), np.mean(abs(errors) < 1.96 * np.sqrt(variances))


def compare(cases, **options):
    """The GP against an ordinary one that is told the outliers, as means over `cases`."""
    rows = []
    for case in cases:
        fit = pb.RobustGP(progress=False, **options).fit(case.X, case.y)
        oracle = pb.RobustGP(weight=None).fit(case.X, np.where(case.is_bad, np.nan, case.y))
        is_flagged = np.isin(np.arange(len(case.y)), fit.outliers)
        found = is_flagged[case.is_bad].mean() if case.is_bad.any() else np.nan
        rows.append(
            [*score(case, fit), *score(case, oracle), found, is_flagged[~case.is_bad].mean()]
        )
    error, coverage, oracle_error, oracle_coverage, found, false = np.mean(rows, 0)
    return {
        "ratio": error / oracle_error,
        "coverage": coverage,
        "oracle's": oracle_coverage,
        "found": found,
        "false": false,
    }
