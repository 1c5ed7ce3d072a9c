"""Every loss and every divergence with every method that takes one, on a problem with one unknown.

Each fit returns its estimate. `python -m tests.combinations` runs them all, and writes the tables
that book/reference/combinations.md includes.
"""

import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, SVI, autoguide, init_to_value
from scipy import stats

import postbayes as pb
from postbayes import divergences, losses
from postbayes.losses.base import as_loss

FOLDER = Path(__file__).parents[1] / "book/reference/tables"
TRUTH = 4.0
QUIET = {"progress": False}

# Shuffled quantiles have no sampling error, so every sound loss is least near the truth.
LEVELS = np.random.default_rng(0).permutation((np.arange(60) + 0.5) / 60)


def squared_error(distribution, y):
    return (y - distribution.mean) ** 2 / 2


LOSSES = {
    "log": losses.NegLogLikelihood(),
    "β": losses.BetaDivergence(0.5),
    "γ": losses.GammaDivergence(0.5),
    "log γ": losses.LogGammaDivergence(0.5),
    "Hellinger": losses.Hellinger(),
    "score": losses.ScoreMatching(),
    "Stein": losses.KernelStein(),
    "discrete": losses.DiscreteFisher(),
    "MMD": losses.MMD(),
    "energy": losses.Energy(),
    "your own": squared_error,
}

DIVERGENCES = {
    "KL": divergences.KL(),
    "Rényi": divergences.Renyi(0.5),
    "χ²": divergences.ChiSquared(),
    "Hellinger": divergences.Hellinger(),
    "TV": divergences.TotalVariation(),
    "your own f": divergences.FDivergence(lambda t: 2 / 3 * (t**1.5 - 1)),
    "W₂²": divergences.Wasserstein(),
    "MMD²": divergences.MMD(),
    "KL + MMD²": divergences.KL() + divergences.MMD(),
}


def readings(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(3, 2)), 1), obs=y)


def counts(y):
    numpyro.sample("y", dist.Poisson(numpyro.sample("mean", dist.LogNormal(1, 0.5))), obs=y)


def problem(options):
    if isinstance(options.get("loss"), losses.DiscreteFisher):
        return counts, stats.poisson(TRUTH).ppf(LEVELS)
    return readings, stats.norm(TRUTH).ppf(LEVELS)


def posterior(method, **options):
    model, y = problem(options)
    return np.median(method(model, **QUIET, **options).fit(y).samples["mean"])


gibbs = partial(posterior, pb.GibbsPosterior, num_chains=2, num_warmup=100, num_samples=500)


def bagged_grid(model, progress, **options):
    return pb.BayesBag(pb.GridPosterior(model, **options), num_bags=3, progress=progress)


def numpyro_mcmc(loss):
    model, y = problem({"loss": loss})
    mcmc = MCMC(
        NUTS(pb.generalize(model, loss)), num_warmup=100, num_samples=200, progress_bar=False
    )
    mcmc.run(jax.random.key(0), y)
    return np.median(mcmc.get_samples()["mean"])


def numpyro_svi(**options):
    model, y = problem(options)
    guide = autoguide.AutoNormal(model, init_loc_fn=init_to_value(values={"mean": 3.0}))
    svi = SVI(model, guide, numpyro.optim.Adam(0.02), pb.GeneralizedELBO(**options))
    return guide.median(svi.run(jax.random.key(0), 300, y, progress_bar=False).params)["mean"]


def closed_form(loss):
    family = pb.ExponentialFamily(lambda y: jnp.array([y]), lambda y: -(y**2) / 2)
    return pb.ConjugatePosterior(family, loss=loss, **QUIET).fit(problem({})[1]).mean[0]


def function(method, **options):
    x = np.linspace(0, 1, len(LEVELS))
    fit = method(num_inducing=8, num_steps=100, **QUIET, **options).fit(x, problem({})[1])
    return fit.predict(x)[0].mean()


def forecasts(loss):
    """The level, among three, from which a filter that hardly learns forecasts best."""
    kf = partial(pb.KalmanFilter, transition=1, process_cov=1e-9, observation=1, noise_cov=1)
    return min(
        (TRUTH - 0.5, TRUTH, TRUTH + 0.5),
        key=lambda level: kf(initial_mean=level, initial_cov=1e-9).loss(problem({})[1], loss),
    )


METHODS = {
    "GibbsPosterior": gibbs,
    "PseudoMarginal": partial(gibbs, sampler=pb.samplers.PseudoMarginal()),
    "ZigZag": partial(gibbs, sampler=pb.samplers.ZigZag("auto")),
    "generalize": numpyro_mcmc,
    "GridPosterior": partial(posterior, pb.GridPosterior),
    "GVI": partial(posterior, pb.GVI),
    "GeneralizedELBO": numpyro_svi,
    "ParticleFlow": partial(posterior, pb.ParticleFlow, num_particles=32),
    "PredictivelyOrientedPosterior": partial(
        posterior, pb.PredictivelyOrientedPosterior, num_particles=32, num_steps=1000
    ),
    "PosteriorBootstrap": partial(posterior, pb.PosteriorBootstrap, num_samples=64),
    "BayesBag": partial(posterior, bagged_grid),
    "ConjugatePosterior": closed_form,
    "DeepGP": partial(function, pb.DeepGP, num_layers=1),
    "GaussianWassersteinInference": partial(function, pb.GaussianWassersteinInference, hidden=(4,)),
    "KalmanFilter.loss": forecasts,
}

TABLES = {
    "loss": (LOSSES, list(METHODS)),
    "divergence": (
        DIVERGENCES,
        ["GridPosterior", "GVI", "GeneralizedELBO", "ParticleFlow", "BayesBag", "DeepGP"],
    ),
}
# By option first, so that neighbours share their compiled code.
CELLS = [
    (kind, method, name)
    for kind, (options, methods) in TABLES.items()
    for name in options
    for method in methods
]


def outcome(kind, method, name):
    """The estimate, or the refusal with the option's own name taken out."""
    option = TABLES[kind][0][name]
    try:
        return float(METHODS[method](**{kind: option}))
    except ValueError as error:
        own = repr(as_loss(option)) if kind == "loss" else repr(option)
        return (
            re.sub(r"; got .*?[)>](?=\. )", "", str(error))
            .replace(f"{own} ", "It ")
            .replace(f"for {own}.", "for it.")
        )


def tables(outcomes):
    """Markdown for each kind of option: ticks and letters, and then the letters' notes."""
    for kind, (options, methods) in TABLES.items():
        notes, lines = (
            {},
            ["| | " + " | ".join(options) + " |", "|---" + "|:-:" * len(options) + "|"],
        )
        for method in methods:
            marks = [
                notes.setdefault(each, chr(ord("a") + len(notes))) if isinstance(each, str) else "✓"
                for each in (outcomes[kind, method, name] for name in options)
            ]
            lines.append(f"| `{method}` | " + " | ".join(marks) + " |")
        listed = [f"- **{letter}.** {message}" for message, letter in notes.items()]
        yield kind, "\n".join([*lines, "", *listed, ""])


def published(kind, method, name):
    """The refusal that the page shows for a cell, or None for a tick."""
    text = (FOLDER / f"{kind}.txt").read_text(encoding="utf-8")
    marks = re.search(rf"^\| `{method}` \| (.*) \|$", text, re.M)[1].split(" | ")
    mark = dict(zip(TABLES[kind][0], marks, strict=True))[name]
    return None if mark == "✓" else re.search(rf"^- \*\*{mark}\.\*\* (.*)$", text, re.M)[1]


if __name__ == "__main__":
    with jax.enable_x64(True):
        for kind, text in tables({cell: outcome(*cell) for cell in CELLS}):
            (FOLDER / f"{kind}.txt").write_text(text, encoding="utf-8")
