"""The mode of a small model, in NumPy: torch and SciPy would cost more than the likelihood does."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dubiety.model.likelihoods import Likelihood

# From outputs ``(1, O, N)`` and hyperparameters ``(1, H)`` in float32, to the log-likelihood, the
# log prior less any constant, and the gradients of their sum.
Density = Callable[[np.ndarray, np.ndarray], tuple[float, float, np.ndarray, np.ndarray]]
Loss = Callable[[np.ndarray], tuple[float, np.ndarray]]

_MOST_STEPS, _TOLERANCE, _MOST_HALVINGS = 40, 1e-5, 8


def density(likelihood: Likelihood, y: Tensor, weight: Tensor | None, outputs: int) -> Density:
    """That of encoded targets `y`, by the likelihood's kernel if it has one."""
    y, weight = y.float(), torch.ones(len(y)).float() if weight is None else weight.float()
    kernel, prior = likelihood.kernel(y.shape[1]), likelihood.normal_prior()

    def by_torch(f: np.ndarray, values: np.ndarray) -> tuple[float, float, np.ndarray, np.ndarray]:
        h = torch.from_numpy(values)
        fit, by_f, by_h = likelihood.value_and_gradient(torch.from_numpy(f).mT, y, h, weight)
        by_h = by_h + likelihood.prior_gradient(h)
        return float(fit), float(likelihood.log_prior(h)), by_f.mT.numpy(), by_h.numpy()

    if kernel is None or prior is None:
        return by_torch
    (mode, below, above), (function, settings) = prior.numpy(), kernel
    targets, weights = np.ascontiguousarray(y.numpy().T), weight.contiguous().numpy()
    by_f = np.empty((1, outputs, len(y)), np.float32)

    def compiled(f: np.ndarray, h: np.ndarray) -> tuple[float, float, np.ndarray, np.ndarray]:
        fit, by_h, gaps = np.zeros(1), np.empty_like(h), h[0] - mode
        function(f, targets, h, weights, fit, by_f, by_h, *settings)
        pull = gaps * np.where(gaps < 0, below, above)
        return fit[0], -0.5 * (pull @ gaps), by_f, by_h - pull

    return compiled


def minimised(loss: Loss, x: np.ndarray) -> np.ndarray:
    """By BFGS with backtracking, for a `loss` whose curvature is about 1, and with its gradient."""
    (value, gradient), inverse = loss(x), np.eye(len(x))
    for _ in range(_MOST_STEPS if math.isfinite(value) else 0):
        step = inverse @ -gradient
        step /= max(1.0, math.sqrt(step @ step))
        for _ in range(_MOST_HALVINGS):
            reached, slope = loss(x + step)
            if reached <= value + 1e-4 * (gradient @ step):
                break
            step *= 0.3
        else:
            break
        change, gain = slope - gradient, value - reached
        x, value, gradient = x + step, reached, slope
        if gain < _TOLERANCE * max(1.0, abs(value)):
            break
        if (curvature := step @ change) > 0:
            moved = inverse @ change
            update = np.outer((1 + change @ moved / curvature) / 2 * step - moved, step / curvature)
            inverse += update + update.T
    return x
