"""The automatic calibration and the automatic bell, against textbook answers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import postbayes as pb
from postbayes.losses import KernelStein, ScoreMatching

GAUSSIAN, GAMMA = pb.families.gaussian(), pb.families.gamma()
LOCATION = pb.ExponentialFamily(lambda x: x, lambda x: -(x**2) / 2)
both_losses = pytest.mark.parametrize("loss", [ScoreMatching(), KernelStein()], ids=repr)


def fit(family, x, **options):
    return pb.ConjugatePosterior(family, constraint=None, **options).fit(x)


def sds(result):
    return np.diag(result.cov) ** 0.5


@both_losses
def test_the_covariance_is_the_sandwich(loss):
    x = np.random.default_rng(0).gamma(0.5, size=1000)
    result = fit(GAMMA, x, loss=loss)

    @jax.jit
    def derivatives(theta, ones):
        def total(theta, weights):
            return result.loss.total(GAMMA(theta), x, row_weights=weights)

        by_row = jax.jacrev(jax.grad(total), 1)(theta, ones)
        return jax.hessian(total)(theta, ones), by_row

    influences = np.linalg.solve(*derivatives(result.mean, np.ones(1000)))
    np.testing.assert_allclose(result.cov, 1000 * np.cov(influences), rtol=0.02)


@pytest.mark.parametrize("distance", [0, 1, 30])
def test_a_wrong_prior_meets_the_data_at_their_own_precision(distance):
    x = np.random.default_rng(0).gamma(3, 1 / 2, 500)
    alone = fit(GAMMA, x)
    prior_mean = np.array([3, 2]) + distance * np.array([1, -0.05])
    result = fit(GAMMA, x, prior=dist.Normal(prior_mean, 0.2))
    precision = np.linalg.inv(alone.cov)
    cov = np.linalg.inv(precision + 25 * np.eye(2))
    np.testing.assert_allclose(result.cov, cov, rtol=1e-6)
    np.testing.assert_allclose(result.mean, cov @ (precision @ alone.mean + 25 * prior_mean), 1e-6)


def test_a_wrong_prior_pulls_as_it_does_under_bayes():
    x = np.random.default_rng(0).normal(size=400)
    x = (x - x.mean()) / x.std()
    result = fit(LOCATION, x, loss=ScoreMatching(None), prior=dist.Normal(10, 0.1))
    np.testing.assert_allclose([*result.mean, *sds(result)], [2, 500**-0.5], rtol=0.01)


@both_losses
def test_a_stream_ends_as_wide_as_one_fit(loss):
    x = np.random.default_rng(0).gamma(0.5, size=1000)
    result = start = fit(GAMMA, x[:100], loss=loss)
    for piece in [x[100], *np.array_split(x[101:], 4)]:
        result = result.update(piece)
    whole = fit(GAMMA, x, loss=start.loss)
    np.testing.assert_allclose(result.mean, whole.mean, rtol=1e-9)
    np.testing.assert_allclose(sds(result), sds(whole), rtol=0.05)


def clustered(seed):
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(100), 8)
    return rng.normal(size=100)[labels] + rng.normal(size=800), labels


def test_clusters_give_the_standard_error_of_their_means_and_move_nothing():
    x, labels = clustered(0)
    result = fit(LOCATION, x, loss=ScoreMatching(None), clusters=labels)
    assert sds(result) == pytest.approx(pd.Series(x).groupby(labels).mean().sem(), rel=0.02)
    plain, grouped = (
        fit(GAUSSIAN, x, prior=dist.Normal(5, 0.1), clusters=each) for each in (None, labels)
    )
    np.testing.assert_allclose(grouped.mean, plain.mean)
    assert (sds(grouped) > sds(plain)).all()


@both_losses
def test_clusters_may_arrive_in_a_stream(loss):
    x, labels = clustered(1)
    start = fit(GAUSSIAN, x[:400], loss=loss, clusters=labels[:400])
    result = start.update(x[400:], clusters=labels[:400])
    whole = fit(GAUSSIAN, x, loss=start.loss, clusters=labels)
    np.testing.assert_allclose(sds(result), sds(whole), rtol=0.05)
    with pytest.raises(ValueError, match="Give `clusters` to `update`"):
        start.update(x[400:])


def test_cluster_labels_come_from_any_library_and_a_missing_row_needs_none():
    x, labels = clustered(0)
    x[0], names = np.nan, [None, *map(str, labels[1:])]
    expected = fit(GAUSSIAN, x, clusters=labels)
    rows = pd.Series(x, range(5, 805))
    for each in names, pl.Series(names), pl.DataFrame({"school": names}), xr.DataArray(labels):
        np.testing.assert_allclose(fit(GAUSSIAN, rows, clusters=each).cov, expected.cov)
    assert expected.update(1.0, clusters="new").num_rows == 800


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clusters": np.arange(59)}, "each of the 60 rows"),
        ({"clusters": np.arange(60) % 2}, "at least 3"),
        ({"clusters": [*range(59), None]}, "no label at position 59"),
        ({"clusters": [*"abc" * 19, "a", "b", np.nan]}, "no label at position 59"),
        ({"clusters": xr.DataArray(range(60), {"row": range(1, 61)})}, "different indexes"),
        ({"clusters": pd.Series(range(60), range(1, 61))}, "different indexes"),
        ({"clusters": np.arange(60), "learning_rate": 1.0}, "needs learning_rate"),
    ],
)
def test_bad_clusters_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit(GAUSSIAN, pd.Series(np.linspace(-1, 1, 60)), **options)


@both_losses
def test_two_fifths_of_the_rows_may_be_outliers(loss):
    x = np.random.default_rng(0).normal(3, 2, 500) + 20 * (np.arange(500) < 200)
    with pytest.warns(pb.PostBayesWarning, match="ignores 4.% of the rows"):
        result = fit(GAUSSIAN, x, loss=loss)
    clean = x[200:]
    likelihood = np.array([clean.mean(), 1]) / clean.var()
    np.testing.assert_array_less(np.abs(result.mean - likelihood), 1.5 * sds(result))


@pytest.mark.filterwarnings("ignore:The automatic weight")
def test_a_family_with_two_modes_keeps_both():
    grid = np.linspace(-2, 2, 4001)
    density = np.exp(0.25 * grid + 12 * grid**2 - 6 * grid**4)
    x = np.random.default_rng(0).choice(grid, 500, p=density / density.sum())
    result = fit(pb.ExponentialFamily(lambda x: jnp.array([x, x**2, x**3, x**4])), x)
    np.testing.assert_array_less(np.abs(result.mean - [0.25, 12, 0, -6]), 3 * sds(result))
    assert sds(result)[1] < 4


def test_low_ratings_are_no_cluster_of_outliers():
    x = np.repeat([1.0, 2, 3, 4, 5], [20, 10, 20, 60, 90])
    assert fit(GAUSSIAN, x).weights[x == 2].min() > 0.3


def test_rows_that_only_defy_a_correlation_are_ignored():
    def statistic(x):
        return -jnp.array([x[0] ** 2 / 2, x[1] ** 2 / 2, x[0] * x[1]])

    x = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.95], [0.95, 1]], 500)
    precision = np.linalg.inv(x[25:].T @ x[25:] / 475)[[0, 1, 0], [0, 1, 1]]
    x[:25] = [1.5, -1.5]
    result = fit(pb.ExponentialFamily(statistic), x)
    assert result.weights[:25].max() < 1e-4
    np.testing.assert_array_less(np.abs(result.mean - precision), 1.5 * sds(result))
