"""`GaussianWassersteinInference`: a network's mean, with a Gaussian process's bands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from postbayes import progress
from postbayes.divergences import KL
from postbayes.inputs import check_count, in_float64, seed_words
from postbayes.losses import NegLogLikelihood
from postbayes.threads import threads_for
from postbayes.variational.functions import bands, network, stack
from postbayes.variational.functions.bands import Bands
from postbayes.variational.functions.expectations import (
    ClosedLoss,
    expected_loss,
    log_heed,
    power_of,
)
from postbayes.variational.functions.network import Networks
from postbayes.variational.functions.options import check_options, check_step_size
from postbayes.variational.functions.result import FunctionFit, finished
from postbayes.variational.functions.rows import Rows, in_blocks

MAX_WIDTH, MAX_DEPTH = 1024, 8
PRIOR_STEPS = 1000


@dataclass(frozen=True, eq=False, kw_only=True)
class GaussianWassersteinInference:
    r"""A network as the mean of a Gaussian belief about f (Wild, Hu and Sejdinovic, 2022).

    The belief is GP(m, r) and the prior GP(0, k), on the standardised data. The objective is

    .. math:: \lambda \sum_i E_q\, \ell(y_i, f(x_i)) + W_2^2(q, \pi),

    which is finite where KL would not be. But W₂ asks for no smoothness and would let r collapse,
    so the family does that work. k is the Matérn-5/2 kernel of a sparse GP fitted under the same
    loss, and r lies between that GP's covariance and k. m is the average of five ReLU networks.
    Each is trained on four fifths of the rows, with a light penalty on its weights, and they stop
    where the fifths left out are best predicted.

    Parameters
    ----------
    loss : NegLogLikelihood(), GammaDivergence(gamma) or BetaDivergence(beta)
        As in `DeepGP`.
    learning_rate : float
        λ, above 0. W₂² is an average over the rows and the loss a sum, so the prior has a visible
        pull only once λ is about σ²/n, with σ² the noise's share of the variance of y.
    hidden : sequence of int
        The widths of the hidden layers: up to 8, of up to 1,024 units.
    calibrate : bool
        Whether to rescale r and the noise, so that they fit the residuals of the rows left out.
    num_inducing : int
        The sparse GP's inducing inputs, up to 2,000.
    num_steps : int
        Steps of Adam for the networks. Raise it for many thousands of rows.
    batch_size : int
        The rows that a step sees.
    seed : int or JAX key
    progress : bool
        Whether a stage that lasts over three seconds shows a progress bar.

    Examples
    --------
    The band widens where there are no data:

    >>> import numpy as np
    >>> import postbayes as pb
    >>> x = np.concatenate([np.linspace(0, 4, 30), np.linspace(8, 12, 30)])
    >>> y = np.sin(x) + 0.1 * np.random.default_rng(0).normal(size=60)
    >>> fit = pb.GaussianWassersteinInference(num_inducing=20).fit(x, y)
    >>> mean, var = fit.predict([np.pi / 2, 6.0])
    >>> round(float(mean[0])), bool(var[1] > 10 * var[0])
    (1, True)
    """

    loss: ClosedLoss = NegLogLikelihood()  # noqa: RUF009 (immutable)
    learning_rate: float = 1.0
    hidden: Sequence[int] = (50, 50)
    calibrate: bool = True
    num_inducing: int = 100
    num_steps: int = 3000
    batch_size: int = 256
    seed: int | jax.Array = 0
    progress: bool = True

    def __post_init__(self) -> None:
        check_options(self)
        if np.ndim(self.hidden) != 1 or not 1 <= len(self.hidden) <= MAX_DEPTH:
            raise ValueError(
                f"`hidden` must be 1 to {MAX_DEPTH} widths, such as (50, 50); got {self.hidden!r}."
            )
        for width in self.hidden:
            check_count("hidden", width, 1, MAX_WIDTH)
        object.__setattr__(self, "hidden", tuple(self.hidden))

    @in_float64
    def fit(self, X: Any, y: Any) -> FunctionFit:
        """`X` is shaped (rows,) or (rows, inputs), and may hold dates. NaN in `y` is a gap."""
        rows = Rows.read(X, y, is_robust=power_of(self.loss) > 0)
        check_step_size(self, rows, max(self.num_inducing, network.NUM_FOLDS * sum(self.hidden)))
        with progress.shown(self.progress), threads_for(self.num_inducing):
            return finished(self, rows, *self._fitted(rows))

    def _fitted(self, rows: Rows) -> tuple[Measure, float, np.ndarray]:
        rng, rate = np.random.default_rng(seed_words(self.seed)), float(self.learning_rate)
        shared = {"batch_size": self.batch_size, "rng": rng}
        single, noise_var, _ = stack.fit_stack(
            rows,
            stack.Settings(self.loss, KL(), 1.0, rows.least_noise),
            1,
            self.num_inducing,
            num_steps=PRIOR_STEPS,
            stage="Fitting the prior",
            **shared,
        )
        (layer,) = single.layers
        smooth, floor = (part[:, 0] for part in in_blocks(single.components, rows.X))
        heed = np.exp(log_heed(float(power_of(self.loss)), rows.y - smooth, floor, noise_var))
        prior_var = float(np.exp(2 * layer.log_amplitudes[0]))
        scales = np.exp(-layer.kernel.log_lengthscales)
        trained = network.train(
            rows,
            floor,
            heed,
            self.hidden,
            network.Settings(self.loss, rate, noise_var, scales, len(rows.y)),
            num_steps=self.num_steps,
            stage="Fitting the mean",
            **shared,
        )
        residuals = rows.y - in_blocks(partial(_means, trained.networks), rows.X)

        def misfit(share: float) -> float:
            variances = floor + share * (prior_var - floor)
            losses = in_blocks(partial(_losses, self.loss, noise_var), residuals, variances)
            return rate * losses.sum()

        share, distance = bands.best_share(layer, rows.X, misfit, rng)
        factor = 1.0
        if self.calibrate:
            own = floor[trained.scored]
            # Without its own row, a row's variance is larger by the GP's leave-one-out formula.
            own = np.minimum(
                own / np.maximum(1 - heed[trained.scored] * own / noise_var, 0.05), prior_var
            )
            own += share * (prior_var - own)
            factor, noise_factor = bands.calibrate(
                self.loss, trained.residuals, own, prior_var, noise_var
            )
            noise_var = max(noise_factor * noise_var, rows.least_noise)
        belief = Measure(trained.networks, Bands(layer, share, factor))
        return belief, noise_var, trained.trace + distance


class Measure(NamedTuple):
    """GP(m, r)."""

    networks: Networks
    bands: Bands

    def components(self, inputs: Any) -> tuple[jax.Array, jax.Array]:
        return _components(self, inputs)

    def draws(self, inputs: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        means, variances = in_blocks(self.components, inputs)
        gram = np.asarray(bands.grams(self.bands, inputs)[0])
        root = np.linalg.cholesky(gram) * np.sqrt(variances / np.diag(gram)[:, None])
        return means.T + rng.normal(size=(count, len(inputs))) @ root.T


@jax.jit
def _means(networks: Networks, inputs: Any) -> jax.Array:
    return jnp.mean(networks(inputs), 1)


@jax.jit
def _components(measure: Measure, inputs: Any) -> tuple[jax.Array, jax.Array]:
    return _means(measure.networks, inputs)[:, None], measure.bands.variances(inputs)[:, None]


@jax.jit
def _losses(loss: ClosedLoss, noise_var: Any, residuals: Any, variances: Any) -> jax.Array:
    return expected_loss(loss, residuals, variances, noise_var)
