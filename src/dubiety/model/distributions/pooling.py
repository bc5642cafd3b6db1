"""Quantiles and scores of a mixture over draws, from its distribution function.

Values are ``(N, O)``, for one block of rows.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, Self

import torch
from torch import Tensor

# An exported graph cannot look at its values, so it halves a bracket so many times.
_HALVINGS = 16


class Smooth(Protocol):
    """A mixture that has a density."""

    def pooled_cdf(self, y: Tensor) -> Tensor: ...

    def pooled_density(self, y: Tensor) -> Tensor: ...

    def rows(self, index: Tensor) -> Self: ...


def bracket(mean: Tensor, std: Tensor, q: float | Tensor) -> tuple[Tensor, Tensor]:
    """Cantelli's inequality brackets the quantile of any distribution."""
    odds = (q / (1 - q)) ** 0.5
    return mean - std / odds, mean + std * odds


def bisect(cdf: Callable[[Tensor], Tensor], q: float, low: Tensor, high: Tensor) -> Tensor:
    """The least whole number, above `low` and at most `high`, at which `cdf` reaches `q`."""
    exporting = torch.compiler.is_exporting()
    for _ in range(_HALVINGS if exporting else math.ceil(math.log2((high - low).max())) + 1):
        middle = ((low + high) / 2).ceil()
        reached = cdf(middle) >= q
        low, high = low.where(reached, middle), middle.where(reached, high)
    return high


def halved(cdf: Callable[[Tensor], Tensor], q: float | Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The quantile, by a fixed number of bisections and then a secant."""
    width, below, above = high - low, torch.zeros_like(low), torch.ones_like(low)
    for _ in range(_HALVINGS - 2):
        width = width / 2
        middle = low + width
        short = (found := cdf(middle)) < q
        low = middle.where(short, low)
        below, above = found.where(short, below), above.where(short, found)
    return low + width * (q - below) / (above - below)


def newton(mixture: Smooth, level: float | Tensor, y: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The quantile, by Newton's method on the logit of the distribution function, in a bracket."""
    if torch.compiler.is_exporting():
        return halved(mixture.pooled_cdf, level, low, high)
    y, q = y.clamp(low, high), torch.as_tensor(level, dtype=y.dtype, device=y.device).expand_as(y)
    result, rows = y.clone(), torch.arange(len(y), device=y.device)
    settled, last = torch.zeros_like(y, dtype=torch.bool), torch.full_like(y, math.inf)
    for _ in range(200):
        below, density = mixture.pooled_cdf(y), mixture.pooled_density(y)
        low, high = y.where(below < q, low), high.where(below < q, y)
        miss = below.logit() - q.logit()
        proposal = y - miss * below * (1 - below) / density
        helps = (proposal >= low) & (proposal <= high) & (miss.abs() < 0.9 * last)
        moved = proposal.where(helps, (low + high) / 2).where(~settled, y)
        # The error after a Newton step is about the square of the miss before it.
        settled |= (helps & (miss.abs() < 1e-4)) | (moved == y)
        result[rows], y, last = moved, moved, miss.abs().where(helps, math.inf)
        left = (~settled.all(1)).nonzero()[:, 0]
        if not len(left):
            break
        if len(left) < len(y):
            mixture = mixture.rows(left)
            rows, q, y, low, high, settled, last = (
                t[left] for t in (rows, q, y, low, high, settled, last)
            )
    return result


def spread(cdf: Callable[[Tensor], Tensor], grid: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """The integral of ``F (1 - F)``, which is half of ``E|Y - Y'|``, on (point, weight) pairs."""
    terms = (weight * (below := cdf(point)) * (1 - below) for point, weight in grid)
    return sum(terms, next(terms))


def stretched_grid(quantile: Callable[[float], Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """A trapezoid rule about the quartiles, which sinh carries far into the tails."""
    low, high = quantile(0.25), quantile(0.75)
    centre, half = (low + high) / 2, (high - low) / 2
    steps = (k / 10 for k in range(-80, 81))
    return ((centre + half * math.sinh(t), half * math.cosh(t) / 10) for t in steps)


def count_grid(quantile: Callable[[float], Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs of counts, as (middle, length): single ones near the median, longer further out."""
    median = quantile(0.5)
    above, below = quantile(1 - 1e-7) - median + 1, median - quantile(1e-7)
    for start, sign, reach in ((median, 1, above), (median - 1, -1, below)):
        edge = torch.zeros_like(median)
        for k in range(1, 129):
            following = ((reach + 1) ** (k / 128)).floor().maximum(edge + 1)
            yield start + sign * ((edge + following - 1) / 2).floor(), following - edge
            if ((edge := following) > reach).all():
                break


def tabulated_crps(points: Tensor, at: Tensor, before: Tensor, y: Tensor) -> Tensor:
    """The integral of ``(F(t) - [y <= t])**2``, where F is straight between sorted `points`.

    They are ``(G, N, O)``, and include `y`. F is `at` each of them, and `before` just to its left.
    """
    reached = (points[:-1] >= y).to(at)
    left, right = at[:-1] - reached, before[1:] - reached
    return (points.diff(dim=0) * (left.square() + left * right + right.square()) / 3).sum(0)
