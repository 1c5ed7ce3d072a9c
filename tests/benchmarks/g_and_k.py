"""The MMD posterior bootstrap on the g-and-k law, in the set-up of Dellaporta et al. (2022).

    python -m tests.benchmarks.g_and_k [--runs 3] [--draws 100] [--kernels paper auto] [--refit]

NMSE is the mean squared error of the posterior mean, over the mean of the true parameters. `exact`
is that of the loss's own minimiser. `--refit` fits again with the flagged outliers left out.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import optimize, stats

import postbayes as pb
from tests import simulators

PUBLISHED = {0.0: 0.0079, 0.05: 0.0128, 0.1: 0.0593}
LOSSES = {
    "paper": pb.losses.MMD(pb.kernels.RBF(0.15), num_simulations=512),
    "auto": pb.losses.MMD(),
}


def nmse(estimate):
    return float(np.mean((estimate - simulators.G_AND_K) ** 2) / simulators.G_AND_K.mean())


@jax.enable_x64(True)
def exact_minimizer(y, loss):
    """Of the unweighted loss, with quadrature in place of simulation."""
    z, scale = stats.norm.ppf((np.arange(3000) + 0.5) / 3000), loss.kernel.lengthscale

    def total(theta):
        u = simulators.g_and_k(z, *theta)
        own, data = (jnp.exp(-(((u[:, None] - v) / scale) ** 2) / 2).mean() for v in (u, y))
        return len(y) * (own - 2 * data)

    with_slope = jax.jit(jax.value_and_grad(total))
    return optimize.minimize(with_slope, simulators.G_AND_K, jac=True, method="L-BFGS-B").x


def run(kernel, share, number, draws, refits):
    y = simulators.g_and_k_data(np.random.default_rng([number, round(100 * share)]), 2048, share)
    options = {"loss": LOSSES[kernel], "num_samples": draws, "seed": number, "progress": False}
    start = time.perf_counter()
    method = pb.PosteriorBootstrap(simulators.g_and_k_model, **options)
    post = method.fit(y)
    line = {"kernel": kernel, "outliers": share, "seconds": time.perf_counter() - start}
    line |= {"nmse": nmse(post.summary()["mean"]), "exact": nmse(exact_minimizer(y, post.loss))}
    if refits and share:
        y[post.outliers] = np.nan
        line["refitted"] = nmse(method.fit(y).summary()["mean"])
    print(line, flush=True)
    return line


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--kernels", nargs="+", choices=LOSSES, default=["paper"])
    parser.add_argument("--refit", action="store_true")
    given = parser.parse_args()
    lines = [
        run(kernel, share, number, given.draws, given.refit)
        for kernel in given.kernels
        for share in PUBLISHED
        for number in range(given.runs)
    ]
    means = pd.DataFrame(lines).groupby(["kernel", "outliers"], sort=False).mean()
    print(means.assign(published=[PUBLISHED[share] for _, share in means.index]).round(4))
