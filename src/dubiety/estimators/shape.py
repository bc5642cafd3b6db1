"""Choosing the likelihood that suits a numeric target.

A quick network ranks the rows by their target and its noise, each from other rows. Along those two
indices each candidate likelihood is a model of a few dozen parameters. They are compared by
their likelihood, less a penalty for each parameter. The winner keeps its humps, as the start of the real fit.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import optimize, special, stats
from torch import Tensor

from dubiety.data import Data
from dubiety.errors import InputError
from dubiety.model.distributions import mixture
from dubiety.model.distributions.support import Support, grid_step
from dubiety.model.distributions.transform import Transform
from dubiety.model.likelihoods import Likelihood, NegativeBinomial, Ordinal, StudentT
from dubiety.model.likelihoods.mixture import FIRST_TAIL, Mixture
from dubiety.model.likelihoods.separate import Separate

# Gives each row's location and log noise ``(N, 2)``, from inputs and the targets' normal scores.
Ranker = Callable[[Tensor, Tensor], Tensor]

SIMPLEST = StudentT(heteroscedastic=True)
_ROWS, _FEWEST_ROWS = 4000, 20
_MOST_LEVELS, _LEAST_REPEATS = 30, 4
_PENALTY = 2.0  # nats for each parameter: twice what it gains by chance, in a mixture
_POWERS = (0.5, 0.25, 0.0)
# Where several humps start: the residuals' quantiles, and their shares.
_STARTS = (((0.5, 0.12, 0.88), (0.4, 0.3, 0.3)), ((0.5, 0.004, 0.996), (0.9, 0.05, 0.05)))
# A limit that quantities often have counts if the rows would else have put so many beyond it.
_MISSED = 3.0


def choose(rows: Data, rank: Ranker, seed: int) -> Likelihood:
    """The likelihood for `rows`, whose targets are in float64."""
    if rows.exposure is rows.censored is None and _has_uneven_levels(rows.y):
        return Ordinal()
    parts = [_for_target(replace(rows, y=y), rank, seed) for y in rows.y.view(len(rows), -1).T]
    if rows.exposure is rows.censored is None and all(map(_is_simplest, parts)):
        return SIMPLEST  # the same model, which more methods can solve exactly
    if len(parts) == 1 or all(part == NegativeBinomial() for part in parts):
        return parts[0]
    if NegativeBinomial() in parts:
        raise InputError("With an exposure, counts and amounts need a model each.")
    return Separate(tuple(parts))  # type: ignore[arg-type]


def describe(likelihood: Likelihood) -> str:
    """What `choose` found, for the summary."""
    if likelihood == NegativeBinomial():
        return "counts, with a negative binomial's spread"
    if likelihood == Ordinal():
        return "a few values, unevenly spaced"
    return "one hump" if likelihood == SIMPLEST else repr(likelihood)


def _for_target(rows: Data, rank: Ranker, seed: int) -> Likelihood:
    target = _Target.of(rows)
    if target.is_counts and rows.censored is None and float(rows.y[rows.y > 0].median()) < 20:
        return NegativeBinomial()  # no density can stand in for such small counts
    identity = Transform().fitted(target.values)
    if len(rows) < _FEWEST_ROWS or len(target.values.unique()) < 2:
        return target.likelihood(identity)
    order = np.random.default_rng(seed).permutation(len(rows))
    some = rows[torch.as_tensor(np.sort(order[:_ROWS]))]
    trials = _Trials(some, rank(some.x, _normal_scores(_per_exposure(some))))  # type: ignore[arg-type]
    plain = trials.one_hump(target.likelihood(identity))
    single = max([plain, *map(trials.one_hump, target.bent(plain.skew))], key=_Trial.criterion)
    bounded = replace(target, support=_with_plain_bounds(target, single, len(rows)))
    found = list(dict.fromkeys([plain, single]))
    if bounded.support != target.support:
        found = [trials.one_hump(bounded.within(trial.likelihood)) for trial in found]
    found += map(trials.one_hump, bounded.logit())
    found += [trials.humps(trial) for trial in found]
    if target.is_counts and rows.censored is None:
        found.append(trials.counts())
    return max(found, key=_Trial.criterion).likelihood


def _has_uneven_levels(y: Tensor) -> bool:
    """Whether one target takes only a few values, each of them often, that fill no grid."""
    values, counts = y.unique(return_counts=True)
    if y[0].numel() > 1 or not 2 < len(values) <= _MOST_LEVELS or counts.min() < _LEAST_REPEATS:
        return False
    step = grid_step(y.numpy())
    return not step or float(values[-1] - values[0]) > 1.5 * step * len(values)


def _is_simplest(likelihood: Likelihood) -> bool:
    if not isinstance(likelihood, Mixture):
        return False
    return (likelihood.support, likelihood.transform.power, len(likelihood.locs)) == (
        Support(),
        1,
        1,
    )


@dataclass(frozen=True)
class _Target:
    """What the targets show by themselves. `values` are per unit of exposure, without the atoms."""

    values: Tensor
    support: Support
    least: float
    most: float
    is_counts: bool  # whole numbers from 0, with an exposure
    exposure: float
    saturation: float | None

    @classmethod
    def of(cls, rows: Data) -> "_Target":
        y, exposure, saturation, is_counts = rows.y, 1.0, None, False
        if rows.exposure is not None:
            exposure, zero = float(rows.exposure.max()), y == 0
            is_counts = bool(((y >= 0) & (y == y.round())).all() and y.any())
            if (y >= 0).all() and min(zero.sum(), (~zero).sum()) >= 5:
                saturation = _saturation(rows.exposure / exposure, ~zero)
            y = (
                y
                / (rows.exposure / exposure)
                * mixture.thinning(rows.exposure / exposure, saturation)
            )
        exact = y if rows.censored is None else y[~rows.censored]
        support = Support.of(exact.numpy(), gridded=rows.exposure is None)
        if saturation is not None:
            support = replace(support, low=0.0, atoms=tuple(sorted({0.0, *support.atoms})))
        most = float(y.max())
        if rows.censored is not None:  # the rows stop where they were last seen, and show no cap
            support, most = replace(support, high=math.inf), math.inf
        rest = y[~torch.isin(y, y.new_tensor(support.atoms))]
        values = rest if len(rest.unique()) > 1 else y
        return cls(values, support, float(y.min()), most, is_counts, exposure, saturation)

    def likelihood(self, transform: Transform, **bounds: float) -> Mixture:
        """One hump on this scale. No scale may fall far below the gaps between repeated values."""
        z = transform.inward(self.values)
        distinct = z.unique()
        repeats = 1 - len(distinct) / len(z)
        gap = float(distinct.diff().median()) if len(distinct) > 1 else 0.0
        floor = max(1e-4, gap * (0.05 if self.support.step else 0.4 * repeats))
        logits = (0.0,) * (1 + len(self.support.atoms))
        support = _tightest(self.support, Support(**bounds))  # type: ignore[arg-type]
        return Mixture(
            transform,
            support,
            logits=logits,
            floor=floor,
            exposure=self.exposure,
            saturation=self.saturation,
        )

    def within(self, likelihood: Mixture) -> Mixture:
        """`likelihood`, with this target's bounds too."""
        return replace(likelihood, support=_tightest(likelihood.support, self.support))

    def bent(self, skew: float) -> Iterator[Mixture]:
        """Scales that stretch the values near zero, or near the end away from the `skew`."""
        values, step = self.values, self.support.step
        end = self.least if skew > 0 or self.most == math.inf else self.most
        spread = float((values - end).abs().median())
        origins = [0.0] if abs(end) < spread / 2 else [0.0, end]
        for origin in origins:
            distances = (values - origin).abs()
            sizes = distances[distances > 0].numpy()
            bounds = {}
            if origin == 0 and (self.least >= 0 or self.most <= 0):
                bounds = {"low": 0.0} if self.least >= 0 else {"high": 0.0}
            unit = sizes.min() / 100 if bounds else np.quantile(sizes, 0.1)
            unit = max(unit, sizes.max() * 1e-15, step / 2 if distances.min() < 2 * step else 0)
            for power in _POWERS:
                yield self.likelihood(
                    Transform(origin, float(unit), power).fitted(values), **bounds
                )

    def logit(self) -> Iterator[Mixture]:
        """That scale, if there are two bounds."""
        low, high = self.support.low, self.support.high
        if math.isfinite(high - low):
            margin = self.support.step or (high - low) * 1e-9
            if not self.support.step and (self.least == low or self.most == high):
                margin = (high - low) * 1e-3
            yield self.likelihood(
                Transform(low - margin, high - low + 2 * margin, None).fitted(self.values)
            )


@dataclass(frozen=True, eq=False)
class _Trial:
    """A likelihood, fitted along the index."""

    likelihood: Any
    log_likelihood: float
    penalty: float
    f: Tensor
    h: Tensor
    residuals: Tensor

    def criterion(self) -> float:
        return self.log_likelihood - self.penalty

    @property
    def skew(self) -> float:
        return float(self.residuals.mean() - self.residuals.median())


@dataclass(frozen=True)
class _Trials:
    """Fits of `rows`, whose outputs depend on nothing but their `index`."""

    rows: Data
    index: Tensor

    def one_hump(self, likelihood: Mixture) -> _Trial:
        y = likelihood.encode(self._flat)
        z, smooth = self._latent(likelihood, y)
        start = torch.zeros(self._basis.shape[1], likelihood.width, dtype=torch.float64)
        gram = self._basis[smooth].T @ self._basis[smooth] + torch.eye(len(start))
        start[:, 0] = torch.linalg.solve(gram, self._basis[smooth].T @ z[smooth])
        scale = float(
            (z - self._basis @ start[:, 0])[smooth].square().mean().sqrt().clamp(min=1e-3)
        )
        shares = y[:, mixture.ATOMS :].mean(0).clamp(1e-3, 1 - 1e-3)
        logits = (shares / (1 - shares.sum()).clamp(min=1e-3)).log().tolist()
        likelihood = replace(
            likelihood, locs=(0.0,), log_scales=(math.log(scale),), logits=(0.0, *logits)
        )
        return self._mixture(likelihood, y, start, scale)

    def humps(self, single: _Trial) -> _Trial:
        """The best of a few starts about the `single` hump."""
        likelihood = single.likelihood
        y, found = likelihood.encode(self._flat), []
        scale = float(single.residuals.std(correction=0).clamp(min=1e-3))
        for levels, shares in _STARTS:
            several = replace(
                likelihood,
                locs=tuple(likelihood.locs[0] + np.quantile(single.residuals.numpy(), levels)),
                log_scales=(likelihood.log_scales[0] - 0.5,) * len(levels),
                logits=(*np.log(shares), *likelihood.logits[1:]),
                gain=1.0,
            )
            start = torch.zeros(self._basis.shape[1], several.width, dtype=torch.float64)
            start[1:, : likelihood.width] = (self._basis.T @ single.f[0] / len(y))[1:]
            found.append(self._mixture(several, y, start, scale))
        best = max(found, key=_Trial.criterion)
        return replace(best, likelihood=replace(best.likelihood, gain=scale / 2))

    def counts(self) -> _Trial:
        likelihood = NegativeBinomial()
        y, start = likelihood.encode(self._flat), torch.zeros_like(self._basis[:1].T)
        start[0] = likelihood.initial_outputs(y, 1)
        return self._optimised(
            likelihood, y, start, torch.ones_like(start), torch.zeros(1, 1).double()
        )

    def _mixture(self, likelihood: Mixture, y: Tensor, start: Tensor, scale: float) -> _Trial:
        """Only the location is a curve. The scale and the logits are straight in the index."""
        count, atoms = len(likelihood.locs), len(likelihood.support.atoms)
        units = torch.zeros_like(start)
        units[:, 0], units[1:4, 1], units[:3, 2 : 2 + atoms] = scale, 1, 2
        if count > 1:
            units[0, 3 + atoms : 2 + atoms + count], units[:2, 1 - count :] = 2 * scale, 2
            units[2, 3 + atoms : 2 + atoms + count] = scale  # the humps part as the noise grows
        h = torch.tensor([[0.0] * count + [FIRST_TAIL]], dtype=torch.float64)
        trial = self._optimised(likelihood, y, start, units, h)
        f, constant = trial.f, trial.f[0].mean(0)
        own = constant[2 + atoms :].view(3, -1) if count > 1 else torch.zeros(3, 1).double()
        moved = replace(
            likelihood,
            locs=tuple((f.new_tensor(likelihood.locs) + constant[0] + own[0]).tolist()),
            log_scales=tuple((f.new_tensor(likelihood.log_scales) + trial.h[0, :-1]).tolist()),
            logits=tuple(
                (
                    f.new_tensor(likelihood.logits) + torch.cat([own[2], constant[2 : 2 + atoms]])
                ).tolist()
            ),
        )
        z, smooth = self._latent(likelihood, y)
        residuals = (z - f[0, :, 0] - likelihood.locs[0])[smooth]
        h = torch.cat([0 * trial.h[:, :-1], trial.h[:, -1:]], 1)
        penalty = trial.penalty + (likelihood.transform.power != 1) * math.log(len(y))
        return _Trial(moved, trial.log_likelihood, penalty, f - constant, h, residuals)

    def _optimised(
        self, likelihood: Likelihood, y: Tensor, start: Tensor, units: Tensor, h: Tensor
    ) -> _Trial:
        """Maximise over `h`, and over the coefficients ``(P, O)`` whose `units` are not zero."""
        free, rows = units.numpy() > 0, len(y)
        basis, steps, first = (
            self._basis.float().numpy().T.copy(),
            units.numpy()[free],
            start.numpy(),
        )
        single, weight = y.float().T.contiguous().T, self._weight

        def unpacked(values: np.ndarray) -> tuple[Tensor, Tensor]:
            coefficients = first.copy()
            coefficients[free] += steps * values[: len(steps)]
            f = torch.from_numpy(coefficients.T.astype(np.float32) @ basis).T[None]
            return f, torch.from_numpy(values[None, len(steps) :].astype(np.float32))

        def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            f, h = unpacked(values)
            value, by_f, by_h = likelihood.value_and_gradient(f, single, h, weight)
            own, by_h = values[: len(steps)], by_h + likelihood.prior_gradient(h)
            by_own = steps * (basis @ by_f[0].numpy())[free] - own / 9  # a broad normal prior
            total = float(value) + float(likelihood.log_prior(h)) - own @ own / 18
            return -total / rows, -np.append(by_own, by_h[0].numpy()) / rows

        values = np.append(np.zeros(len(steps)), h[0].numpy())
        options = {"maxiter": 40, "ftol": 1e-5}
        found = optimize.minimize(loss, values, jac=True, method="L-BFGS-B", options=options)
        f, h = (part.double() for part in unpacked(found.x))
        fit = (
            -found.fun * rows - float(likelihood.log_prior(h))
            if np.isfinite(found.fun)
            else -math.inf
        )
        return _Trial(likelihood, fit, _PENALTY * len(values), f, h, y[:0, 0])

    def _latent(self, likelihood: Mixture, y: Tensor) -> tuple[Tensor, Tensor]:
        """A z for each row, and which rows are no atom. An open cell stands at its one edge."""
        low, high = y[:, mixture.LOW], y[:, mixture.HIGH]
        z = (low.where(low > -mixture.FAR, high) + high.where(high < mixture.FAR, low)) / 2
        smooth = y[:, mixture.ATOMS :].sum(1) == 0
        return z.clamp(-100, 100), smooth if smooth.any() else ~smooth

    @cached_property
    def _flat(self) -> Data:
        return replace(self.rows, y=self.rows.y[:, None])

    @cached_property
    def _weight(self) -> Tensor | None:
        weight = self.rows.weight
        return None if weight is None else weight.float()

    @cached_property
    def _basis(self) -> Tensor:
        """Orthogonal columns: a constant, a line in each index, then curves in the first."""
        index, noise = (_normal_scores(column) for column in self.index.T)
        levels = np.linspace(0, 1, min(12, max(3, len(index) // 60)))[1:-1]
        bends = [(index - knot).clamp(min=0) for knot in np.quantile(index.numpy(), levels)]
        columns = [torch.ones_like(index), index, noise, index.square(), self.index[:, 0], *bends]
        q, r = torch.linalg.qr(torch.stack(columns, 1))
        return q * r.diagonal().where(r.diagonal().abs() > 1e-6, 0).sign() * math.sqrt(len(index))


def _with_plain_bounds(target: _Target, trial: _Trial, rows: int) -> Support:
    """The support, within each usual limit that `trial` would often have passed."""
    support, family = target.support, trial.likelihood.given(trial.f, trial.h)

    def up_to(value: float) -> float:
        return float(family.pooled_cdf(torch.full_like(trial.f[0, :, :1], value)).mean())

    def is_possible(value: float) -> bool:
        return not support.step or abs(math.remainder(value - support.origin, support.step)) < 1e-9

    passed = 0.0  # 1 is judged by what lies between it and 0
    for limit in (0.0, 1.0) if target.least >= 0 else (-1.0,):
        if support.low < limit <= target.least and is_possible(limit):
            beyond = rows * up_to(limit - (support.step / 2 or 1e-300))
            if beyond - passed > _MISSED:
                support, passed = replace(support, low=limit), beyond
    limit = next((v for v in (0.0, 1.0, 100.0) if v >= target.most), math.inf)
    if limit < support.high and is_possible(limit) and rows * (1 - up_to(limit)) > _MISSED:
        support = replace(support, high=limit)
    return support


def _tightest(support: Support, other: Support) -> Support:
    return replace(support, low=max(support.low, other.low), high=min(support.high, other.high))


def _per_exposure(rows: Data) -> Tensor:
    return rows.y if rows.exposure is None else rows.y / rows.exposure


def _normal_scores(values: Tensor) -> Tensor:
    return torch.from_numpy(special.ndtri((stats.rankdata(values.numpy()) - 0.5) / len(values)))


def _saturation(exposure: Tensor, happened: Tensor) -> float:
    """The rate for `mixture.thinning` that best explains which rows are not zero."""

    def fit(rate: float) -> float:
        share = mixture.thinning(exposure, rate)
        chance = (share * happened.sum() / share.sum()).clamp(1e-12, 1 - 1e-12)
        return float(chance.where(happened, 1 - chance).log().sum())

    return max(np.logspace(-2, 4, 25).tolist(), key=fit)
