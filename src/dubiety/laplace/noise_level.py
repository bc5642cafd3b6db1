"""The noise level that maximises the evidence."""

import math
from functools import cached_property

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from dubiety.model.distributions.observation import LocationScale
from dubiety.model.likelihoods import Continuous, Likelihood

# The least shift in the log noise level, from its mode; it stops a perfect fit at finite noise.
_LOWEST = -1.0


def is_plain(likelihood: Likelihood) -> bool:
    """Whether any noise is normal and constant, so that its level just scales the curvature."""
    if not isinstance(likelihood, Continuous):
        return True
    return likelihood.fixed_df == math.inf and not likelihood.varies


class NoiseLevel:
    """A likelihood's hyperparameters, given the outputs `f` ``(1, N, O)`` and targets `y`.

    They go to their mode. Training residuals understate the noise, so the evidence then moves
    every log noise level by one shift ``t``, which multiplies the curvature by ``exp(-2 t)``.
    Each row counts `weight` times.
    """

    def __init__(self, likelihood: Likelihood, f: Tensor, y: Tensor, weight: float) -> None:
        self._likelihood, self._f, self._y, self._weight = likelihood, f, y, weight
        self._mode = likelihood.start(f, y)
        self._levels = torch.zeros_like(self._mode)
        if isinstance(likelihood, Continuous):
            self._levels[:, : self._mode.shape[1] - likelihood.learns_tails] = 1
            if is_plain(likelihood) and likelihood.noise_prior is None:
                return  # the start is the mode
        start = self._mode[0].double().numpy(force=True)
        bounds = [(value - 12, value + 12) for value in start]
        found = optimize.minimize(self._loss, start, jac=True, method="L-BFGS-B", bounds=bounds)
        self._mode = self._mode.new_tensor(found.x)[None]

    def at(self, shift: float) -> Tensor:
        """The hyperparameters ``(H,)``."""
        return (self._mode + shift * self._levels)[0]

    def shift_to(self, h: Tensor) -> float:
        """The shift that keeps the levels of `h` on average, unless they are below the mode."""
        return max(
            0.0, float(((h - self._mode) * self._levels).sum() / self._levels.sum().clamp(1))
        )

    def log_likelihood(self, h: Tensor) -> float:
        blocks = zip(self._f.split(256, 1), self._y.split(256), strict=True)
        given = self._likelihood.given
        total = sum(given(f.double(), h[None].double()).log_prob(y).sum() for f, y in blocks)
        return self._weight * float(total)

    def improved(self, shift: float, gamma: float, rank: int) -> float:
        """A better shift; for normal noise it tends to ``variance = RSS / (N - gamma)``.

        `gamma`, the effective number of parameters at `shift`, is at most `rank`. It is taken to
        fall with the noise as fast as that allows, and the step is at most 1, so that it does not
        overshoot.
        """
        if not self._levels.any():
            return 0.0

        def slope(t: float) -> float:
            shrunk = gamma * math.exp(2 * (shift - t))
            return self._slope(t) + shrunk / (max(0, 1 - gamma / rank) + shrunk / rank)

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
        return self._weight * (self._squares * math.exp(-2 * shift) - self._y.numel()) + prior

    @cached_property
    def _squares(self) -> float:
        """The sum of squared residuals, in units of the noise at its mode."""
        family = self._likelihood.given(self._f, self._mode)
        assert isinstance(family, LocationScale)
        return float((self._y - family.loc).div_(family.scale).square_().sum())

    def _gradient(self, h: Tensor) -> Tensor:
        likelihood = self._likelihood
        return self._weight * likelihood.gradient(self._f, self._y, h)[
            1
        ] + likelihood.prior_gradient(h)

    def _loss(self, values: np.ndarray) -> tuple[float, np.ndarray]:
        h, count = self._mode.new_tensor(values)[None], self._weight * self._y.numel()
        value = self.log_likelihood(h[0]) + float(self._likelihood.log_prior(h))
        return -value / count, -self._gradient(h)[0].double().numpy(force=True) / count
