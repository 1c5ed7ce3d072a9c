"""The filter, the detector and the GP, with their robust defaults, against peers' ordinary methods.

    python -m tests.benchmarks.peers [batch_filter] [single_steps] [changepoints] [fixed_gp] ...

All are warm, from NumPy arrays to NumPy arrays. Rivals take turns, and quick work is repeated for
a median. Run nothing else meanwhile.
"""

import tracemalloc
import warnings

import jax
import numpy as np

import postbayes as pb
from tests import changes, curves, tracking
from tests.benchmarks.speed import in_fresh_process, peak_gigabytes, run_studies, seconds

TRACKER = tracking.model("tracker")


def race(title, repeats, **runners):
    """Print each one's time, and its ratio to the first's."""
    for runner in runners.values():
        runner()
    times = np.median([[seconds(each) for each in runners.values()] for _ in range(repeats)], 0)
    rows = (
        f"{name} {1e3 * t:,.1f} ms (×{t / times[0]:.2f})"
        for name, t in zip(runners, times, strict=True)
    )
    print(f"{title}: {', '.join(rows)}", flush=True)


def readings(case, num_steps):
    rng = np.random.default_rng(0)
    signal = tracking.simulate(TRACKER, 1, num_steps, rng)[1]
    return (signal + np.sqrt(10) * tracking.errors(case, signal.shape, rng)[0])[0]


def batch_filter():
    from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params
    from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

    F, Q, H, R, mean, cov = TRACKER.values()
    kf, compiled = pb.KalmanFilter(**TRACKER), jax.jit(lgssm_filter)
    for case in ("clean", "spikes"):
        y = readings(case, 100_000)
        peer = KalmanFilter(
            2, 4, design=H, obs_cov=R, transition=F, state_cov=Q, selection=np.eye(4)
        )
        peer.bind(y)
        peer.initialize_known(mean, cov)
        with jax.enable_x64(True):
            parameters = make_lgssm_params(*map(jax.numpy.asarray, (mean, cov, F, Q, H, R)))
            race(
                f"100,000 steps, {case}",
                11,
                postbayes=lambda y=y: kf.filter(y),
                statsmodels=peer.filter,
                dynamax=lambda y=y, at=parameters: jax.device_get(compiled(at, y)),
            )


def single_steps():
    from filterpy.kalman import KalmanFilter

    kf, peer = pb.KalmanFilter(**TRACKER), KalmanFilter(4, 2)
    peer.F, peer.Q, peer.H, peer.R, *_ = TRACKER.values()

    def ours(y):
        state = kf.init()
        for reading in y:
            state, _ = kf.step(state, reading)

    def theirs(y):
        for reading in y:
            peer.predict()
            peer.update(reading)

    for case in ("clean", "spikes"):
        y = readings(case, 1000)
        race(
            f"1,000 steps, {case}",
            31,
            filterpy=lambda y=y: theirs(y),
            postbayes=lambda y=y: ours(y),
        )


def changepoints():
    import changepoint

    rng, detector = np.random.default_rng(0), pb.ChangepointDetector()
    y = np.concatenate([changes.spiked_steps(rng) for _ in range(1000)])

    def theirs():
        peer = changepoint.Bocpd(changepoint.NormalGamma(), 1000)
        for reading in y[:4000]:
            peer.step(reading)

    race("4,000 points", 21, postbayes=lambda: detector.fit(y[:4000]), changepoint=theirs)
    race(
        "by length", 3, **{f"{n:,}": lambda n=n: detector.fit(y[:n]) for n in (10**4, 10**5, 10**6)}
    )


def surface(num_rows, num_inputs, *, is_clean):
    rng = np.random.default_rng(0)
    X = rng.uniform(-3, 3, (num_rows, num_inputs))
    y = np.sin(X * np.linspace(2, 0.5, num_inputs)).sum(1) + 0.2 * rng.normal(size=num_rows)
    case = curves.Case(X, y, None, None, None, None)
    return (case if is_clean else curves.shifted(case, rng))[:2]


def fixed_gp():
    from tinygp import GaussianProcess, kernels

    (X, y), kernel = surface(2000, 2, is_clean=False), kernels.ExpSquared(1.0)
    gp = pb.RobustGP(kernel=kernel, noise_var=0.04, weight=pb.weights.IMQ(3.0), optimize=False)

    @jax.jit
    def theirs(X, y, new):
        return GaussianProcess(kernel, X, diag=0.04).predict(y, new, return_var=True)

    with jax.enable_x64(True):
        race(
            "2,000 rows, fitted and 200 predicted",
            21,
            tinygp=lambda: jax.device_get(theirs(X, y, X[:200] + 0.1)),
            postbayes=lambda: gp.fit(X, y).predict(X[:200] + 0.1),
        )


def fitted_gp():
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    warnings.filterwarnings("ignore", module="sklearn")
    for num_inputs, is_clean in ((1, False), (3, True), (3, False), (8, False)):
        data = surface(1000, num_inputs, is_clean=is_clean)
        shape = kernels.Matern(np.ones(num_inputs), nu=2.5)
        peer = GaussianProcessRegressor(1.0 * shape + kernels.WhiteKernel(), normalize_y=True)
        race(
            f"1,000 rows, {num_inputs} inputs, {'clean' if is_clean else '10% outliers'}",
            1,
            sklearn=lambda peer=peer, data=data: peer.fit(*data),
            postbayes=lambda data=data: pb.RobustGP(progress=False).fit(*data),
        )


def long_fit(num_rows):
    rng, x = np.random.default_rng(0), np.arange(num_rows) / 30
    case = curves.Case(x, np.sin(x) + 0.2 * rng.normal(size=num_rows), None, None, None, None)
    y, gp = curves.shifted(case, rng).y, pb.RobustGP(progress=False)
    gp.fit(x[:500], y[:500]).predict(x[:9])
    time = seconds(lambda: gp.fit(x, y).predict(x))
    tracemalloc.start()
    gp.fit(x, y).predict(x)
    return time, tracemalloc.get_traced_memory()[1] / 1e6, peak_gigabytes()


def long_gp():
    for num_rows in (10_000, 100_000):
        time, arrays, peak = in_fresh_process(long_fit, num_rows)
        print(f"{num_rows:,} rows: {time:.2f} s, {arrays:.1f} MB of arrays, {peak:.2f} GB in all")


if __name__ == "__main__":
    studies = batch_filter, single_steps, changepoints, fixed_gp, fitted_gp, long_gp
    run_studies(__doc__, *studies, in_float64=False)
