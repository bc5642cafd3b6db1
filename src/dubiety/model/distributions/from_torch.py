"""Any `torch.distributions` object, as the components of a prediction.

Many have no distribution function, so the mixture's is tabulated for each row, from its density.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, transform_to

from dubiety.errors import UndefinedError
from dubiety.model.distributions import pooling
from dubiety.model.distributions.observation import Numeric
from dubiety.runtime import budget, randomness

# The table has this many points to each side of its centre, and mixes at most so many draws.
_HALF, _TABLE_DRAWS = 160, 128
_SWITCH = threading.RLock()


@contextmanager
def unchecked() -> Iterator[None]:
    """Switch off torch's checks of arguments. A sampler recovers from a NaN, and not from these."""
    with _SWITCH:
        before = Distribution._validate_args
        Distribution.set_default_validate_args(False)
        try:
            yield
        finally:
            Distribution.set_default_validate_args(before)


@dataclass(frozen=True)
class FromTorch(Numeric):
    """What `make` gives for outputs `f` ``(S, N, O)``: a distribution of ``S * N`` rows."""

    make: Callable[[Tensor], Distribution]
    f: Tensor

    @property
    def mean(self) -> Tensor:
        return self._moment("mean")

    @property
    def variance(self) -> Tensor:
        return self._moment("variance")

    @property
    def is_nonnegative(self) -> bool:
        lowest = getattr(self._support, "lower_bound", None)
        return lowest is not None and bool((torch.as_tensor(lowest) >= 0).all())

    def unchecked_log_prob(self, y: Tensor) -> Tensor:
        """`log_prob`, for targets within the support."""
        with unchecked():
            return self._by_draw(self._made.log_prob(self._stacked(y)))

    def log_prob(self, y: Tensor) -> Tensor:
        inside = self._by_draw(self._made.support.check(self._stacked(y)))
        return self.unchecked_log_prob(y).where(inside, -math.inf)

    def sample(self, n: int, seed: list[int]) -> Tensor:
        rng, (draws, rows, _) = np.random.default_rng(seed), self.f.shape
        chosen = torch.as_tensor(rng.integers(draws, size=(n, rows)), device=self.device)
        f = self.f.detach()[chosen, torch.arange(rows, device=self.device)]
        with unchecked(), randomness.global_seed(int(rng.integers(2**62)), self.device):
            return self.make(f).sample().reshape(n, rows, -1).to(f.dtype)

    def pooled_cdf(self, y: Tensor) -> Tensor:
        points, at, _ = self._table
        passed = (points <= y).sum(0, keepdim=True)
        left, right = (passed - 1).clamp(min=0), passed.clamp(max=len(points) - 1)
        start, stop = points.gather(0, left), points.gather(0, right)
        y = y.floor() if self._is_discrete else y
        share = ((y - start) / (stop - start)).nan_to_num(0, 0, 0).clamp(0, 1)
        return (at.gather(0, left).lerp(at.gather(0, right), share) * (passed > 0))[0]

    def quantile(self, q: float) -> Tensor:
        points, at, _ = self._table
        right = (at < q).sum(0, keepdim=True).clamp(max=len(points) - 1)
        left = (right - 1).clamp(min=0)
        low, high = at.gather(0, left), at.gather(0, right)
        share = ((q - low) / (high - low)).nan_to_num(1, 1, 1).clamp(0, 1)
        found = points.gather(0, left).lerp(points.gather(0, right), share)[0]
        return found.ceil() if self._is_discrete else found

    def crps(self, y: Tensor) -> Tensor:
        points, at, before = self._table
        reached, missed = self.pooled_cdf(y), self.pooled_cdf(y.nextafter(y - 1))
        points, order = torch.cat([points, y[None]]).sort(dim=0, stable=True)
        at, before = (
            torch.cat([v, own[None]]).gather(0, order)
            for v, own in ((at, reached), (before, missed))
        )
        return pooling.tabulated_crps(points, at, before, y)

    @cached_property
    def _made(self) -> Any:
        made = self.make(self.f)
        while isinstance(made, Independent):
            made = made.base_dist
        return made

    @property
    def _support(self) -> Any:
        """That of one number. A mixture's is that of its components."""
        return getattr(self._made.support, "base_constraint", self._made.support)

    @property
    def _is_discrete(self) -> bool:
        return bool(self._made.support.is_discrete)

    @cached_property
    def _table(self) -> tuple[Tensor, Tensor, Tensor]:
        """Sorted points ``(G, N, O)``, and the distribution function at each and just before."""
        if self._made.event_shape:
            raise UndefinedError(
                f"A {type(self._made).__name__} joins its targets, so it has no quantiles for "
                "each. Use sample."
            )
        order = torch.randperm(len(self.f), generator=randomness.seeded(0))[:_TABLE_DRAWS]
        some = FromTorch(self.make, self.f.detach()[order])
        steps = torch.arange(-_HALF, _HALF + 1).to(self.f)[:, None, None]
        return some._summed(steps) if self._is_discrete else some._integrated(steps)

    def _summed(self, steps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Runs of whole numbers, each scored at its middle. Most are one long."""
        centre, spread = self._extent(lambda y: y)
        stretched = spread * (steps * (4.5 / _HALF)).sinh()
        points = centre.round() + stretched.abs().maximum(steps.abs()).round() * steps.sign()
        lowest = getattr(self._support, "lower_bound", -math.inf)
        points = points.clamp(min=float(torch.as_tensor(lowest).min()) - 1)
        lengths = points.diff(dim=0, prepend=points[:1] - 1)
        middles = points - (lengths - 1).clamp(min=0) / 2
        low = self._densities(middles.floor())
        high = low
        if (lengths > 1).any():
            high = self._densities(middles.ceil())
        each = (low + high) / 2
        total = (each * lengths).cumsum(0)
        # Within a run the steps are smoothed, and after a single number there is just its own.
        before = total - each * (lengths > 0) / lengths.clamp(min=1)
        return points, total / total[-1], before / total[-1]

    def _integrated(self, steps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The trapezoid rule, on a scale that has no bounds, if the support's are constant."""
        support = self._support
        fixed = not any(isinstance(value, Tensor) for value in vars(support).values())
        outward = transform_to(support if fixed else torch.distributions.constraints.real)
        centre, spread = self._extent(outward.inv)
        t = steps / _HALF
        free = centre + spread * (3 * t + 6 * t**3).sinh()
        points = outward(free)
        slopes = outward.log_abs_det_jacobian(free, points).exp()
        density = self._densities(points) * slopes
        density = density.nan_to_num(0, 0)
        total = torch.cat([0 * density[:1], torch.cumulative_trapezoid(density, free, dim=0)])
        if ((total[-1] - 1).abs() > 0.05).any():
            raise UndefinedError(
                f"The density of this {type(self._made).__name__} does not sum to 1 along a line, "
                "or has spikes too narrow to tabulate, so it has no quantiles. Use sample."
            )
        # Beyond the last of the mass, points may overflow.
        inside = (total > 0).roll(-1, 0) & (total < total[-1]).roll(1, 0)
        points = points.clamp(
            points.where(inside, math.inf).amin(0), points.where(inside, -math.inf).amax(0)
        )
        return points, total / total[-1], total / total[-1]

    def _densities(self, points: Tensor) -> Tensor:
        """`pooled_density` at `points` ``(G, N, O)``, with the terms that they share found once."""
        draws, (_, rows, targets) = len(self.f), points.shape
        size, found = max(1, budget.BLOCK_BYTES // (8 * len(points) * draws * targets)), []
        for span in budget.spans(rows, size):
            with unchecked():
                made = FromTorch(self.make, self.f[:, span])._made
                y = points[:, None, span].expand(-1, draws, -1, -1)
                values = y.reshape(len(points), *made.batch_shape)
                each = made.log_prob(values).exp().where(made.support.check(values), 0)
            found.append(each.view(y.shape).mean(1))
        return torch.cat(found, 1)

    def _extent(self, inward: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """The mixture's rough centre and spread, from draws: its moments need not exist."""
        drawn = inward(self.sample(128, [0]))
        low, centre, high = drawn.quantile(drawn.new_tensor([0.15, 0.5, 0.85]), dim=0)
        return centre, (high - low) / 2

    def _moment(self, name: str) -> Tensor:
        try:
            with unchecked():
                return self._by_draw(getattr(self._made, name))
        except NotImplementedError:
            # From draws, for a transformed distribution.
            return getattr(self._simulated, "mean" if name == "mean" else "var")(0)

    @cached_property
    def _simulated(self) -> Tensor:
        count = max(64, 20_000 // len(self.f))
        with unchecked(), randomness.global_seed(0, self.device):
            return self._made.sample((count,)).reshape(count, *self.f.shape[:2], -1)

    def _stacked(self, y: Tensor) -> Tensor:
        made = self._made
        return (
            y.to(self.f).expand(len(self.f), *y.shape).reshape(made.batch_shape + made.event_shape)
        )

    def _by_draw(self, values: Tensor) -> Tensor:
        return values.reshape(*self.f.shape[:2], -1)
