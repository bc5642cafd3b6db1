"""The supports and scales that a numeric target might have."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.estimators.shape.trials import Trial
from dubiety.model.distributions import mixture
from dubiety.model.distributions.support import Support
from dubiety.model.distributions.transform import Transform
from dubiety.model.likelihoods.mixture import Mixture

_POWERS = (0.5, 0.25, 0.0)
# A limit that quantities often have counts if the rows would else have put so many beyond it.
_MISSED = 3.0


@dataclass(frozen=True)
class Candidates:
    """Mixtures for one target. Its `values` are per unit of exposure, and without the atoms."""

    values: Tensor
    support: Support
    least: float
    most: float
    is_counts: bool  # whole numbers from 0, with an exposure
    exposure: float
    saturation: float | None

    @classmethod
    def of(cls, rows: Data) -> "Candidates":
        y, exposure, saturation, is_counts = rows.y, 1.0, None, False
        if rows.exposure is not None:
            exposure, zero = float(rows.exposure.max()), y == 0
            is_counts = bool(((y >= 0) & (y == y.round())).all() and y.any())
            if (y >= 0).all() and min(zero.sum(), (~zero).sum()) >= 5:
                saturation = _saturation(rows.exposure / exposure, ~zero)
            relative = rows.exposure / exposure
            y = mixture.divided(y, relative / mixture.thinning(relative, saturation))
        exact = y if rows.censored is None else y[~rows.censored]
        support = Support.of(exact.numpy(), gridded=rows.exposure is None)
        if saturation is not None:
            support = replace(support, low=0.0, atoms=tuple(sorted({0.0, *support.atoms})))
        most = float(y.max())
        if rows.censored is not None:  # the rows stop where they were last seen, and show no cap
            support, most = replace(support, high=math.inf), math.inf
        rest = y[~torch.isin(y, y.new_tensor(support.atoms))]
        values = rest if len(rest) and rest.min() < rest.max() else y
        return cls(values, support, float(y.min()), most, is_counts, exposure, saturation)

    def likelihood(self, transform: Transform, **bounds: float) -> Mixture:
        """One hump on this scale. No scale may fall far below the gaps between repeated values."""
        gaps = transform.inward(self._distinct).diff()
        gaps = gaps[gaps > 0]
        repeats = 1 - (len(gaps) + 1) / len(self.values)
        gap = float(gaps.median()) if len(gaps) else 0.0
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

    @cached_property
    def _distinct(self) -> Tensor:
        return torch.from_numpy(np.unique(self.values.numpy()))

    def opened(self) -> Self:
        """Without the ends of a grid that only its counts suggest. `bounded` judges those."""
        support = self.support
        if not support.step or support.high - support.low < 2.5 * support.step:
            return self
        low = support.low if support.low in (0, *support.atoms) else -math.inf
        high = support.high if support.high in support.atoms else math.inf
        return replace(self, support=replace(support, low=low, high=high))

    def bounded(self, trial: Trial, rows: int, ends: Support) -> Self:
        """These candidates, within any usual limit or `ends` that `trial` would often pass."""
        f = torch.from_numpy(trial.f)
        support, family = self.support, trial.likelihood.given(f, torch.from_numpy(trial.h))

        def up_to(value: float) -> float:
            return float(family.pooled_cdf(torch.full_like(f[0, :, :1], value)).mean())

        def is_possible(value: float) -> bool:
            return (
                not support.step or abs(math.remainder(value - support.origin, support.step)) < 1e-9
            )

        if ends.low > support.low and rows * up_to(ends.low - support.step) > _MISSED:
            support = replace(support, low=ends.low)
        if ends.high < support.high and rows * (1 - up_to(ends.high)) > 2 * _MISSED:
            support = replace(support, high=ends.high)
        passed = 0.0  # 1 is judged by what lies between it and 0
        for limit in (0.0, 1.0) if self.least >= 0 else (-1.0,):
            if support.low < limit <= self.least and is_possible(limit):
                beyond = rows * up_to(limit - (support.step / 2 or 1e-300))
                if beyond - passed > _MISSED:
                    support, passed = replace(support, low=limit), beyond
        limit = next((v for v in (0.0, 1.0, 100.0) if v >= self.most), math.inf)
        if limit < support.high and is_possible(limit) and rows * (1 - up_to(limit)) > _MISSED:
            support = replace(support, high=limit)
        return replace(self, support=support)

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

    def untried(self) -> Mixture:
        """For too few rows to try any: a square-root scale, if a hump would reach below zero."""
        mean, std = float(self.values.mean()), float(self.values.std(correction=0))
        if self.least < 0 or mean >= 1.5 * std or self.support.high < math.inf:
            return self.likelihood(Transform().fitted(self.values))
        unit = max(self.support.step / 2, mean / 1000)
        return self.likelihood(Transform(0, unit, 0.5).fitted(self.values), low=0)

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


def _tightest(support: Support, other: Support) -> Support:
    return replace(support, low=max(support.low, other.low), high=min(support.high, other.high))


def _saturation(exposure: Tensor, happened: Tensor) -> float:
    """The rate for `mixture.thinning` that best explains which rows are not zero."""

    def fit(rate: float) -> float:
        share = mixture.thinning(exposure, rate)
        chance = (share * happened.sum() / share.sum()).clamp(1e-12, 1 - 1e-12)
        return float(chance.where(happened, 1 - chance).log().sum())

    return max(np.logspace(-2, 4, 25).tolist(), key=fit)
