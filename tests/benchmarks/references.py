"""Compare with the authors' own code, on the cases that are too large to keep in the tests.

    python -m tests.benchmarks.references FOLDER

FOLDER holds ksd_galaxy.json, ksd_egm.json and dfd_cmp_1.json. Each error is relative to the
largest entry, and the command fails if one is above 1e-6.
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.special import factorial

import postbayes as pb


def kernel_stein(family, weight, given):
    loss = pb.losses.KernelStein(pb.kernels.IMQ(cov=given["S"]), weight)
    prior = dist.MultivariateNormal(given["mu0"], given["Sigma0"])
    fit = pb.ConjugatePosterior(family, loss=loss, prior=prior, learning_rate=1).fit(given["X"])
    return {"mean": fit.untruncated.mean, "cov": fit.untruncated.cov}


def ksd_galaxy(given):
    norms = factorial(np.arange(given["p"])) ** -0.5
    family = pb.ExponentialFamily(
        lambda x: jnp.stack([c * x**j for j, c in enumerate(norms)]) * jnp.exp(-(x**2) / 2),
        lambda x: -((x / given["L"]) ** 2) / 2,
        event_shape=(),
    )
    return kernel_stein(family, pb.weights.IMQ(1), given)


def ksd_egm(given):
    return kernel_stein(pb.families.exponential_graph(3, log=True), lambda x: jnp.exp(-x), given)


@jax.enable_x64(True)
def dfd_cmp_1(given):
    """`beta` is the authors' rate, which score-matches the posterior to bootstrap minimisers."""

    def total(theta):
        law = pb.families.conway_maxwell_poisson(*theta)
        return pb.losses.DiscreteFisher().total(law, given["x"])

    def terms(theta):
        slope, prior_slope = jax.grad(total)(theta), 0.5 / theta - 0.5
        return slope @ prior_slope + jnp.trace(jax.hessian(total)(theta)), slope @ slope

    above, below = jax.jit(jax.vmap(terms))(given["boot_minimisers"])
    return {"loss": jax.vmap(total)(given["thetas"]), "beta": above.sum() / below.sum()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    folder, errors = parser.parse_args().folder, []
    for check in ksd_galaxy, ksd_egm, dfd_cmp_1:
        case = json.loads((folder / f"{check.__name__}.json").read_text())
        for name, value in check({k: np.array(v) for k, v in case["inputs"].items()}).items():
            expected = np.array(case["outputs"][name])
            errors.append(np.abs(np.asarray(value) - expected).max() / np.abs(expected).max())
            print(f"{check.__name__} {name}: {errors[-1]:.1e}")
    raise SystemExit(0 if np.max(errors) <= 1e-6 else 1)
