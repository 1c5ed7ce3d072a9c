"""`GibbsPosterior` and its diagnostics, on models with no normaliser or no density."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special

import postbayes as pb
from tests import scenarios

SHORT = {"num_warmup": 200, "num_samples": 500}


def test_score_matching_centers_its_weight_on_a_regression_in_any_units():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    y = 1 + 5 * x + rng.normal(size=200) - 12 * (np.arange(200) < 20)
    options = SHORT | {"loss": pb.losses.ScoreMatching()}
    (post, warned), (scaled, _) = (
        scenarios.fit(scenarios.line, x, u * y, 100 * u, options=options) for u in (1.0, 1e-5)
    )
    table = post.summary()
    assert not warned
    np.testing.assert_array_less(np.abs(table["mean"] - [1, 5, 1]), 3 * table.sd)
    assert 1 < table.sd["slope"] * 180**0.5 < 1.6
    assert set(range(20)) <= set(post.outliers)
    assert scaled.learning_rate == pytest.approx(post.learning_rate, rel=1e-4)
    far = pb.diagnostics.influence(post, x=[0.0, 0.0], y=[2.0, 50.0]).means.abs()["intercept"]
    assert far.iloc[1] < 0.05 * far.iloc[0]


def test_the_influence_of_a_row_on_the_kernel_stein_posterior_is_the_slope_of_its_mean():
    def model(y):
        mean = numpyro.sample("mean", dist.Normal(0, 1))
        numpyro.sample("y", pb.Unnormalized(lambda x: mean * x - x**2 / 2), obs=y)

    y, loss = np.linspace(-1, 3, 30), pb.losses.KernelStein(pb.kernels.IMQ(1.0), None)
    post, _ = scenarios.fit(model, y, options={"loss": loss, "learning_rate": 1.0})
    assert post.outliers is None
    with pytest.raises(NotImplementedError, match="cannot be sampled"):
        post.predict()
    grid = np.linspace(-1, 3, 400)

    @jax.jit
    def mean(share):
        weights = jnp.append(jnp.full(30, 1 - share), 30 * share)
        total = lambda m: loss.total(dist.Normal(m, 1), np.append(y, 6), row_weights=weights)  # noqa: E731
        return jax.nn.softmax(-jax.vmap(total)(grid) - grid**2 / 2) @ grid

    slope = float(mean(1e-6) - mean(0.0)) / 1e-6
    assert pb.diagnostics.influence(post, [6.0]).means["mean"].item() == pytest.approx(
        slope, rel=0.15
    )


def test_counts_with_no_normalizer_match_a_grid_and_the_default_loss_names_theirs():
    def model(y):
        rate = numpyro.sample("rate", dist.Exponential(0.1))
        numpyro.sample("y", pb.families.conway_maxwell_poisson(rate, 1.0), obs=y)

    y, grid = np.random.default_rng(0).poisson(4, 200), np.linspace(2, 7, 1000)
    options = {"loss": pb.losses.DiscreteFisher(), "learning_rate": 2.0}
    masses = special.softmax(-2 * (y @ y / grid**2 - 2 * (y + 1).sum() / grid) - grid / 10)
    exact = pb.GridPosterior(model, **options).fit(y).summary().loc["rate"]
    assert exact["mean"] == pytest.approx(masses @ grid, rel=1e-4)
    with pytest.raises(ValueError, match="DiscreteFisher"):
        pb.GibbsPosterior(model).fit(y)


def test_a_simulator_gives_the_scoring_rule_posterior_of_its_closed_form():
    def simulated(y):
        mean = numpyro.sample("mean", dist.Normal(0, 100))
        sigma = numpyro.sample("sigma", dist.HalfNormal(100))
        law = pb.Simulator(lambda key, shape: mean + sigma * jax.random.normal(key, shape))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", law, obs=y)

    y = np.append(np.random.default_rng(0).normal(40, 2, 80), [90, 95, np.nan])
    options = SHORT | {"loss": pb.losses.MMD()}
    exact, post = (scenarios.fit(m, y, options=options)[0] for m in (scenarios.location, simulated))
    gaps = (post.summary() - exact.summary()).div(exact.summary().sd, axis=0)
    np.testing.assert_allclose(gaps["mean"], 0, atol=0.6)
    np.testing.assert_allclose(gaps.sd, 0, atol=0.25)
    assert post.outliers.tolist() == [80, 81]


def test_a_corner_in_an_unnormalized_density_is_refused():
    def model(y):
        rate = numpyro.sample("rate", dist.LogNormal())
        numpyro.sample("y", pb.Unnormalized(lambda x: -rate * jnp.abs(x)), obs=y)

    with pytest.raises(ValueError, match="corner"):
        pb.GibbsPosterior(model, loss=pb.losses.ScoreMatching(None)).fit(np.linspace(-2, 3, 40))


def test_a_forgotten_event_shape_or_key_is_noticed():
    with pytest.raises(ValueError, match=r"event_shape=\(2,\)"):
        pb.losses.ScoreMatching(None)(
            pb.Unnormalized(lambda x: -(jnp.sum(x**2) ** 2)), np.ones((5, 2))
        )
    with pytest.warns(pb.PostBayesWarning, match="never uses its key"):
        pb.Simulator(lambda key, shape: np.random.default_rng(0).normal(size=shape))


def test_a_count_at_the_top_of_its_type_does_not_wrap():
    share = pb.losses.DiscreteFisher()(dist.Poisson(4.0), np.array([255], np.uint8))
    assert share.item() == pytest.approx((255 / 4) ** 2 - 2 * 256 / 4)
