import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, linalg, stats

import postbayes as pb
from postbayes.divergences import (
    KL,
    MMD,
    ChiSquared,
    FDivergence,
    Hellinger,
    Renyi,
    TotalVariation,
    Wasserstein,
)

KEY = jax.random.key(0)
REFERENCE = json.loads((Path(__file__).parents[1] / "reference/gvi_closed_forms.json").read_text())
REVERSE = FDivergence(lambda t: -jnp.log(t))

# Each definition, as a function of two densities and the weights of a quadrature.
DEFINITIONS = {
    KL(): lambda q, p, w: np.sum(w * q * np.log(q / p)),
    Renyi(0.3): lambda q, p, w: np.log(np.sum(w * q**0.3 * p**0.7)) / (0.3 * -0.7),
    Renyi(1.5): lambda q, p, w: np.log(np.sum(w * q**1.5 * p**-0.5)) / (1.5 * 0.5),
    ChiSquared(): lambda q, p, w: np.sum(w * q**2 / p) - 1,
    Hellinger(): lambda q, p, w: 1 - np.sum(w * np.sqrt(q * p)),
    TotalVariation(): lambda q, p, w: np.sum(w * np.abs(q - p)) / 2,
    REVERSE: lambda q, p, w: np.sum(w * p * np.log(p / q)),
}
CLOSED = [KL(), Renyi(0.3), Renyi(1.5), ChiSquared(), Hellinger(), Wasserstein(), MMD()]

MEANS = np.array([0.3, -0.2]), np.array([-0.1, 0.4])
FULL = np.array([[0.5, 0.2], [0.2, 0.4]]), np.array([[1.2, -0.3], [-0.3, 0.9]])
DIAGONAL = np.diag([0.5, 0.4]), np.diag([1.2, 0.9])
SHAPES = {"full": FULL, "diagonal": DIAGONAL}
SHAPES |= {"full q": (FULL[0], DIAGONAL[1]), "full p": (DIAGONAL[0], FULL[1])}


def gaussian(mean, cov):
    if cov[0, 1]:
        return dist.MultivariateNormal(mean, cov)
    return dist.Normal(mean, np.sqrt(np.diag(cov))).to_event(1)


def evaluate(divergences, q, p, key=KEY):
    return jax.jit(lambda: [each(q, p, key=key) for each in divergences])()


@pytest.mark.parametrize("shape", SHAPES)
def test_gaussians_agree_with_quadrature(shape):
    covs, axis = SHAPES[shape], np.linspace(-9, 9, 91)
    nodes = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    q, p = (stats.multivariate_normal(m, c).pdf(nodes) for m, c in zip(MEANS, covs, strict=True))
    exact = {each: DEFINITIONS[each](q, p, 0.2**2) for each in CLOSED[:5]}
    kernel = np.exp(-(((axis[:, None] - axis) / 0.8) ** 2) / 2)
    gap = (q - p).reshape(91, 91) * 0.2**2
    exact[MMD(pb.kernels.RBF(0.8))] = np.sum(gap * (kernel @ gap @ kernel))
    root = linalg.sqrtm(covs[1])
    cross = linalg.sqrtm(root @ covs[0] @ root)
    exact[Wasserstein()] = np.sum(np.subtract(*MEANS) ** 2) + np.trace(sum(covs) - 2 * cross)
    values = evaluate(exact, *map(gaussian, MEANS, covs), key=None)
    np.testing.assert_allclose(values, list(exact.values()), rtol=1e-8)


def test_estimates_agree_with_quadrature():
    x = np.exp(np.linspace(-12, 4.5, 1500))
    weights, first, second = x * 16.5 / 1499, stats.lognorm(0.4, scale=1.5), stats.lognorm(0.7)
    exact = {d: f(first.pdf(x) + 1e-300, second.pdf(x), weights) for d, f in DEFINITIONS.items()}
    gap = (first.pdf(x) - second.pdf(x)) * weights
    exact[MMD(pb.kernels.IMQ(1.0))] = gap @ (1 + (x[:, None] - x) ** 2) ** -0.5 @ gap
    exact[Wasserstein()] = integrate.quad(lambda u: (first.ppf(u) - second.ppf(u)) ** 2, 0, 1)[0]
    values = evaluate(exact, dist.LogNormal(np.log(1.5), 0.4), dist.LogNormal(0, 0.7))
    np.testing.assert_allclose(values, list(exact.values()), rtol=0.03)


def test_counts_and_their_gradient():
    def estimate(rate):
        laws = dist.Poisson(rate), dist.Poisson(5.0)
        return jnp.array([each(*laws, key=KEY) for each in (KL(), Hellinger())])

    overlap = np.exp(-((np.sqrt(3) - np.sqrt(5)) ** 2) / 2)
    values, slopes = jax.jit(lambda rate: jax.jvp(estimate, (rate,), (1.0,)))(3.0)
    np.testing.assert_allclose(values, [3 * np.log(0.6) + 2, 1 - overlap], rtol=0.04)
    np.testing.assert_allclose(slopes, [np.log(0.6), overlap * (1 - 0.6**-0.5) / 2], rtol=0.05)


def test_the_gradient_of_an_estimate_is_that_of_the_closed_form():
    def slope(divergence):
        def value(theta):
            return divergence(dist.Normal(theta[0], theta[1]), dist.Normal(theta[2], 1), key=KEY)

        return jax.jit(jax.grad(value))(jnp.array([0.5, 0.7, -0.1]))

    np.testing.assert_allclose(
        slope(FDivergence(lambda t: t**2 - 1)), slope(ChiSquared()), atol=0.03
    )


def test_reference_values():
    for case in REFERENCE["renyi"]:
        q = dist.Normal(case["q_mean"], np.sqrt(case["q_var"]))
        assert Renyi(case["alpha"])(q, dist.Normal(0, 1)) == pytest.approx(case["authors"], 1e-12)


@jax.jit
def closed_forms(q_mean, q_sd, p_mean, p_sd):
    return jnp.array([d(dist.Normal(q_mean, q_sd), dist.Normal(p_mean, p_sd)) for d in CLOSED])


@given(st.floats(-5, 5), st.floats(0.1, 10), st.floats(0.01, 3), st.booleans(), st.integers(-9, 9))
def test_zero_only_at_equality(mean, sd, change, is_shift, decade):
    mean, sd = mean * 10.0**decade, sd * 10.0**decade
    other = (mean + change * sd, sd) if is_shift else (mean, sd * (1 + change))
    assert (closed_forms(*other, mean, sd) > 0).all()
    np.testing.assert_allclose(closed_forms(mean, sd, mean, sd), 0, atol=1e-14)


def test_estimates_are_zero_at_equality():
    law = dist.Laplace(1.0, 2.0)
    np.testing.assert_allclose(
        evaluate([*DEFINITIONS, MMD(), Wasserstein()], law, law), 0, atol=1e-9
    )


@pytest.mark.parametrize(
    "laws", [tuple(map(gaussian, MEANS, FULL)), (dist.Laplace(1.0, 0.5), dist.Laplace(0.0, 1.0))]
)
def test_renyi_tends_to_kl(laws):
    alphas = 1 + np.array([-1e-3, -1e-6, -1e-12, 0, 1e-12, 1e-6, 1e-3])
    sweep = jax.jit(jax.vmap(lambda alpha: Renyi(alpha)(*laws, key=KEY)))(alphas)
    rtol = 2e-3 if laws[0].event_shape else 0.03
    np.testing.assert_allclose(sweep, evaluate([KL()], *laws)[0], rtol=rtol)


def test_renyi_tends_to_the_reverse_kl():
    q, p = dist.Normal(1, 0.5), dist.Normal(0, 2)
    assert Renyi(1e-7)(q, p) == pytest.approx(float(KL()(p, q)), rel=1e-5)


def test_infinite_divergences_are_inf():
    steep = [Renyi(2.0), ChiSquared()]
    wide = dist.MultivariateNormal(np.zeros(2), 9 * FULL[0])
    assert np.isposinf(evaluate(steep, wide, gaussian(MEANS[1], FULL[1]))).all()
    assert np.isposinf(evaluate([KL(), *steep], dist.Normal(9, 1), dist.Exponential(1))).all()
    assert np.isposinf(evaluate([KL(), Wasserstein()], dist.Cauchy(), dist.Normal())).all()
    apart = evaluate(DEFINITIONS, dist.Uniform(0, 1), dist.Uniform(2, 3))
    np.testing.assert_allclose(apart, [np.inf] * 4 + [1, 1, np.inf])
    assert np.isfinite(jax.grad(lambda sd: Renyi(2.0)(dist.Normal(0, sd), dist.Normal()))(3.0))


def test_wasserstein_has_a_gradient_at_equal_variances():
    def value(scale):
        q = dist.MultivariateNormal(np.zeros(3), scale_tril=scale * np.eye(3))
        return Wasserstein()(q, dist.MultivariateNormal(np.zeros(3), np.eye(3)))

    assert jax.jit(jax.grad(value))(2.0) == pytest.approx(6)


def test_a_batch_gives_one_value_a_law():
    means, sds = np.array([0.0, 1.0, 2.0]), np.array([0.5, 1.0, 1.2])
    batch = np.array(evaluate(CLOSED, dist.Normal(means, sds), dist.Normal()))
    np.testing.assert_allclose(batch[:, 1], closed_forms(1.0, 1.0, 0.0, 1.0))
    joint = dist.Normal(means, sds).to_event(1), dist.Normal().expand([3]).to_event(1)
    assert Renyi(0.3)(*joint) == pytest.approx(batch[1].sum())


def test_sums_and_multiples():
    q, p = dist.Normal(2, 0.5), dist.Normal(0, 1)
    mixed = sum([np.float64(0.5) * MMD(), (KL() + Wasserstein() * 4) / 2, 0 * ChiSquared()])
    assert (
        repr(mixed)
        == "0.5 * MMD(kernel='auto') + 0.5 * KL() + 2.0 * Wasserstein() + 0.0 * ChiSquared()"
    )
    assert mixed(q, p) == pytest.approx((MMD()(q, p) + KL()(q, p)) / 2 + 2 * Wasserstein()(q, p))
    assert np.isfinite(mixed(dist.Normal(0, 5), p))
    assert jax.grad(lambda w: (w * KL())(q, p))(3.0) == pytest.approx(KL()(q, p))


def test_float32_stays_float32():
    with jax.enable_x64(False):
        values = evaluate(
            [*CLOSED, TotalVariation()], dist.Normal(1, 0.5), dist.Normal(), jax.random.key(0)
        )
    assert all(value.dtype == np.float32 for value in values)
    np.testing.assert_allclose(values[:-1], closed_forms(1.0, 0.5, 0.0, 1.0), rtol=1e-5)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Renyi(0), "alpha"),
        (lambda: -1 * KL(), "multiplier"),
        (lambda: MMD("rbf"), "kernel"),
        (lambda: FDivergence(lambda t: t**2), "0 at 1"),
        (lambda: FDivergence(jnp.log), "convex"),
        (lambda: FDivergence(lambda t: t * np.log(t)), "jax.numpy"),
        (lambda: KL()(dist.Laplace(), dist.Normal()), "needs a `key`"),
        (lambda: KL()(gaussian(MEANS[0], FULL[0]), dist.Normal()), "one shape"),
        (lambda: KL()(dist.Poisson(1.0), dist.Normal(), key=KEY), "discrete"),
        (lambda: Wasserstein()(*[dist.Dirichlet(np.ones(3))] * 2, key=KEY), "independent"),
    ],
)
def test_refusals(action, message):
    with pytest.raises(ValueError, match=message):
        action()
