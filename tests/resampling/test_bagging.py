import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import postbayes as pb


def unit_noise(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0, 30)), 1), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize(("sd", "relative_size", "rate"), [(1, 2, 1), (3, 1, 0.2)])
def test_the_variance_is_within_plus_between(sd, relative_size, rate):
    y = np.random.default_rng(0).normal(0, sd, 100)
    method = pb.ParticleFlow(unit_noise, learning_rate=rate, num_particles=40, num_steps=200)
    bagged = pb.BayesBag(method, num_bags=100, relative_size=relative_size, progress=False)
    draws = bagged.fit(y).samples["mean"].reshape(100, -1)
    size = 100 * relative_size
    assert draws.var(1).mean() == pytest.approx(1 / (rate * size), rel=0.12)
    assert draws.mean(1).var() == pytest.approx(y.var() / size, rel=0.35)


def test_sites_that_share_rows_are_resampled_together():
    def model(first, second):
        for name, y in (("a", first), ("b", second)):
            mean = numpyro.sample(name, dist.Normal(0, 30))
            numpyro.sample(f"y_{name}", dist.Normal(mean, 0.1), obs=y)

    y = np.random.default_rng(0).normal(size=30)
    draws = pb.BayesBag(pb.ParticleFlow(model), num_bags=8, progress=False).fit(y, -y).samples
    assert np.corrcoef(draws["a"], draws["b"])[0, 1] < -0.9


def test_what_cannot_be_bagged_is_refused():
    with pytest.raises(ValueError, match="method on a NumPyro model"):
        pb.BayesBag(unit_noise)
    with pytest.raises(ValueError, match="no site has two"):
        pb.BayesBag(pb.GibbsPosterior(unit_noise)).fit([1.0])
