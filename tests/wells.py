"""The two-well toy of Wild et al. (2023), and beliefs at rest found by quadrature."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import softmax

import postbayes as pb

GRID = np.linspace(-12, 12, 601)


def loss(theta):
    return 1.5 * (theta**4 / 4 + theta**3 / 3 - theta**2) - 3 / 8


def two_wells():
    pb.loss_term("loss", loss(numpyro.sample("theta", dist.Normal(0, 1))))


def fixed_point(log_density, damping=0.1, num_steps=3000):
    """Masses q on `GRID` that are proportional to exp(log_density(q))."""
    logs = -(GRID**2) / 20
    for _ in range(num_steps):
        logs += damping * (log_density(softmax(logs)) - logs)
    return softmax(logs)


def at_rest(weight, prior=None, loss=loss):
    """The minimiser of E L + weight · MMD² + KL, with a unit RBF kernel."""
    log_prior = np.asarray((prior or dist.Normal(0, 1)).log_prob(GRID))
    gram, masses = np.exp(-((GRID[:, None] - GRID) ** 2) / 2), softmax(log_prior)
    return fixed_point(lambda q: log_prior - loss(GRID) - 2 * weight * gram @ (q - masses))


def quantiles(masses, count):
    return np.interp((np.arange(count) + 0.5) / count, np.cumsum(masses) - masses / 2, GRID)
