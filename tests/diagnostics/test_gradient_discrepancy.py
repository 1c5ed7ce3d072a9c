import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import postbayes as pb
from postbayes.diagnostics import kernel_gradient_discrepancy
from postbayes.divergences import KL, MMD
from postbayes.kernels import IMQ, RBF
from tests import wells

SCALES = np.array([0.5, 2.0])


def gaussian(units):
    theta = numpyro.sample("theta", dist.Normal(0, SCALES * units).to_event(1))
    pb.loss_term("loss", jnp.sum(theta / units))


@pytest.fixture(scope="module")
def post():
    return pb.ParticleFlow(gaussian, progress=False).fit(np.array(1.0))


@pytest.mark.parametrize("kernel", [RBF(0.7), IMQ(cov=[[2, 0.5], [0.5, 1]])], ids=["rbf", "imq"])
def test_it_is_the_stein_discrepancy_when_the_loss_is_averaged(post, kernel):
    def stein(a, b):
        first, second = (-point / SCALES**2 - 1 for point in (a, b))
        both = jnp.trace(jax.jacfwd(jax.grad(kernel), 1)(a, b))
        slopes = jax.grad(kernel)(a, b) @ second + jax.grad(kernel, 1)(a, b) @ first
        return both + slopes + kernel(a, b) * first @ second

    points = np.random.default_rng(0).normal(size=(20, 2))
    pairs = jax.jit(jax.vmap(jax.vmap(stein, (0, None)), (None, 0)))(points, points)
    found = kernel_gradient_discrepancy(post, {"theta": points}, kernel=kernel)
    assert found**2 == pytest.approx(float(pairs.mean()), rel=1e-9)


def test_the_automatic_kernel_has_no_units(post):
    points = np.random.default_rng(0).normal(size=(50, 2))
    scaled = pb.ParticleFlow(gaussian, progress=False).fit(np.array(1e4))
    assert kernel_gradient_discrepancy(scaled, {"theta": 1e4 * points}) == pytest.approx(
        kernel_gradient_discrepancy(post, {"theta": points}), rel=0.05
    )


def test_it_vanishes_only_at_the_objectives_own_minimiser():
    post = pb.ParticleFlow(wells.two_wells, divergence=KL() + 0.5 * MMD(RBF(1.0))).fit()
    draws = [{"theta": wells.quantiles(wells.at_rest(weight), 2000)} for weight in (0, 0.5, 1)]
    squares = [kernel_gradient_discrepancy(post, each, kernel=IMQ(1.0)) ** 2 for each in draws]
    assert squares == pytest.approx([0.039, 0, 0.017], abs=0.001)


def test_an_objective_without_kl_is_refused():
    ensemble = pb.ParticleFlow(wells.two_wells, divergence=None).fit()
    with pytest.raises(ValueError, match="KL term"):
        kernel_gradient_discrepancy(ensemble)
