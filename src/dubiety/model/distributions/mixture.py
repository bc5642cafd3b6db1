"""A mixture on a transformed scale, seen through a grid and bounds, beside a few point masses."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy import special
from torch import Tensor

from dubiety.model.distributions import pooling
from dubiety.model.distributions.observation import LOG_ROOT_TWO_PI, Numeric
from dubiety.model.distributions.support import Support
from dubiety.model.distributions.transform import FAR, Transform

# A cell narrower than this many scales gets its density times its width.
NARROW = 0.03
# The columns of an encoded target. One more for each atom says whether the row may be that atom.
LOW, HIGH, LOG_WIDTH, CONSTANT, OTHERWISE, ATOMS = range(6)
# Moments count so many cells exactly, for a row whose spread is below as many steps.
WINDOW = 16
# The trapezoid rule that moments take in the normal deviate.
DEVIATES = np.linspace(-6, 6, 33)
WEIGHTS = special.softmax(-0.5 * DEVIATES**2)


def encode(
    y: Tensor, transform: Transform, support: Support, censored: Tensor | None = None
) -> Tensor:
    """Targets ``(N,)`` as intervals of z, in the columns named above.

    An exact value has no width, and its `LOG_WIDTH` is the transform's log slope. `OTHERWISE` is a
    probability of the row that owes nothing to the mixture, and `CONSTANT` is added to the log.
    """
    seen = support.rounded(y)
    atoms = seen[:, None] == y.new_tensor(support.atoms)
    low, high = transform.inward(support.below(seen)), transform.inward(support.above(seen))
    if support.step:
        log_width = (high - low).clamp(min=1e-300).log()
    else:
        log_width = transform.log_slope(y).masked_fill(atoms.any(1), -FAR)
    constant = torch.zeros_like(y).masked_fill(seen != support.nearest(seen), -math.inf)
    if censored is not None:
        low = transform.inward(support.below(y)).where(censored, low)
        high, constant = high.masked_fill(censored, FAR), constant.masked_fill(censored, 0)
        atoms = (y[:, None] <= y.new_tensor(support.atoms)).where(censored[:, None], atoms)
    columns = torch.stack([low, high, log_width, constant, torch.zeros_like(y)], 1)
    return torch.cat([columns, atoms.to(y)], 1)


@dataclass(frozen=True)
class Components:
    """``z = loc + scale sinh(tail e) / tail`` for a standard normal e (Johnson 1949).

    That is normal as `tail` ``(S, 1, 1)`` goes to zero, and like Student's t as it grows, but it
    has a closed distribution function. The others are ``(S, N, K)``, and values are ``(N, 1)``.
    """

    loc: Tensor
    scale: Tensor
    weight: Tensor
    tail: Tensor

    def at(self, deviate: Tensor | float) -> Tensor:
        return self.loc.addcmul(self.scale, (self.tail * deviate).sinh() / self.tail)

    def deviate(self, z: Tensor) -> Tensor:
        x = (z - self.loc) * self._squeeze
        if x.requires_grad or torch.compiler.is_exporting():
            return x.asinh() / self.tail
        # The same, five times as fast: torch's asinh is not vectorised.
        size = x.abs()
        rise = size / size.hypot(size.new_ones(())).add_(1)
        return size.addcmul_(size, rise).log1p_().copysign_(x).div_(self.tail)

    def cdf(self, z: Tensor) -> Tensor:
        """Each draw's weight ``(S, N, 1)`` at or below `z`."""
        return self._twice_below(z).sum(2, keepdim=True) / 2

    def log_density(self, z: Tensor) -> Tensor:
        """That of each component."""
        deviate = self.deviate(z)
        return (
            -0.5 * deviate.square()
            - (self.scale * (self.tail * deviate).cosh()).log()
            - LOG_ROOT_TWO_PI
        )

    def log_mass(self, low: Tensor, high: Tensor, log_width: Tensor) -> Tensor:
        """Each component's log probability of an interval, as `encode` gives it."""
        narrow = high - low < NARROW * self.scale
        approximate = self.log_density((low + high) / 2) + log_width
        if narrow.all():
            return approximate
        a, b = self.deviate(low), self.deviate(high)
        a, b = a.where(a + b < 0, -b), b.where(a + b < 0, -a)  # the lower tail keeps its precision
        upto, before = torch.special.log_ndtr(b), torch.special.log_ndtr(a.where(~narrow, b - 1))
        return approximate.where(
            narrow, upto + (before - upto).clamp(max=-1e-30).expm1().neg().log()
        )

    def pooled_cdf(self, z: Tensor) -> Tensor:
        return self._twice_below(z).mean(0).sum(1, keepdim=True) / 2

    def pooled_density(self, z: Tensor) -> Tensor:
        deviate = self.deviate(z)
        each = (-0.5 * deviate.square()).exp_() / (self.scale * (self.tail * deviate).cosh())
        return (self.weight * each).mean(0).sum(1, keepdim=True) / math.sqrt(2 * math.pi)

    def rows(self, index: Tensor) -> Self:
        loc, scale, weight = (t.index_select(1, index) for t in (self.loc, self.scale, self.weight))
        return replace(self, loc=loc, scale=scale, weight=weight)

    def quantile(self, q: Tensor) -> Tensor:
        """The z that has the weight `q` below it."""
        total = self.weight.sum(2, keepdim=True).mean(0).clamp(min=1e-300)
        q, whole = (q / total).clamp(1e-15, 1 - 1e-15), replace(self, weight=self.weight / total)
        each = self.at(torch.special.ndtri(q))  # theirs bracket the mixture's
        guess = (whole.weight * each).sum(2, keepdim=True).mean(0)
        return pooling.newton(
            whole, q, guess, each.amin((0, 2))[:, None], each.amax((0, 2))[:, None]
        )

    def single(self) -> Self:
        """A copy in single precision."""
        return type(self)(*(t.float() for t in (self.loc, self.scale, self.weight, self.tail)))

    def _twice_below(self, z: Tensor) -> Tensor:
        return self.weight * (self.deviate(z) * -math.sqrt(0.5)).erfc()

    @cached_property
    def _squeeze(self) -> Tensor:
        return self.tail / self.scale


@dataclass(frozen=True)
class Mixed(Numeric):
    """One target: an atom of `support`, or else the value of it nearest to a transformed component.

    `masses` ``(S, N, A)`` and the components' weights sum to 1. The result is multiplied by
    `multiplier` ``(N, 1)``. Until it is `exposed`, it is that at the `reference` exposure.
    `saturation` is as for `thinning`.
    """

    components: Components
    masses: Tensor
    transform: Transform
    support: Support
    saturation: float | None = None
    reference: float = 1.0
    multiplier: Tensor | float = 1.0

    @property
    def mean(self) -> Tensor:
        return self._moments[0] * self.multiplier

    @property
    def variance(self) -> Tensor:
        return self._moments[1] * self.multiplier**2

    @property
    def is_nonnegative(self) -> bool:
        return self.support.low >= 0

    def exposed(self, exposure: Tensor) -> Self:
        exposure = exposure / self.reference
        share = thinning(exposure, self.saturation)
        components = replace(self.components, weight=self.components.weight * share)
        masses = self.masses * share + (1 - share) * (self._atoms == 0)
        return replace(self, components=components, masses=masses, multiplier=exposure / share)

    def log_prob(self, y: Tensor) -> Tensor:
        """The log probability of a value on a grid, of an atom or of a bound; else the density."""
        multiplier = torch.ones_like(y) * self.multiplier
        rows = encode(divided(y, self.multiplier)[:, 0], self.transform, self.support)
        rows[:, LOG_WIDTH] -= multiplier[:, 0].log()
        return self.encoded_log_prob(rows)[..., None]

    def encoded_log_prob(self, rows: Tensor) -> Tensor:
        """The log probability ``(S, N)`` of rows from `encode`."""
        low, high, log_width, constant, otherwise = rows[:, :ATOMS, None].unbind(1)
        tiny = torch.finfo(rows.dtype).tiny
        parts = self.components.weight.clamp(min=tiny).log() + self.components.log_mass(
            low, high, log_width
        )
        exact = (self.masses * rows[:, ATOMS:]).sum(2, keepdim=True) + otherwise
        exact = exact.clamp(min=tiny).log().masked_fill(exact == 0, -math.inf)
        return torch.cat([parts, exact], 2).logsumexp(2) + constant[:, 0]

    def pooled_cdf(self, y: Tensor) -> Tensor:
        return self._up_to(divided(y, self.multiplier), self.components)

    def quantile(self, q: float) -> Tensor:
        masses, level = self.masses.mean(0), self.masses.new_ones(self.masses.shape[1], 1) * q
        found, left = torch.full_like(level, math.nan), level.clone()
        for a, atom in enumerate(self._atoms):
            below = self.components.pooled_cdf(self.transform.inward(atom)) + masses[:, :a].sum(
                1, keepdim=True
            )
            passed = level > below + masses[:, a, None]
            found = found.where(passed | (level <= below), atom)
            left = left - passed * masses[:, a, None]
        if torch.compiler.is_exporting():
            z = self.components.quantile(left)
            found = self.support.nearest(self.transform.outward(z)).where(found.isnan(), found)
        elif len(rest := found.isnan().nonzero()[:, 0]):
            z = self.components.rows(rest).quantile(left[rest])
            found[rest] = self.support.nearest(self.transform.outward(z))
        return found * self.multiplier

    def crps(self, y: Tensor) -> Tensor:
        """On points that follow each component of some of the draws."""
        parts, support, y = self.components, self.support, divided(y, self.multiplier)
        count = 128 // (1 + parts.loc.shape[2])
        deviates = torch.linspace(-2.1, 2.1, count).to(y).sinh()[:, None, None] * 1.3
        draws = torch.arange(count, device=y.device) * 37 % len(parts.loc)
        some = Components(*(t[draws] for t in (parts.loc, parts.scale, parts.weight, parts.tail)))
        points = support.nearest(self.transform.outward(some.at(deviates))).movedim(2, 1)
        marks = [
            value for value in (*support.atoms, support.low, support.high) if math.isfinite(value)
        ]
        marked = y.new_tensor(marks)[:, None, None].expand(-1, *y.shape)
        points = torch.cat([points.flatten(0, 1)[..., None], marked, y[None]]).sort(0).values
        quick = parts.single()
        at, before = torch.empty_like(points), torch.empty_like(points)
        for i, point in enumerate(points):
            if i and point.equal(points[i - 1]):
                at[i], before[i] = at[i - 1], before[i - 1]
                continue
            at[i] = before[i] = self._up_to(point, quick)
            if support.step or (point == marked).any():
                just = point - 1e-3 * support.step if support.step else point.nextafter(point - 1)
                before[i] = self._up_to(just, quick)
        return pooling.tabulated_crps(points, at, before, y) * self.multiplier

    def sample(self, n: int, seed: list[int]) -> Tensor:
        rng, parts = np.random.default_rng(seed), self.components
        draws, rows, _ = parts.loc.shape
        draw, row = (
            torch.as_tensor(rng.integers(draws, size=(n, rows))),
            torch.arange(rows, device="cpu"),
        )
        edges = torch.cat([parts.weight, self.masses], 2).cumsum(2)[draw, row, :-1]
        uniform, deviate = (
            torch.as_tensor(v).to(edges)
            for v in (rng.random((n, rows, 1)), rng.normal(size=(n, rows, 1)))
        )
        chosen = (uniform >= edges).sum(2, keepdim=True)
        picked = Components(
            parts.loc[draw, row], parts.scale[draw, row], edges, parts.tail[draw, 0]
        )
        values = self.support.nearest(self.transform.outward(picked.at(deviate)))
        values = torch.cat([values, self._atoms.expand(n, rows, -1)], 2)
        return (values.gather(2, chosen) * self.multiplier).detach()

    @property
    def _atoms(self) -> Tensor:
        return self.masses.new_tensor(self.support.atoms)

    def _up_to(self, y: Tensor, components: Components) -> Tensor:
        z = self.transform.inward(self.support.above(y))
        masses = (self.masses.mean(0) * (self._atoms <= y + 1e-4 * self.support.step)).sum(
            1, keepdim=True
        )
        return (components.pooled_cdf(z.to(components.loc)) + masses).clamp(max=1)

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        """The trapezoid rule in the normal deviate. Within a window, a grid's cells are summed."""
        parts, support, outward = self.components, self.support, self.transform.outward
        centre = support.nearest(outward(self._typical(parts.loc))).detach()
        window = self._window(centre)
        first, second = torch.zeros_like(parts.loc), torch.zeros_like(parts.loc)
        for deviate, weight in zip(DEVIATES.tolist(), WEIGHTS.tolist(), strict=True):
            gap = outward(parts.at(deviate)).clamp(support.low, support.high) - centre
            first, second = first.add(gap, alpha=weight), second.addcmul(gap, gap, value=weight)
            if window is not None:
                gap = gap.clamp(*window)
                first, second = (
                    first.sub(gap, alpha=weight),
                    second.addcmul(gap, gap, value=-weight),
                )
        gaps, total = self._atoms - centre, parts.weight.sum(2, keepdim=True)
        first, second = (
            (parts.weight * own).sum(2, keepdim=True) + (self.masses * gaps**k).sum(2, keepdim=True)
            for k, own in ((1, first), (2, second))
        )
        if window is not None:
            gap, end = window
            first, second = first + total * gap, second + total * gap.square()
            for _ in range(WINDOW):
                inside = gap < end - support.step / 2
                if not (torch.compiler.is_exporting() or inside.any()):
                    break
                edge = self.transform.inward(centre + gap + support.step / 2)
                beyond = (total - parts.cdf(edge)) * (inside * support.step)
                first, second = first + beyond, second + beyond * (2 * gap + support.step)
                gap = gap + support.step
        return centre + first, (second - first.square()).clamp(min=1e-300)

    def _typical(self, values: Tensor) -> Tensor:
        """The mean ``(N, 1)`` of the components' `values`."""
        weight = self.components.weight + 1e-30
        return ((weight * values).sum((0, 2)) / weight.sum((0, 2)))[:, None]

    def _window(self, centre: Tensor) -> tuple[Tensor, Tensor] | None:
        """The first and last cell to sum, less `centre`; both 0 where rounding hardly counts."""
        parts, support = self.components, self.support
        if not support.step:
            return None
        low, high = (self.transform.outward(parts.loc + side * parts.scale) for side in (-1, 1))
        narrow = self._typical(high - low) < 2 * WINDOW * support.step
        start = (centre - WINDOW // 2 * support.step).clamp(min=support.low)
        end = (start + WINDOW * support.step).clamp(max=support.high)
        if not (torch.compiler.is_exporting() or narrow.any()):
            return None
        return (start - centre) * narrow, (end - centre) * narrow


def thinning(exposure: Tensor, saturation: float | None) -> Tensor:
    """The chance that a target is not zero, as a share of that at an exposure of 1 or more.

    It follows the chance of an event at the rate `saturation`, or is always 1 if that is `None`.
    """
    if saturation is None:
        return torch.ones_like(exposure)
    return (-saturation * exposure.clamp(max=1)).expm1() / math.expm1(-saturation)


def divided(y: Tensor, multiplier: Tensor | float) -> Tensor:
    """``y / multiplier`` to twelve digits, so that an atom stays one number."""
    if not isinstance(multiplier, Tensor):
        return y / multiplier
    mantissa, exponent = (y / multiplier).frexp()
    return (mantissa * 2**40).round().ldexp(exponent.double() - 40)
