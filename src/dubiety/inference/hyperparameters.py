"""The one solver for a likelihood's hyperparameters, such as the noise, given the outputs."""

import numpy as np
from scipy import optimize
from torch import Tensor

from dubiety.model.likelihoods import Likelihood

# The most by which one moves from its start, so that a perfect fit ends at finite noise.
_REACH = 12.0


def fitted_hyperparameters(
    likelihood: Likelihood,
    f: Tensor,
    y: Tensor,
    weight: Tensor | None = None,
    *,
    factor: float = 1.0,
    start: Tensor | None = None,
) -> Tensor:
    """The mode ``(1, H)`` of ``factor * log p(y | f, h) + log p(h)``, for outputs ``(S, N, O)``.

    Targets `y` are encoded, and rows may have a `weight`. Several draws' terms are averaged.
    """
    h = likelihood.start(f, y).mean(0, keepdim=True) if start is None else start
    if not h.numel():
        return h
    count = factor * y.numel()

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        at = h.new_tensor(values)[None]
        fit, _, slope = likelihood.value_and_gradient(f, y, at.repeat(len(f), 1), weight)
        value = factor * fit.mean() + likelihood.log_prior(at)[0]
        gradient = factor * slope.mean(0) + likelihood.prior_gradient(at)[0]
        return -float(value) / count, -gradient.double().numpy(force=True) / count

    first = h[0].double().numpy(force=True)
    bounds = [(value - _REACH, value + _REACH) for value in first]
    found = optimize.minimize(loss, first, jac=True, method="L-BFGS-B", bounds=bounds)
    return h.new_tensor(found.x)[None]
