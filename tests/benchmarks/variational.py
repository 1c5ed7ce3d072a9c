"""The cost of one step of GVI, against NumPyro's SVI with the same guide.

    python -m tests.benchmarks.variational [steps] [rows]

Both are warm and in double precision. Ours is the slope of a whole fit's time in `num_steps`, and
theirs is a compiled scan of `SVI.update`. Run nothing else meanwhile.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO, autoguide

import postbayes as pb
from postbayes.divergences import KL, Renyi
from tests.benchmarks.speed import run_studies, seconds

PEERS = {"mean_field": autoguide.AutoNormal, "full_rank": autoguide.AutoMultivariateNormal}


def normal(name, *shape):
    return numpyro.sample(name, dist.Normal(0, 1).expand(shape).to_event(len(shape)))


def observe(mean, y):
    numpyro.sample("y", dist.Normal(mean, numpyro.sample("sd", dist.HalfNormal(1))), obs=y)


def linear(x, y):
    observe(x @ normal("slopes", x.shape[1]), y)


def network(x, y):
    hidden = jax.nn.relu(x @ normal("inner", x.shape[1], 50) + normal("biases", 50))
    observe(hidden @ normal("outer", 50), y)


def table(num_rows, num_inputs):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(num_rows, num_inputs))
    return x, x.mean(1) + rng.normal(size=num_rows)


def our_step(model, data, count, **options):
    def fit(num_steps):
        method = pb.GVI(model, num_steps=num_steps, num_samples=4, progress=False, **options)
        return seconds(lambda: method.fit(*data))

    fit(1000)
    return (min(fit(1000 + count), fit(1000 + count)) - min(fit(1000), fit(1000))) / count


def their_step(model, data, count, guide):
    svi = SVI(model, guide(model), numpyro.optim.Adam(0.01), Trace_ELBO())
    data = [jnp.asarray(array) for array in data]
    state = svi.init(jax.random.key(0), *data)
    run = jax.jit(
        lambda state, *data: jax.lax.scan(lambda s, _: svi.update(s, *data), state, length=count)
    )
    times = [seconds(lambda: jax.block_until_ready(run(state, *data))) for _ in range(3)]
    return min(times) / count


def steps():
    for model, shape, guide, count in [
        (linear, (100, 3), "mean_field", 60_000),
        (linear, (100, 3), "full_rank", 40_000),
        (linear, (1000, 50), "full_rank", 5000),
        (network, (500, 12), "mean_field", 2000),
    ]:
        data = table(*shape)
        peer = their_step(model, data, count, PEERS[guide])
        ours = {
            d: our_step(model, data, count, guide=guide, divergence=d) for d in (KL(), Renyi(0.5))
        }
        ratios = ", ".join(f"{name} ×{time / peer:.2f}" for name, time in ours.items())
        print(f"{model.__name__} {shape}, {guide}: SVI {1e6 * peer:.0f} µs, {ratios}", flush=True)


def rows():
    for count in (10_000, 1_000_000):
        time = our_step(linear, table(count, 10), 200_000, batch_size=128, row_args=("x", "y"))
        print(f"{count:,} rows in batches of 128: {1e6 * time:.1f} µs", flush=True)


if __name__ == "__main__":
    run_studies(__doc__, steps, rows)
