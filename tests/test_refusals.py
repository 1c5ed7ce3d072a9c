"""Bad input that no other test gives. Each must raise an error that names its cause."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.distributions import constraints
from numpyro.infer import SVI, autoguide

import postbayes as pb
from postbayes.predictives import Parametric, Recursive

Y = np.random.default_rng(0).normal(size=30)
X = np.linspace(0, 1, 30)
NORMAL, GAUSSIAN = dist.Normal(0.0, 1.0), pb.families.gaussian()
PRIOR = dist.MultivariateNormal(np.array([0.0, 1.0]), np.eye(2))
ONE = {"transition": 1, "process_cov": 1, "observation": 1, "noise_cov": 1, "initial_cov": 1}


def location(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", NORMAL), 1), obs=y)


def regression(x, y):
    numpyro.sample("y", dist.Normal(numpyro.sample("slope", NORMAL) * x, 1), obs=y)


def many(size):
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("b", NORMAL.expand([size])).sum(), 1), obs=y)

    return model


def with_law(law):
    return lambda y: numpyro.sample("y", law(numpyro.sample("a", NORMAL)), obs=y)


def with_factor(y):
    numpyro.factor("penalty", -(numpyro.sample("other", NORMAL) ** 4))
    location(y)


def only_prior():
    numpyro.sample("mean", NORMAL)


def guide_of(name, law):
    return lambda y: numpyro.sample(name, law(numpyro.param("center", 0.0)))


def elbo_of(model):
    svi = SVI(model, autoguide.AutoNormal(model), numpyro.optim.Adam(0.1), pb.GeneralizedELBO())
    return svi.init(jax.random.key(0)), svi.evaluate(svi.init(jax.random.key(0)))


def kalman(kind=pb.KalmanFilter, **options):
    return kind(**(ONE | {"initial_mean": 0} | options))


def two_series():
    return pb.KalmanFilter(**dict.fromkeys(ONE, np.eye(2)), initial_mean=np.zeros((2, 2)))


def conjugate(family=GAUSSIAN, x=Y, **options):
    return pb.ConjugatePosterior(family, **options).fit(x)


def family(**options):
    return pb.ExponentialFamily(lambda y: jnp.array([y, -(y**2) / 2]), **options)


def matched(own=GAUSSIAN, prior=PRIOR, weight=None):
    return pb.ChangepointDetector(segment=pb.segments.ScoreMatched(own, prior, 0.1, weight))


def resample(predictive=None, y=Y, **options):
    return pb.predictive_resampling(y, predictive or pb.predictives.Empirical(), **options)


def recursive(initial, law, update):
    return Recursive(initial=initial, law=law, update=update)


def copula():
    return pb.CopulaDensity(rho=0.8, num_permutations=1).fit(Y)


def grid():
    return pb.GridPosterior(location).fit(Y)


def gp(x=X, **options):
    return pb.RobustGP(optimize=False, kernel=pb.kernels.RBF(0.3), noise_var=1.0, **options).fit(
        x, Y
    )


def discrepancy(**options):
    return pb.diagnostics.kernel_gradient_discrepancy(grid(), **options)


DATES = pd.Series(pd.date_range("2020-01-01", periods=30))
CASES = {
    # Models and their data
    "`model` must be a NumPyro model": lambda: pb.GibbsPosterior("model"),
    "no latent site": lambda: pb.GVI(lambda y: numpyro.sample("y", NORMAL, obs=y)).fit(Y),
    "measures how the rows": lambda: pb.GibbsPosterior(location, loss=pb.losses.Energy()).fit(
        [1.0]
    ),
    "more rows than parameters": lambda: pb.PosteriorBootstrap(many(40)).fit(Y),
    "no draws to pool": lambda: pb.BayesBag(pb.OptimisticLikelihood(location, radius=0.1)).fit(Y),
    "`discrepancy` must be": lambda: pb.GeneralizedABC(location, discrepancy="mmd"),
    "GeneralizedABC takes up to": lambda: pb.GeneralizedABC(many(500)).fit(Y),
    "GeneralizedABC simulates each": lambda: pb.GeneralizedABC(
        with_law(lambda a: pb.Unnormalized(lambda y: -((y - a) ** 2)))
    ).fit(Y),
    # Variational inference and particles
    "full-rank guide takes up to": lambda: pb.GVI(many(20_000), guide="full_rank").fit(Y),
    "equal lengths": lambda: pb.GVI(
        lambda x, y: location(y), batch_size=5, row_args=("x", "y")
    ).fit(X[:20], Y),
    "cannot stand for all the rows": lambda: pb.GVI(
        location, loss=pb.losses.KernelStein(), batch_size=5, row_args="y"
    ).fit(Y),
    "sliced inside compiled code": lambda: pb.GVI(
        lambda x, y: regression(np.exp(x), y), batch_size=5, row_args=("x", "y")
    ).fit(X, Y),
    "no numpyro.param site": lambda: pb.GVI(location, guide=lambda y: only_prior()).fit(Y),
    "no latent site of the model": lambda: pb.GVI(
        location, guide=lambda y: [guide_of(n, dist.Normal)(y) for n in ("mean", "other")]
    ).fit(Y),
    "no data term": lambda: elbo_of(only_prior),
    "prior that can be sampled": lambda: pb.ParticleFlow(
        with_factor, divergence=pb.divergences.MMD()
    ).fit(Y),
    "draws of each of": lambda: pb.ParticleFlow(location, start={"other": Y}).fit(Y),
    "must have shape": lambda: pb.ParticleFlow(many(2), start={"b": np.zeros((4, 3))}).fit(Y),
    "would sum over": lambda: pb.PredictivelyOrientedPosterior(
        with_law(lambda a: dist.Poisson(1e4 * jnp.exp(a))), loss=pb.losses.Energy()
    ).fit([10_000] * 5),
    # Building blocks
    "`log_density` must be a function": lambda: pb.Unnormalized(1.0),
    "must be a shape": lambda: pb.Unnormalized(abs, event_shape=(0,)),
    "`support` must be one of": lambda: pb.Unnormalized(abs, support=[1, 1]),
    "`sample_fn` must be a function": lambda: pb.Simulator(1.0),
    "`backend` must be": lambda: pb.Simulator(abs, backend="torch"),
    "cannot read the parameters": lambda: pb.Simulator(abs, backend="numpy"),
    "`f` must be a function": lambda: pb.divergences.FDivergence(2),
    "must be a NumPyro distribution; got 1": lambda: pb.divergences.KL()(1, NORMAL),
    "`distribution` must be": lambda: pb.losses.NegLogLikelihood()(Y, Y),
    "`kernel` must be .auto. or one of pb.kernels, such": lambda: pb.losses.KernelStein(kernel=abs),
    "`weight` must be .auto., None, a weight": lambda: pb.losses.ScoreMatching(weight=2.0),
    "on its own": lambda: pb.losses.DiscreteFisher()(
        dist.Multinomial(3, np.ones(3) / 3), np.ones((5, 3), int)
    ),
    "density of one or two": lambda: pb.diagnostics.total_variation(
        *[dist.MultivariateNormal(np.zeros(3), np.eye(3))] * 2
    ),
    "A posterior of draws has no density": lambda: pb.diagnostics.total_variation(
        pb.PosteriorBootstrap(location, num_samples=4).fit(Y), NORMAL
    ),
    "`kernel` must be .auto. or one of pb.kernels; got": lambda: discrepancy(kernel=abs),
    "Pass one array for each": lambda: grid().log_density(X, X),
    "`values` holds NaN": lambda: grid().log_density([np.nan]),
    "`name` must be one of": lambda: grid().marginal("slope"),
    # Closed forms
    "`statistic` must be a function": lambda: pb.ExponentialFamily(1.0),
    "`log_base` must be a function": lambda: family(log_base=1.0),
    "`log_base` must give one number": lambda: conjugate(family(log_base=lambda y: jnp.ones(2))),
    "`names` has 1 labels": lambda: conjugate(family(names=["a"])),
    "`theta` has 3 numbers": lambda: pb.losses.ScoreMatching(None)(family()(np.ones(3)), Y),
    "`family` must be a pb.ExponentialFamily, such": lambda: conjugate(NORMAL),
    "`statistic` must give from 1": lambda: conjugate(pb.ExponentialFamily(lambda y: jnp.zeros(0))),
    "`prior` needs a finite mean": lambda: conjugate(
        prior=dist.Normal(np.array([np.inf, 0]), 1, validate_args=False)
    ),
    "`constraint` lists 1": lambda: conjugate(constraint=[constraints.positive]),
    "bounds of shape": lambda: conjugate(constraint=constraints.greater_than(np.zeros(3))),
    "lower bound below": lambda: conjugate(constraint=constraints.interval(1, 0)),
    "`x` holds nan": lambda: conjugate().pdf([np.nan]),
    "`theta` must have 2": lambda: conjugate().pdf(X, np.ones(3)),
    # Gaussian processes
    "`mean` must be": lambda: gp(mean="median"),
    "`weight` must be .auto., None or": lambda: gp(weight="imq"),
    "too large": lambda: pb.RobustGP().fit(1e200 * X, Y),
    "with a finite slope": lambda: gp(weight=lambda r: 2 + 0 * r),
    "holds text": lambda: pb.RobustGP().fit(DATES, Y).predict(["2020-01-05"]),
    "time zone": lambda: pb.RobustGP().fit(DATES, Y).predict(DATES.dt.tz_localize("UTC")),
    # Changepoints
    "Time runs down the rows": lambda: pb.ChangepointDetector().fit(Y[None]),
    "or .rows, columns.": lambda: pb.ChangepointDetector().fit(Y.reshape(5, 3, 2)),
    "`init` cannot be traced": lambda: jax.jit(pb.ChangepointDetector().init)(Y),
    "stretch of readings": lambda: pb.ChangepointDetector().init(100),
    "`segment` must be pb.segments.Gaussian": lambda: pb.segments.BetaScored("auto", 0.5),
    "or one finite number": lambda: pb.segments.Gaussian(mean=np.inf),
    "`family` must be a pb.ExponentialFamily; got": lambda: matched(NORMAL),
    "`prior` is needed": lambda: matched(prior=None),
    "`weight` must be None or": lambda: matched(weight="auto"),
    "inside the family's support": lambda: matched(pb.families.gamma()).fit(Y),
    # Filters
    "sees one length": lambda: kalman(weight=pb.weights.IMQ(np.ones(2))),
    "`distance` must be one of": lambda: kalman(distance="manhattan"),
    "`per_member` needs": lambda: kalman(pb.EnsembleKalmanFilter, per_member=True),
    "`initial_cov` must have shape": lambda: kalman(initial_cov=np.ones((2, 1, 1))),
    "Unexpected argument `noise`": lambda: kalman().filter(Y, noise=2.0),
    "`controls` has 2 numbers": lambda: kalman(control_matrix=1).filter(
        Y, controls=np.ones((30, 2))
    ),
    "is for 2 series": lambda: two_series().filter(np.ones((3, 5, 2))),
    "different orders": lambda: kalman(control_matrix=1).filter(
        pd.Series(Y), controls=pd.Series(X)[::-1]
    ),
    "Under a JAX transformation": lambda: jax.jit(kalman().filter)(Y),
    "continues one series": lambda: kalman().filter(np.ones((3, 5, 1)), state=kalman().init()),
    "must return a number from 0 to 1": lambda: kalman(weight=lambda d: 2 + 0 * d).filter(Y),
    "`vary` must name": lambda: kalman().fit(Y, vary="transition"),
    "a state holds one": lambda: two_series().init(),
    "not a stack of them": lambda: kalman().step(
        kalman().init(), 1.0, noise_cov=np.ones((4, 1, 1))
    ),
    "which a fit keeps": lambda: kalman(process_cov=0).fit(Y),
    # Resampling
    "Every row of `y`": lambda: resample(y=[[1, np.nan], [np.nan, 1]]),
    "`loss` must be a function": lambda: resample(loss="median"),
    "`start` must hold at least one": lambda: resample(loss=jnp.subtract, start={}),
    "`start` holds 400": lambda: resample(loss=jnp.subtract, start=np.zeros(400)),
    "NaN or infinite at `start`": lambda: resample(loss=lambda y, t: jnp.log(y - t)),
    "does not change with some": lambda: resample(loss=lambda y, t: y + 0 * t),
    "NaN or infinite on some paths": lambda: resample(statistic=lambda y, w: jnp.log(y @ w)),
    "from the parameters to a distribution": lambda: Parametric(NORMAL),
    "`update` must be a function": lambda: recursive(0.0, dist.Normal, 1),
    "keep the state's form": lambda: resample(recursive(0.0, dist.Normal, lambda s, *_: (s, s))),
    "state is NaN or infinite": lambda: resample(recursive(0.0, dist.Normal, lambda s, *_: s / 0)),
    "law must be a NumPyro": lambda: resample(recursive(0.0, abs, lambda s, *_: s)),
    "A row of `y` has shape": lambda: resample(
        recursive(np.zeros(2), dist.Normal, lambda s, *_: s)
    ),
    "below 1": lambda: pb.CopulaDensity(rho=1.0),
    "one list of points": lambda: copula().resample(np.ones((4, 2))),
    "`uniforms` must lie": lambda: copula().resample(X, uniforms=2 * np.ones((2, 3))),
    "`levels` must lie": lambda: copula().resample(X, num_samples=2, num_steps=2).quantile(1.5),
}


@pytest.mark.filterwarnings("ignore::postbayes.PostBayesWarning")
@pytest.mark.parametrize("message", CASES)
def test_it_is_refused(message):
    with pytest.raises((ValueError, TypeError), match=message):
        CASES[message]()
