"""The g-and-k law, which the tests and a benchmark share."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import postbayes as pb

G_AND_K = np.array([3, 1, 1, -np.log(2)])


def g_and_k(z, a, b, g, log_k, xp=jnp):
    return a + b * (1 + 0.8 * xp.tanh(g * z / 2)) * (1 + z**2) ** xp.exp(log_k) * z


def g_and_k_data(rng, size, share):
    """Half of the outliers are shifted by 50, and half by −50."""
    y = g_and_k(rng.normal(size=size), *G_AND_K, xp=np)
    count = int(share * size)
    y[:count] += 50 * (-1) ** np.arange(count)
    return y


def g_and_k_model(y):
    a = numpyro.sample("a", dist.Normal(0, 10))
    b = numpyro.sample("b", dist.LogNormal(0, 2))
    g = numpyro.sample("g", dist.Normal(0, 2))
    log_k = numpyro.sample("log_k", dist.Normal(0, 1))
    law = pb.Simulator(lambda key, shape: g_and_k(jax.random.normal(key, shape), a, b, g, log_k))
    numpyro.sample("y", law, obs=y)
