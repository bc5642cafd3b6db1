"""Forms of the distributions that do without SciPy, so that they can be exported.

Each finds all its quantiles in one search, since an exported graph holds every step of each search.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from dubiety.model.distributions import pooling, student_cdf
from dubiety.model.distributions.counts import Counts
from dubiety.model.distributions.mixture import Mixed
from dubiety.model.distributions.observation import LocationScale, Observation
from dubiety.model.distributions.stacked import Stacked

# A double-exponential rule on the positive line (Takahasi and Mori 1974).
_STEP = 0.2
_POINTS = [math.exp(k * _STEP - math.exp(-k * _STEP)) for k in range(-14, 36)]
_WEIGHTS = [_STEP * u * (1 + math.exp(-k * _STEP)) for k, u in enumerate(_POINTS, -14)]


def tables(family: Observation) -> list[Tensor]:
    """What `traceable` needs for the Student's t in `family`. It is the same for any rows."""
    if isinstance(family, Stacked):
        return [table for part in family.parts for table in tables(part)]
    if isinstance(family, LocationScale) and family.df is not None:
        return [student_cdf.table_for(family.df).to(family.loc)]
    return []


def traceable(family: Observation, known: Iterator[Tensor]) -> Observation:
    """`family` in such a form, given its `tables`."""
    if isinstance(family, Stacked):
        return replace(family, parts=tuple(traceable(p, known) for p in family.parts))  # type: ignore[misc]
    if isinstance(family, LocationScale):
        table = None if family.df is None else next(known)
        return _Tabulated(**_fields(family, LocationScale), table=table)
    if isinstance(family, Mixed):
        return _Repeated(**_fields(family, Mixed))
    if isinstance(family, Counts):
        return _Integrated(family.log_rate, family.shape)
    return family


def _fields(family: Observation, kind: Any) -> dict[str, Any]:
    return {field.name: getattr(family, field.name) for field in fields(kind)}


@dataclass(frozen=True)
class _Tabulated(LocationScale):
    table: Tensor | None = None

    def cdf(self, y: Tensor) -> Tensor:
        if self.table is None:
            return super().cdf(y)
        return student_cdf.looked_up((y - self.loc) / self.scale, self.table)

    def quantile(self, q: float) -> Tensor:
        return self.quantiles([q])[0]

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        (mean, epistemic, aleatoric), q = self.moments(), self.loc.new_tensor(levels)[:, None, None]
        low, high = pooling.bracket(mean, (epistemic + aleatoric).sqrt(), q)
        wide = replace(self, loc=self.loc[:, None], scale=self.scale[:, None])
        return pooling.halved(wide.pooled_cdf, q, low, high)


@dataclass(frozen=True)
class _Repeated(Mixed):
    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """Those of a distribution that has every row once for each level."""
        count, rows = len(levels), self.masses.shape[1]
        index = torch.arange(rows, device=self.masses.device).repeat(count)
        q: Any = self.masses.new_tensor(levels)[:, None].expand(-1, rows).reshape(-1, 1)
        parts, masses = self.components.rows(index), self.masses.index_select(1, index)
        found = replace(self, components=parts, masses=masses, multiplier=1.0).quantile(q)
        return found.view(count, rows, 1) * self.multiplier


@dataclass(frozen=True)
class _Integrated(Counts):
    def quantiles(self, levels: Sequence[float]) -> Tensor:
        q: Any = self.log_rate.new_tensor(levels)[:, None, None]
        shape = None if self.shape is None else self.shape[:, None]
        return _Integrated(self.log_rate[:, None], shape).quantile(q)

    def cdf(self, y: Tensor) -> Tensor:
        """The integral of its own slope in the log rate, towards the end where it is 0 or 1.

        With ``w = mean / (shape + mean)``, a step u in the log rate multiplies that slope by
        ``exp((y + 1) u) / (1 + w expm1(u))**(shape + y + 1)``, which only falls on that side.
        """
        counts, mean, shape = y.floor().clamp(min=0), self.mean, self.shape
        following = counts + 1
        # Which way the log rate moves, and how far it can before the slope has changed much.
        upward = mean > following
        damping = 1 if shape is None else shape / (shape + mean)
        pull = mean if shape is None else mean * (shape + following) / (shape + mean)
        reach = 1 / ((following - pull).abs() + (pull * damping).sqrt())
        reach = reach.clamp(max=2)
        size = reach[..., None] * mean.new_tensor(_POINTS)
        u = torch.where(upward[..., None], size, -size)
        if shape is None:
            fall = mean[..., None] * u.expm1()
        else:
            share = torch.where(upward, damping, 1 - damping)[..., None]
            log_base = u.clamp(min=0) + (share * (-size).expm1()).log1p()
            fall = (shape + following)[..., None] * log_base
        integral = reach * ((following[..., None] * u - fall).exp() @ mean.new_tensor(_WEIGHTS))
        slope = self.log_prob(counts).exp() * mean
        if shape is not None:
            slope = slope * (shape + counts) / (shape + mean)
        return torch.where(upward, slope * integral, 1 - slope * integral) * (y >= 0)
