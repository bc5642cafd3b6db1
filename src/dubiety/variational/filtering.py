"""Assumed-density filtering for probabilistic backpropagation (Hernández-Lobato and Adams 2015).

A Gamma is held as ``(shape, rate)``. A shape of infinity stands for a known precision, whose
inverse is then in the rate's place.
"""

import math
from typing import Any

import numba
import numpy as np

from dubiety.network.compiled import moments
from dubiety.network.compiled.moments import backward, forward
from dubiety.runtime.jit import cached


@cached(error_model="numpy")
def expected_variance(gamma: Any) -> float:
    """The mean of the inverse of a precision."""
    return float(gamma[1] if gamma[0] == np.inf else gamma[1] / (gamma[0] - 1))


@numba.njit(error_model="numpy")
def _matched(shape: float, rate: float, squared: float, variance: float) -> tuple[float, float]:
    """The Gamma with the moments of ``Gamma(p) N(error | 0, variance + 1 / p)``.

    `squared` is the error's square. As in the paper, each Student's t that arises is replaced by
    the normal of equal variance.
    """
    v0, v1, v2 = (
        variance + rate / (shape - 1),
        variance + rate / shape,
        variance + rate / (shape + 1),
    )
    # Logs of ratios of normalisers, from exact differences, since shapes reach the millions.
    d1, d2 = rate / (shape * (shape - 1)), rate / (shape * (shape + 1))
    first = 0.5 * (math.log1p(d1 / v1) - squared * d1 / (v0 * v1))
    second = 0.5 * (math.log1p(d2 / v2) - squared * d2 / (v1 * v2))
    matched = 1 / math.expm1(second - first + math.log1p(1 / shape))
    new_rate = matched * rate / shape * math.exp(-first)
    return (matched, new_rate) if 1 < matched < np.inf and 0 < new_rate < np.inf else (shape, rate)


@cached(calls=[moments], error_model="numpy")
def absorb(
    table: Any, weights: Any, tape: Any, x: Any, y: Any, order: Any, noise: Any, units: Any
) -> None:
    """Take in the rows in `order`.

    Output ``t`` has noise variance ``units[t]`` over a precision. `noise` has a Gamma for each
    output's precision, or one for them all.
    """
    total = np.zeros_like(weights)
    means, variances, by_means, by_variances = weights[0], weights[1], total[0], total[1]
    for n in order:
        forward(table, weights, x[n], tape)
        for t in range(len(units)):
            gamma, error, doubt = (
                noise[t % len(noise)],
                y[n, t] - tape[-1, 0, t],
                tape[-1, 1, t],
            )
            spread = doubt + units[t] * expected_variance(gamma)
            tape[-1, 6, t] = error / spread
            tape[-1, 7, t] = 0.5 * (error * error / spread - 1) / spread
            if gamma[0] < np.inf:
                gamma[0], gamma[1] = _matched(
                    gamma[0], gamma[1], error * error / units[t], doubt / units[t]
                )
        backward(table, weights, tape, total)
        for i in range(len(means)):
            v, slope = variances[i], by_means[i]
            narrowed = v - v * v * (slope * slope - 2 * by_variances[i])
            valid = narrowed > 1e-100  # the paper undoes any other update
            means[i] += v * slope if valid else 0.0
            variances[i] = narrowed if valid else v
            by_means[i] = by_variances[i] = 0


def forget(
    weights: np.ndarray, sites: np.ndarray, noise: np.ndarray, prior_shape: float, kept: float
) -> None:
    """Raise all that the rows have added to the power `kept`. A Gamma keeps its mean.

    `sites` are the prior's, as in `refine_prior`.
    """
    means, variances = weights
    precisions = kept / variances + (1 - kept) * sites[:, 0]
    means[:] = (kept * means / variances + (1 - kept) * sites[:, 1]) / precisions
    variances[:] = 1 / precisions
    learned = noise[:, 0] < np.inf
    noise[learned] *= kept + (1 - kept) * prior_shape / noise[learned, :1]


@cached(error_model="numpy")
def refine_prior(weights: Any, sites: Any, gamma: Any, units: Any) -> None:
    """One sweep of expectation propagation over the prior's factors.

    Weight ``i`` has prior variance ``units[i]`` over the precision `gamma`. Its row of `sites` is
    what its factor adds to the weight's precision and precision times mean, and to the Gamma.
    The factor's mean, which is zero or a trained weight, stays as its precision changes.
    """
    for i in range(len(sites)):
        precision = 1 / weights[1, i] - sites[i, 0]
        shift = weights[0, i] / weights[1, i] - sites[i, 1]
        shape, rate = gamma[0] - sites[i, 2], gamma[1] - sites[i, 3]
        if precision * units[i] > 1e-6 and shape > 1 and rate > 0:
            centre = sites[i, 1] / sites[i, 0]
            sites[i, 0] = (shape - 1) / (rate * units[i])
            sites[i, 1] = centre * sites[i, 0]
            weights[1, i] = 1 / (precision + sites[i, 0])
            weights[0, i] = (shift + sites[i, 1]) * weights[1, i]
            mean = shift / precision
            gamma[0], gamma[1] = _matched(
                shape, rate, mean**2 / units[i], 1 / (precision * units[i])
            )
            sites[i, 2], sites[i, 3] = gamma[0] - shape, gamma[1] - rate
