"""The result that the sampling methods share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from postbayes.arguments import Arguments
from postbayes.diagnostics import convergence, explanation
from postbayes.diagnostics.digits import written
from postbayes.diagnostics.refitting import reweighted, row_labels, written_label
from postbayes.diagnostics.rows import RowSummary, flags_at, positions
from postbayes.inputs import check_positive, in_float64
from postbayes.losses.likelihood import NegLogLikelihood
from postbayes.model import predictive
from postbayes.model.modes import Candidate
from postbayes.model.target import Losses, Rates, Target
from postbayes.plot.posterior import plot_posterior
from postbayes.results import FOUR_DIGITS, Result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

MAX_SHOWN_DERIVED = 20
"""A larger deterministic site, such as a mean for every row, is summarised only on request."""

MAX_REPR_ROWS = 12

REJECTED = 0.1
"""A mode rejects the rows whose v is below this: those over 3.2 sd out, for a Normal."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Mode:
    """One local peak of a posterior: one explanation of the data.

    Attributes
    ----------
    params : dict
        The latent sites at the peak, which is found in NumPyro's unconstrained coordinates.
    mass : float
        Its share among the modes found, by Laplace's approximation.
    rejected : numpy.ndarray, dict of them by site, or None
        The positions of the rows that it leaves out. Under a loss that you chose, these are the
        rows with a weight below 0.1. They can then be more than the posterior's `outliers`, which
        must be improbable under all the draws together.

    Examples
    --------
    >>> import postbayes as pb
    >>> pb.Mode(params={"slope": 3.0}, mass=0.98, rejected=[10, 19])
    Mode(mass 98.0%; slope=3; rejects [10, 19])
    """

    params: dict[str, Any]
    mass: float
    rejected: Any

    def __repr__(self) -> str:
        def short(value: Any) -> str:
            numbers = {"float_kind": FOUR_DIGITS}
            return np.array2string(np.asarray(value), separator=", ", formatter=numbers)  # type: ignore[arg-type]

        params = ", ".join(f"{name}={short(value)}" for name, value in self.params.items())
        rejected = jax.tree.map(lambda rows: np.asarray(rows).tolist(), self.rejected)
        return f"Mode(mass {self.mass:.1%}; {params}; rejects {rejected})"


class Findings(NamedTuple):
    """What the default fit found of the rows of each site that it screened.

    `dispersion` is None unless the rows vary more than the model allows, or unevenly.
    `random_effects` holds the places of those parameters.
    """

    weights: dict[str, np.ndarray]
    tails: dict[str, np.ndarray]
    reasons: dict[str, np.ndarray]
    dispersion: float | None = None
    random_effects: Any = ()


class Source(NamedTuple):
    """What the draws came from, for the diagnostics.

    `points` are the draws, unconstrained and with the chains merged; `diverging` is shaped
    (chains, draws). `method` is the frozen object whose ``_fit(target)`` made them. `rates` is
    empty if the draws are independent, and not from a Gibbs posterior. If some sites were
    `widened`, by these factors, then `points` are the draws before that.
    """

    method: Any
    target: Target
    losses: Losses
    rates: Rates
    points: np.ndarray
    diverging: np.ndarray
    seed: int
    findings: Findings | None = None
    widened: Mapping[str, float] = MappingProxyType({})

    @property
    def is_bayes(self) -> bool:
        return (
            bool(self.rates)
            and not self.widened
            and all(
                isinstance(self.losses[name], NegLogLikelihood)
                and self.rates[name] == 1
                and not site.is_term
                and np.isin(self.target.weights[name], (0, 1)).all()
                for name, site in self.target.layout.data.items()
            )
        )


class Statistics(NamedTuple):
    """Of each number in a site. `quantiles` has a line for each level."""

    mean: np.ndarray
    sd: np.ndarray
    quantiles: np.ndarray


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Posterior(Result):
    """Draws from a posterior, and what they say about the data. A method's ``fit`` makes one.

    Fields with a value for each row are dicts by site if several sites are observed. A field
    that the method or the loss cannot define is None.

    Attributes
    ----------
    samples : dict of numpy.ndarray
        Each latent and deterministic site, with draws first and the chains merged. A
        deterministic site of over 2²⁵ numbers in all is left to `predict`.
    loss : loss or dict of them by site
    learning_rate : float or dict of them by site
        ``pb.generalize(model, post.loss, post.learning_rate)`` is exactly what was sampled.
        If the draws were then widened, ``print(post)`` says by how much.
    weights : numpy.ndarray, or pandas with the data's index
        How far the loss heeded each row, from 0 to 1. A missing row has 0.
    outliers : numpy.ndarray
        The 0-based positions of the rows whose weight is below 0.5. Under a loss that you chose,
        they are the rows that fit worse than 99.9% of their replicates from the fitted model.
        Rows with several axes give one line of indices each. `explain` gives their labels.
    modes : tuple of Mode
        The peaks that the search found, by falling mass. The chains start at the first.

    Examples
    --------
    >>> import numpyro, numpyro.distributions as dist
    >>> import postbayes as pb
    >>> def model(x, y=None):
    ...     intercept = numpyro.sample("intercept", dist.Normal(0, 100))
    ...     slope = numpyro.sample("slope", dist.Normal(0, 100))
    ...     sigma = numpyro.sample("sigma", dist.HalfNormal(10))
    ...     numpyro.sample("y", dist.Normal(intercept + slope * x, sigma), obs=y)
    >>> stars = pb.datasets.stars()
    >>> post = pb.GibbsPosterior(model).fit(stars.log_temperature, y=stars.log_light)
    >>> list(post.summary().columns)
    ['mean', 'median', 'sd', '2.5%', '97.5%', 'ess', 'r_hat']
    >>> post.predict([4.2, 4.5])["y"].shape
    (4000, 2)
    >>> post.explain().index.tolist()
    [10, 19, 29, 33]
    >>> post.refit(keep=[10]).outliers.tolist()
    [19, 29, 33]
    """

    samples: dict[str, np.ndarray]
    loss: Any
    learning_rate: Any
    weights: Any
    outliers: Any
    modes: tuple[Mode, ...] | None
    _source: Source

    def summary(
        self, names: str | Sequence[str] | None = None, *, level: float = 0.95
    ) -> pd.DataFrame:
        """A table with a line for each parameter.

        Parameters
        ----------
        names : str or list of str, optional
            The sites to show. By default, the latent ones and any deterministic site of up to
            20 numbers.
        level : float
            The probability in the equal-tailed interval.

        Returns
        -------
        pandas.DataFrame
            The mean, median, sd and interval and, for Markov chains, the rank-normalised
            effective sample size and split R-hat. Where a rival mode has some mass, quote the
            median.
        """
        import pandas as pd

        tails, names = interval_tails(level), self._names(names)
        parts = [self._statistics(name, (0.5, *tails.values())) for name in names]
        mean, sd, (median, *ends) = map(np.hstack, zip(*parts, strict=True))
        table = {"mean": mean, "median": median, "sd": sd}
        table |= dict(zip(tails, ends, strict=True))
        labels = element_labels({name: self.samples[name].shape[1:] for name in names})
        return pd.DataFrame(table | self._convergence(names), index=labels)

    @in_float64
    def explain(self) -> pd.DataFrame:
        """A table that says why each doubted row was doubted.

        The default fit doubts the rows whose weight is below 1. Any other doubts its `outliers`,
        and the rows whose weight is below 0.1.

        Returns
        -------
        pandas.DataFrame
            A line for each doubted row. The index holds the data's own labels, or else 0-based
            positions, after the site's name if there are several sites. Beside the row's ``value``
            stand the ``prediction`` (a median or, for counts and labels, a mean) and its 95%
            interval from ``lower`` to ``upper``. ``tail_probability`` is the chance of a value so
            extreme, as the other rows predict it. ``weight`` and ``reason`` give the verdict.
        """
        weights, doubted = self._doubted()
        return explanation.explanation(self._source, weights, doubted)

    @in_float64
    def refit(self, *, keep: Any = (), drop: Any = ()) -> Posterior:
        """Overrule the fit about some rows, and sample again.

        After the default fit, every other row keeps the weight that it has. Any other fit chooses
        its own weights, so it can only drop rows.

        Parameters
        ----------
        keep, drop : label or list of labels
            The rows to give a weight of 1, and of 0. They are named as in the index of `explain`.

        Returns
        -------
        Posterior
        """
        source, findings = self._source, self._source.findings
        kept = explanation.named_rows(source.target, "keep", keep)
        dropped = explanation.named_rows(source.target, "drop", drop)
        if any((kept[name] & dropped[name]).any() for name in kept):
            raise ValueError("`keep` and `drop` name the same row.")
        if any(own.sum() == source.target.counts[name] > 1 for name, own in dropped.items()):
            raise ValueError("`drop` names every row of a site.")
        if findings is None:
            if any(own.any() for own in kept.values()):
                raise ValueError(
                    '`keep` needs a fit of pb.GibbsPosterior with loss="auto". Any other loss '
                    "decides each row's weight for itself."
                )
            return source.method._fit(
                reweighted(source.target, {n: ~v for n, v in dropped.items()})
            )
        weights, reasons = dict(findings.weights), dict(findings.reasons)
        for name in kept:
            choices = [kept[name], dropped[name]]
            if np.any(choices):
                before = weights.get(name, source.target.weights[name] > 0)
                weights[name] = np.select(choices, [1.0, 0.0], before)
                verdicts = [explanation.KEPT, explanation.DROPPED]
                reasons[name] = np.select(
                    choices, verdicts, np.asarray(reasons.get(name, ""), object)
                )
        findings = findings._replace(weights=weights, reasons=reasons)
        return source.method._refit(source.target, findings, source.points)

    def _doubted(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Each observed site's weights, and where its rows are doubted."""
        target, findings = self._source.target, self._source.findings
        given, outliers = self._by_site(self.weights), self._by_site(self.outliers)
        if not (given or outliers):
            raise ValueError("This fit has neither weights nor outliers, so it doubts no rows.")
        weights, doubted = {}, {}
        for name in _observed(target):
            present = target.weights[name] > 0
            weights[name] = np.asarray(given.get(name, present), float)
            flags = weights[name] < (REJECTED if findings is None else 1)
            if findings is not None:
                flags |= findings.reasons.get(name, "") == explanation.KEPT
            doubted[name] = (flags | flags_at(outliers.get(name), present.shape)) & present
        return weights, doubted

    @in_float64
    def predict(self, /, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        """Simulate new data from the model, once for each draw.

        The draws describe the bulk of the data: they hold no outliers.

        Parameters
        ----------
        *args, **kwargs
            The model's arguments, or none for the training arguments. An observation that is
            passed only gives the shape: its site is simulated all the same.

        Returns
        -------
        dict of numpy.ndarray
            Each observed or deterministic site, with draws first. At most 2²⁸ numbers in all.
        """
        target, seed = self._source.target, self._source.seed
        arguments = target.bound.arguments
        if args or kwargs:
            arguments = Arguments.read(target.bound.model, args, kwargs)
        return predictive.predict(target, self.samples, arguments, seed)

    @in_float64
    def to_arviz(self, *, log_likelihood: bool = True) -> Any:
        """The draws for ArviZ, whose ``to_netcdf`` stores them. Needs the ``arviz`` extra.

        Parameters
        ----------
        log_likelihood : bool
            Whether to include the pointwise log-likelihood of ordinary Bayes. Any other
            posterior never has one, because ``arviz.loo`` would read it as Bayes' and be wrong.

        Returns
        -------
        arviz.InferenceData, or xarray.DataTree from ArviZ 1.0
            The posterior's attributes name the loss and the learning rate.
        """
        try:
            import arviz
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError("to_arviz() needs ArviZ: pip install arviz") from error

        target = self._source.target
        observed = {
            n: target.start.sites[n].value for n, s in target.layout.data.items() if not s.is_term
        }
        groups = {
            "posterior": jax.tree.map(self._by_chain, self.samples),
            "sample_stats": {"diverging": self._source.diverging},
            "observed_data": observed,
        }
        if log_likelihood and self._source.is_bayes:
            densities = predictive.log_likelihoods(target, self._source.points)
            groups["log_likelihood"] = jax.tree.map(self._by_chain, densities)
        groups = {name: group for name, group in groups.items() if group}
        data = (
            arviz.from_dict(**groups)
            if arviz.__version__.startswith("0.")
            else arviz.from_dict(groups)
        )
        data.posterior.attrs.update(loss=repr(self.loss), learning_rate=repr(self.learning_rate))
        return data

    def plot(self, names: str | Sequence[str] | None = None) -> Figure:
        """Draw each parameter's distribution and interval, and each row's weight.

        Parameters
        ----------
        names : str or list of str, optional
            The sites to show, as in `summary`. A site of many numbers is drawn as intervals.

        Returns
        -------
        matplotlib.figure.Figure
        """
        samples = {name: self.samples[name] for name in self._names(names)}
        weights, outliers = self._by_site(self.weights), self._by_site(self.outliers)
        kept = {name: weights > 0 for name, weights in self._source.target.weights.items()}
        return plot_posterior(samples, weights, outliers, kept, self._curves())

    def _overview(self) -> tuple[pd.DataFrame, list[str]]:
        table = self.summary()
        rates = jax.tree.map(lambda rate: float(f"{rate:.3g}"), self.learning_rate)
        notes = [
            f"Posterior: {self._extent()}" + f" at learning rate {rates}" * (rates is not None)
        ]
        if self.loss is not None and _observed(self._source.target):
            notes.append(f"Loss: {self.loss!r}")
        for name, rows in self._by_site(self._listed_outliers()).items():
            shown = listed_rows(self._source.target, name, rows)
            count = self._source.target.counts[name]
            notes.append(
                f"Outliers in {name}: {len(rows)} of {count} rows" + f" ({shown})" * bool(shown)
            )
        notes += self._screening_notes()
        if len(table) > MAX_REPR_ROWS:
            notes.append(f"The first {MAX_REPR_ROWS} of {len(table)} parameters; see .summary()")
        return shown_table(table), notes

    def _screening_notes(self) -> list[str]:
        source, notes = self._source, []
        if source.findings is not None:
            names = [name for name in _observed(source.target) if name not in source.findings.tails]
            if names or not source.findings.tails:
                notes.append(f"Not screened for outliers: {', '.join(names) or 'the factors'}")
        if source.widened:
            factors = ", ".join(
                f"{name} by up to {own:.2f}" for name, own in source.widened.items()
            )
            notes.append(f"Widened to the rows' own scatter: {factors}")
        return notes

    def _listed_outliers(self) -> Any:
        return self.outliers

    def _names(self, names: str | Sequence[str] | None) -> list[str]:
        if names is None:
            latents = self._source.target.layout.latents
            return [
                n for n, v in self.samples.items() if n in latents or v[0].size <= MAX_SHOWN_DERIVED
            ]
        names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
        if not names or set(names) - set(self.samples):
            raise ValueError(f"`names` must be among {list(self.samples)}; got {names}.")
        return names

    def _columns(self, name: str) -> np.ndarray:
        """A column of draws for each number in a site."""
        draws = self.samples[name]
        return draws.reshape(len(draws), draws[0].size).astype(float)

    def _statistics(self, name: str, levels: Sequence[float]) -> Statistics:
        values = self._columns(name)
        return Statistics(values.mean(0), values.std(0, ddof=1), np.quantile(values, levels, 0))

    def _convergence(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        if not self._source.rates:
            return {}
        chains = self._by_chain(np.hstack([self._columns(name) for name in names]))
        return {"ess": convergence.effective_size(chains), "r_hat": convergence.r_hat(chains)}

    def _curves(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The points and density of each parameter that needs no histogram."""
        return {}

    def _extent(self) -> str:
        return f"{self._source.diverging.size} draws"

    def _by_chain(self, draws: np.ndarray) -> np.ndarray:
        return draws.reshape(*self._source.diverging.shape, *draws.shape[1:])

    def _by_site(self, field: Any) -> dict[str, Any]:
        if not isinstance(field, Mapping):
            sites = self._source.target.layout.data
            field = {name: field for name, site in sites.items() if not site.is_term}
        return {name: value for name, value in field.items() if value is not None}


def interval_tails(level: float) -> dict[str, float]:
    """The probabilities at the ends of an equal-tailed interval, by their labels."""
    check_positive("level", level)
    if level >= 1:
        raise ValueError(f"`level` must be below 1, such as 0.95; got {level}.")
    return {f"{100 * tail:.6g}%": tail for tail in ((1 - level) / 2, (1 + level) / 2)}


def shown_table(summary: pd.DataFrame) -> pd.DataFrame:
    """The top of a summary, with as many digits as each sd calls for."""
    table = summary.head(MAX_REPR_ROWS)
    for column in table.columns.difference(["sd", "ess", "r_hat"]):
        pairs = zip(table[column], table["sd"], strict=True)
        table = table.assign(**{column: [written(value, sd / 2, 4) for value, sd in pairs]})
    return table


def element_labels(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """A label for each number in the sites, such as ``slope[0]``."""
    return [
        f"{name}[{','.join(map(str, index))}]" if index else name
        for name, shape in shapes.items()
        for index in np.ndindex(shape)
    ]


def listed_rows(target: Target, name: str, places: np.ndarray) -> str:
    """The labels of the first few rows at these positions."""
    flags = flags_at(places[:MAX_REPR_ROWS], target.weights[name].shape)
    labels = [written_label(label) for label in row_labels(target, name, flags)]
    return ", ".join(labels + ["..."] * (len(places) > MAX_REPR_ROWS))


def reported_loss(target: Target, given: Any, losses: Losses, *, is_anchored: bool = False) -> Any:
    """The loss as the user gave it, unless the fit froze something into it."""
    observed = _observed(target)
    if not (is_anchored or any(losses[name]._is_frozen for name in observed)):
        return given
    if isinstance(given, Mapping) or len(observed) > 1:
        return {name: losses[name] for name in observed}
    return losses[observed[0]]


def describe_rows(
    target: Target, losses: Losses, rows: Mapping[str, RowSummary], flags: Mapping[str, np.ndarray]
) -> tuple[Any, Any]:
    """A result's `weights` and `outliers`."""
    weights = {name: _weights(target, losses, rows[name], name) for name in _observed(target)}
    outliers = {name: positions(own) for name, own in flags.items()}
    return as_field(target, weights), as_field(target, outliers)


def describe_modes(target: Target, candidates: Sequence[Candidate]) -> tuple[Mode, ...] | None:
    if not candidates:
        return None
    modes = []
    for candidate, mass in zip(candidates, softmax([c.log_mass for c in candidates]), strict=True):
        params, fits = candidate.snapshot
        rejected = {
            name: positions((fit.log_heed < np.log(REJECTED)) & (target.weights[name] > 0))
            for name, fit in fits.items()
            if fit.log_heed is not None
        }
        params = {name: params[name][()] for name in target.layout.latents}
        modes.append(Mode(params=params, mass=float(mass), rejected=as_field(target, rejected)))
    return tuple(modes)


def _observed(target: Target) -> list[str]:
    return [name for name, site in target.layout.data.items() if not site.is_term]


def as_field(target: Target, values: Mapping[str, Any]) -> Any:
    """One site's value, a dict if several are observed, or None if there is nothing to give."""
    field = {name: values.get(name) for name in _observed(target)}
    if all(value is None for value in field.values()):
        return None
    return field if len(field) > 1 else next(iter(field.values()))


def _weights(target: Target, losses: Losses, summary: RowSummary, name: str) -> Any:
    log_heed = summary.median.log_heed
    if log_heed is None and not isinstance(losses[name], NegLogLikelihood):
        return None
    heed = 1.0 if log_heed is None else np.exp(np.minimum(log_heed, 0))
    return labeled_weights(target, name, heed)


def labeled_weights(target: Target, name: str, weights: Any) -> Any:
    """With 0 at the missing rows, and with the data's index if they have one."""
    weights, arguments = np.where(target.weights[name] > 0, weights, 0.0), target.bound.arguments
    index = arguments.index_for(target.start.sites[name].value)
    if index is None or weights.ndim not in (1, 2):
        return weights
    import pandas as pd

    if weights.ndim == 1:
        return pd.Series(weights, index, name="weight")
    table = arguments.tables.get(arguments.label_of(target.start.sites[name].value) or "")
    return pd.DataFrame(weights, index, None if table is None else table.columns)
