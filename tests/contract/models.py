"""Data and models for the contract's tests. They are at the top of a module, so they pickle."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro import sample

import postbayes as pb

_rng = np.random.default_rng(0)
ROWS = pd.Index([f"row {number}" for number in range(90)], name="person")
X = pd.DataFrame({"age": _rng.normal(40, 10, 90), "income": _rng.normal(500, 100, 90)}, ROWS)
Y = (3 + 0.2 * (X.age - 40) + _rng.normal(0, 0.3, 90)).rename("y")
DIRTY = Y + 30.0 * (ROWS == "row 7")


def plane(X, y=None):
    slopes = sample("b", dist.Normal(0, 10).expand([X.shape[1]]))
    mean = sample("a", dist.Normal(0, 100)) + jnp.asarray(X) @ slopes
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(1))), obs=y)


def line(x, y=None):
    plane(jnp.asarray(x)[:, None], y)


def quick(model, *args, **kwargs):
    """The cheapest fit there is, for a test of what surrounds the method."""
    return pb.GVI(model, num_samples=2000, progress=False).fit(*args, **kwargs)


def mean(post, site):
    return post.samples[site].mean(0)
