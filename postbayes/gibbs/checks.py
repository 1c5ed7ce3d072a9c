"""The reasons not to trust a fit, each with what to do about it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import chdtri

from postbayes.diagnostics.convergence import r_hat
from postbayes.diagnostics.rows import positions
from postbayes.gibbs.attempt import Attempt
from postbayes.gibbs.evenness import uneven_sites
from postbayes.gibbs.result import REJECTED
from postbayes.losses.likelihood import NegLogLikelihood
from postbayes.model import latents
from postbayes.posterior import Mode

LOW_HEED = 0.8
MANY_FLAGGED = 0.15
RIVAL_MASS = 0.05
TIGHTER_SCALE = 0.9
"""A rival whose scale is below this multiple of the best mode's is worth a look at any mass."""

MINORITY = 0.4

WIDTH_RATIO = 3.0
PRIOR_SHARE = 0.25
"""An interval that is this wide, beside the prior's, has strayed onto a plateau."""

LOW_RATIO = 0.5
ENOUGH_ROWS = 50
"""Below this, c is too noisy to judge by."""

MAX_R_HAT = 1.05

CONFLICT_CHANCE, PROBE = 1e-3, 0.01


def doubts(attempt: Attempt, modes: Sequence[Mode]) -> Iterator[str]:
    """One message for each thing that is wrong."""
    yield from _about_sites(attempt)
    yield from _about_factors(attempt)
    yield from list(_about_rivals(attempt, modes)) or _about_clusters(attempt)
    yield from _about_prior(attempt)
    yield from _about_width(attempt)
    yield from _about_chains(attempt)


def _is_robust(attempt: Attempt) -> bool:
    return any(summary.mean_heed is not None for summary in attempt.rows.values())


def _about_sites(attempt: Attempt) -> Iterator[str]:
    target, plan = attempt.target, attempt.plan
    for name, summary in attempt.rows.items():
        if plan.rates[name] == 0:
            continue
        share = attempt.flagged_share(name)
        heed = 1.0 if summary.mean_heed is None else target.mean(name, summary.mean_heed)
        if name in attempt.collapsed_sites:
            yield (
                f"The scale of site {name!r} collapsed onto rows that the model fits exactly, so "
                "do not use this fit. There are too many ties or too many parameters: lower "
                "gamma, model the rounding, or keep the scale's prior away from 0."
            )
        elif heed < LOW_HEED or share > MANY_FLAGGED:
            yield (
                f"The model misses much of the data at site {name!r}: {share:.0%} of rows are "
                f"outliers, and the loss heeds {min(heed, 1):.0%}. Look at .outliers. If they are "
                "not errors, widen the model; for counts, try a negative binomial."
            )
        elif share and target.layout.data[name].is_mixture and summary.mean_heed is not None:
            yield (
                f"Site {name!r} is a mixture and has outliers. A small component may have been "
                "taken for outliers: look at .outliers, and lower gamma if so."
            )
        if plan.ratios.get(name, 1) < LOW_RATIO and target.counts[name] >= ENOUGH_ROWS:
            yield (
                f"The rows of site {name!r} vary {1 / plan.ratios[name]:.1f} times as much as the "
                "model allows. The intervals were widened, but do not trust them: the model is "
                "wrong for the bulk of the data, as with overdispersion or uneven noise."
            )
    for name in uneven_sites(target, plan):
        yield (
            f"The density of site {name!r} is so peaked that a few rows take most of the weight, "
            "which biases the fit. Lower gamma, or model the logarithm of the observations."
        )
    if _is_robust(attempt) and target.layout.size > target.num_rows / 3:
        yield (
            f"The model has {target.layout.size} parameters for {target.num_rows} rows. A robust "
            "loss limits what one row can say, so the prior may overrule a precise row. Compare "
            "with loss=pb.losses.NegLogLikelihood(), learning_rate=1.0."
        )
    if not plan.is_settled:
        yield (
            "The automatic learning rate did not settle, so the width of the intervals is "
            "arbitrary. Check that the loss has a minimum, or give `learning_rate` a number."
        )


def _about_factors(attempt: Attempt) -> Iterator[str]:
    """Censoring is often written as a mask and a factor, and truncation as a factor a row."""
    target = attempt.target
    for name, summary in attempt.rows.items():
        if summary.mean_heed is None or attempt.plan.rates[name] == 0:
            continue
        site = target.start.sites[name]
        is_masked = (site.weights == 0).sum() > np.isnan(site.value).sum()
        shapes = target.layout.factors
        if factors := [n for n in shapes if is_masked or shapes[n] == site.weights.shape]:
            yield (
                f"The factors {factors} count as prior, but look like part of the likelihood of "
                f"site {name!r}. If they are, as with censoring or truncation, the fit is biased: "
                "the loss needs each row's whole distribution. Use a truncated distribution, or "
                "loss=pb.losses.NegLogLikelihood(), learning_rate=1.0."
            )


def _about_rivals(attempt: Attempt, modes: Sequence[Mode]) -> Iterator[str]:
    if len(modes) < 2:
        return
    rival_mass = 1 - modes[0].mass
    tighter = [i for i in range(1, len(modes)) if _is_tighter(attempt, i)]
    if rival_mass > RIVAL_MASS:
        rival, reason = 1, f"holds {rival_mass:.0%} of the mass"
    elif tighter:
        rival, reason = tighter[0], "has less mass but fits its rows more tightly"
    else:
        return
    rows = modes[rival].rejected
    listing = "" if rows is None else f" It rejects {_list_rows(rows)}."
    yield (
        f"The data have a rival explanation, a mode that {reason}.{listing} The draws may show "
        f"only the first mode: compare .modes[0] with .modes[{rival}], and decide which rows to "
        "believe."
    )


def _about_clusters(attempt: Attempt) -> Iterator[str]:
    for name, members in attempt.clusters.items():
        yield (
            f"The data have a rival explanation, which rejects a cluster of site {name!r}: "
            f"{_list_rows(positions(members))} have similar covariates, disagree with the rest, "
            "and pull the fit too far to be flagged. If they are errors, make their observations "
            "NaN and fit again. If not, the model lacks a term, such as a curve or an interaction."
        )


def _list_rows(rows: np.ndarray | dict[str, np.ndarray], most: int = 8) -> str:
    if isinstance(rows, dict):
        return ", and ".join(f"{_list_rows(own)} of {name!r}" for name, own in rows.items())
    if len(rows) == 0:
        return "no rows"
    more = f" and {len(rows) - most} more" if len(rows) > most else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:most].tolist()))}{more}"


def _is_tighter(attempt: Attempt, rival: int) -> bool:
    """Whether the rival has a smaller scale than the best mode, by r ∝ scale^(−kγ/(1+γ))."""
    target = attempt.target
    best, other = (attempt.plan.modes[i].snapshot.sites for i in (0, rival))
    for name in attempt.scoring.normal_rates:
        # Dropping a component, or about half of the rows, is tighter for almost any data.
        rejected = target.mean(name, other[name].log_heed < np.log(REJECTED))
        if target.layout.data[name].is_mixture or rejected > MINORITY:
            continue
        gamma, size = attempt.plan.losses[name].gamma, target.layout.data[name].event_size  # type: ignore[attr-defined]
        gain = target.mean(name, other[name].log_r - best[name].log_r)  # type: ignore[operator]
        # A label's spread can hardly shrink, so at a discrete site any gain counts.
        limit = 1 if target.layout.data[name].is_discrete else TIGHTER_SCALE
        if np.exp(-gain * (1 + gamma) / (gamma * size)) < limit:
            return True
    return False


def _about_prior(attempt: Attempt) -> Iterator[str]:
    """A prior that drags the fit makes the rows disagree, which lowers the rate, and so on.

    If a Normal prior is right, its squared pull in posterior sds is at most χ²/4. Twice that is
    allowed, for other priors.
    """
    mode, target, scoring = attempt.plan.laplace, attempt.target, attempt.scoring
    if mode is None or len(scoring.fixed_rates) == len(scoring.losses):
        return

    def log_prior(point: np.ndarray) -> float:
        return target.reporter.run((point - target.start.point) / target.start.spread).log_prior

    heights = np.array([log_prior(mode.point + PROBE * axis) for axis in mode.factor.T])
    pull = (heights - log_prior(mode.point)) / PROBE
    if pull @ pull > chdtri(len(pull), CONFLICT_CHANCE) / 2 and not target.has_local_effects:
        shifts = np.abs(mode.factor @ pull) / np.linalg.norm(mode.factor, axis=1)
        yield (
            f"The prior and the data conflict: the prior moves {_site_at(attempt, shifts)!r} by "
            f"{shifts.max():.1f} posterior sds, and an automatic learning rate adds to its pull. "
            "Check that prior, or compare with pb.PosteriorBootstrap, which ignores it."
        )


def _about_width(attempt: Attempt) -> Iterator[str]:
    plan, target = attempt.plan, attempt.target
    is_ordinary = all(isinstance(loss, NegLogLikelihood) for loss in plan.losses.values())
    if plan.laplace is None or is_ordinary or not all(plan.rates.values()):
        return
    low, high = np.quantile(attempt.draws.points, [0.025, 0.975], axis=(0, 1))
    ratios = (high - low) / (2 * 1.96 * np.linalg.norm(plan.laplace.factor, axis=1))
    # A joint mode says little about a hierarchy's widths.
    if ratios.max() > WIDTH_RATIO and not target.has_local_effects:
        shares = (high - low) / (2 * 1.96 * target.start.spread)
        advice = (
            "The loss does not pin it down, so the draws follow the prior: tighten that prior."
            if shares[ratios.argmax()] > PRIOR_SHARE
            else "Fits that heed other rows share the mass, so the data leave it in doubt which "
            "rows are sound. Quote the median, and compare .modes with .weights."
        )
        yield (
            f"The interval for {_site_at(attempt, ratios)!r} is {ratios.max():.2g} times as wide "
            f"as the curvature at the mode implies. {advice}"
        )


def _about_chains(attempt: Attempt) -> Iterator[str]:
    draws = attempt.draws
    yield from draws.doubts
    r_hats = np.nan_to_num(r_hat(draws.points), nan=np.inf, posinf=np.inf)
    if r_hats.max() > MAX_R_HAT:
        yield (
            f"The chains disagree: R-hat is {r_hats.max():.2f} for {_site_at(attempt, r_hats)!r}. "
            "Do not trust the intervals. Look at .modes, raise num_warmup and num_samples, or "
            "tighten the priors."
        )
    if count := draws.diverging.sum():
        yield (
            f"There were {count} divergent transitions in {draws.diverging.size} draws, so the "
            "intervals may be biased. Pass sampler=pb.samplers.NUTS(target_accept_prob=0.95), or "
            "write a hierarchical model in non-centred form."
        )


def _site_at(attempt: Attempt, values: np.ndarray) -> str:
    """The latent site that holds the largest of one value a parameter."""
    parts = latents.unflatten(attempt.target.layout.latents, values)
    return max(parts, key=lambda name: parts[name].max(initial=0))
