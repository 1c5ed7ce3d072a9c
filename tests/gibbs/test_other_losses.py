"""Whole fits with the losses that freeze a kernel, a density estimate or simulations."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density
from scipy import stats

import postbayes as pb
from tests import scenarios

SHORT = {"num_warmup": 200, "num_samples": 500}


def test_the_mmd_finds_the_main_sequence_in_any_units():
    x, y = pb.datasets.stars().to_numpy().T
    options = SHORT | {"loss": pb.losses.MMD()}
    fits = [
        scenarios.fit(scenarios.line, x - 4.4, u * (y - 5), 3 * u, options=options)[0]
        for u in (1.0, 1e4)
    ]
    assert 2 < fits[0].modes[0].params["slope"] < 3.5
    assert {10, 19, 29, 33} <= set(fits[0].outliers)
    assert fits[1].modes[0].params["slope"] / 1e4 == pytest.approx(
        fits[0].modes[0].params["slope"], rel=1e-3
    )
    assert fits[1].loss.kernel.lengthscale / 1e4 == pytest.approx(
        fits[0].loss.kernel.lengthscale, rel=1e-3
    )
    assert fits[1].learning_rate == pytest.approx(fits[0].learning_rate, rel=1e-3)


def test_hellinger_is_as_precise_as_bayes_on_the_clean_rows_and_skips_gaps():
    clean = np.random.default_rng(0).normal(5, 2, 600)
    y = np.append(clean, [np.nan, 60, 80, 95])
    post, _ = scenarios.fit(scenarios.location, y, options=SHORT | {"loss": pb.losses.Hellinger()})
    assert post.samples["mean"].mean() == pytest.approx(clean.mean(), abs=0.04)
    assert post.samples["mean"].std() == pytest.approx(stats.sem(clean), rel=0.2)
    assert {601, 602, 603} <= set(post.outliers)
    with pytest.raises(ValueError, match="For other data"):
        post.loss(dist.Normal(0, 1), clean)


def counts(y):
    numpyro.sample("y", dist.Poisson(jnp.exp(numpyro.sample("log_rate", dist.Normal(1, 1)))), obs=y)


@pytest.mark.slow
def test_frozen_counts_give_nearly_the_exact_posterior_and_can_be_sampled_again():
    y = np.append(np.random.default_rng(0).poisson(4, 60), [50, 60, 70])
    points, grid = np.arange(100), np.linspace(0.8, 2, 300)
    chances = stats.poisson.pmf(points, np.exp(grid)[:, None])
    smoothed = chances @ np.exp(-((points[:, None] - points) ** 2) / 8)
    total = 63 * np.sum(smoothed * chances, 1) - 2 * smoothed[:, y].sum(1)
    weights = np.exp(-1.5 * total - (grid - 1) ** 2 / 2)
    center = np.average(grid, weights=weights)
    sd = np.average((grid - center) ** 2, weights=weights) ** 0.5

    options = SHORT | {"loss": pb.losses.MMD(pb.kernels.RBF(2.0)), "learning_rate": 1.5}
    post, _ = scenarios.fit(counts, y, options=options)
    assert post.samples["log_rate"].mean() == pytest.approx(center, abs=0.5 * sd)
    # Reweighting 32 draws widens it by 6%, give or take 5%.
    assert post.samples["log_rate"].std() == pytest.approx(1.06 * sd, rel=0.15)

    again = pb.generalize(counts, post.loss, post.learning_rate)
    logs = jax.lax.map(lambda value: log_density(again, (y,), {}, {"log_rate": value})[0], grid)
    mass = np.asarray(jax.nn.softmax(logs))
    assert post.samples["log_rate"].mean() == pytest.approx(mass @ grid, abs=0.15 * sd)
    spread = np.sqrt(mass @ (grid - mass @ grid) ** 2)
    assert post.samples["log_rate"].std() == pytest.approx(spread, rel=0.1)


def log_counts(y):
    numpyro.sample("y", dist.Poisson(jnp.exp(numpyro.sample("t", dist.Normal(5, 5)))), obs=y)


def log_normal(y):
    numpyro.sample("y", dist.LogNormal(numpyro.sample("t", dist.Normal(5, 5)), 0.5), obs=y)


RNG = np.random.default_rng(0)
SMALL, LARGE, POSITIVE = RNG.poisson(4, 60), RNG.poisson(1e5, 60), RNG.lognormal(6, 0.5, 60)


@pytest.mark.parametrize(
    ("model", "y", "loss", "doubt"),
    [
        (log_counts, SMALL, pb.losses.Hellinger(), None),
        (log_counts, LARGE, pb.losses.Hellinger(), "occur only once"),
        (log_normal, POSITIVE, pb.losses.Hellinger(bandwidth=0.2), None),
        (log_normal, POSITIVE, pb.losses.Hellinger(bandwidth=60), "in logarithms"),
        (log_normal, POSITIVE, pb.losses.MMD(jnp.minimum), None),
        (log_normal, POSITIVE, pb.losses.MMD(lambda a, b: abs(a - b)), "not positive definite"),
    ],
)
def test_a_loss_that_does_not_suit_the_data_says_so(model, y, loss, doubt):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pb.PostBayesWarning)
        pb.GridPosterior(model, loss=loss, grid=np.linspace(0, 13, 50)).fit(y)
    doubts = [str(w.message) for w in caught if "At site 'y'" in str(w.message)]
    assert [doubt in text for text in doubts] == [True] * bool(doubt)


def test_counts_take_no_bandwidth():
    with pytest.raises(ValueError, match="leave out `bandwidth`"):
        pb.GibbsPosterior(log_counts, loss=pb.losses.Hellinger(bandwidth=2)).fit(SMALL)


def test_rows_that_all_agree_cannot_set_a_rate():
    with pytest.raises(ValueError, match="are the same"):
        pb.GibbsPosterior(log_counts, loss=pb.losses.NegLogLikelihood()).fit([3] * 9 + [None])
