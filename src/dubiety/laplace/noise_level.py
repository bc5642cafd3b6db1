"""The noise level that maximises the evidence."""

import math
from functools import cached_property

import torch
from scipy import optimize
from torch import Tensor

from dubiety.data import Data
from dubiety.inference.hyperparameters import fitted_hyperparameters
from dubiety.laplace.fisher import Fisher, is_location_scale
from dubiety.model.distributions.observation import LocationScale
from dubiety.model.joint import Model
from dubiety.model.likelihoods import Likelihood
from dubiety.model.likelihoods.base import weighted
from dubiety.runtime import budget

# The least shift in the log noise level, from its mode; it stops a perfect fit at finite noise.
_LOWEST = -1.0


def is_plain(likelihood: Likelihood) -> bool:
    """Whether the noise is normal and constant, so that its level just scales the curvature."""
    normal = getattr(likelihood, "fixed_df", None) == math.inf
    return is_location_scale(likelihood) and normal and not likelihood.varies


class NoiseLevel:
    """A likelihood's hyperparameters, given `rows` whose inputs are the network's outputs.

    They go to their mode. Training residuals understate the noise, so the evidence then moves
    every log noise level by one shift ``t``, which multiplies the curvature by
    ``exp(-2 power t)``. Each row stands for `factor` rows.
    """

    def __init__(self, model: Model, rows: Data, factor: float) -> None:
        assert isinstance(rows.x, Tensor)
        self._likelihood = likelihood = model.likelihood
        self._f, self._y, self._weight, self._factor = rows.x[None], rows.y, rows.weight, factor
        self._mode = likelihood.start(self._f, rows.y)
        self._levels = torch.zeros_like(self._mode)
        likelihood.noise_levels(self._levels).fill_(1)
        stated = getattr(likelihood, "noise_prior", None) is not None
        if is_plain(likelihood) and not stated and rows.weight is None:
            return  # the start is the mode
        self._mode = fitted_hyperparameters(
            likelihood, self._f, rows.y, rows.weight, factor=factor, start=self._mode
        )

    @cached_property
    def power(self) -> float:
        """1 where the levels scale all the noise, and less where some remains, as in a count."""
        if is_location_scale(self._likelihood) or not self._levels.any():
            return 1.0
        some = slice(None, None, math.ceil(len(self._y) / 256))
        low, high = (
            Fisher.of(self._likelihood, self._f[0, some], self._y[some], self.at(t)).diagonal.sum(1)
            for t in (0, 0.1)
        )
        return float(((low / high).log().nanmedian() / 0.2).nan_to_num(0).clamp(0, 1))

    def at(self, shift: float) -> Tensor:
        """The hyperparameters ``(H,)``."""
        return (self._mode + shift * self._levels)[0]

    def shift_to(self, h: Tensor) -> float:
        """The shift that keeps the levels of `h` on average, unless they are below the mode."""
        return max(
            0.0, float(((h - self._mode) * self._levels).sum() / self._levels.sum().clamp(1))
        )

    def log_likelihood(self, h: Tensor) -> float:
        total = 0.0
        for rows in budget.spans(len(self._y), 256):
            f, weight = self._f[:, rows], None if self._weight is None else self._weight[rows]
            each = self._likelihood.log_prob(f.double(), self._y[rows].double(), h[None].double())
            total += float(weighted(each, weight).sum())
        return self._factor * total

    def improved(self, shift: float, gamma: float, rank: int) -> float:
        """A better shift; for normal noise it tends to ``variance = RSS / (N - gamma)``.

        `gamma`, the effective number of parameters at `shift`, is at most `rank`. It is taken to
        fall with the noise as fast as that allows, and the step is at most 1, so that it does not
        overshoot.
        """
        if not self._levels.any():
            return 0.0

        def slope(t: float) -> float:
            shrunk = gamma * math.exp(2 * self.power * (shift - t))
            return self._slope(t) + self.power * shrunk / (max(0, 1 - gamma / rank) + shrunk / rank)

        low, high = max(_LOWEST, shift - 1), shift + 1
        if slope(low) <= 0 or slope(high) >= 0:
            return low if slope(low) <= 0 else high
        return float(optimize.brentq(slope, low, high, xtol=1e-5))

    def _slope(self, shift: float) -> float:
        """That of the log joint, along the shift."""
        h = self.at(shift)[None]
        if not is_plain(self._likelihood):
            return float((self._gradient(h) * self._levels).sum())
        prior = float(self._likelihood.prior_gradient(h).sum())
        squares, count = self._squares
        return self._factor * (squares * math.exp(-2 * shift) - count) + prior

    @cached_property
    def _squares(self) -> tuple[float, float]:
        """The sum of squared residuals, in units of the noise at its mode, and their number."""
        family = self._likelihood.given(self._f, self._mode)
        assert isinstance(family, LocationScale)
        squares = weighted((self._y - family.loc).div_(family.scale).square_(), self._weight)
        rows = len(self._y) if self._weight is None else float(self._weight.sum())
        return float(squares.sum()), rows * self._y.shape[1]

    def _gradient(self, h: Tensor) -> Tensor:
        by_h = self._likelihood.gradient(self._f, self._y, h, self._weight)[1]
        return self._factor * by_h + self._likelihood.prior_gradient(h)
