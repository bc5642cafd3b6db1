"""Setting a kernel's variances, and the noise, by the evidence."""

from collections.abc import Callable

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from dubiety.processes import regression
from dubiety.processes.kernel import LayerVariances, NNGPKernel
from dubiety.runtime.progress import Advance

# The noise variances ``(G,)`` and the log prior that hyperparameters ``(H,)`` stand for.
NoiseModel = Callable[[Tensor], tuple[Tensor, Tensor]]

# Log variances have a normal prior this wide about their starting values, which settles the
# directions that the evidence leaves flat.
_PRIOR_STD = 3.0
_BOUND = 12.0


def maximise(
    kernel: NNGPKernel,
    noise: NoiseModel,
    h: Tensor,
    x: Tensor,
    y: Tensor,
    *,
    free: str,
    iterations: int,
    advance: Advance,
) -> tuple[NNGPKernel, Tensor]:
    """The kernel and noise hyperparameters, found by L-BFGS from those given.

    `free` says which variances move: ``"none"``, those of ``"layers"``, or also of ``"inputs"``.
    """
    v = kernel.variances
    sizes = [len(v.inputs) if free == "inputs" else 1, len(v.weights), len(v.biases)]
    moving = 0 if free == "none" else sum(sizes)

    def at(shift: Tensor) -> tuple[NNGPKernel, Tensor]:
        if not moving:
            return kernel, h + shift
        inputs, weights, biases = shift[:moving].exp().split(sizes)
        moved = LayerVariances(v.inputs * inputs, v.weights * weights, v.biases * biases)
        return NNGPKernel(kernel.layers, moved), h + shift[moving:]

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            shift = x.new_tensor(vector).requires_grad_()
            trial, levels = at(shift)
            variance, log_prior = noise(levels)
            log_prior = log_prior - 0.5 * (shift[:moving] / _PRIOR_STD).square().sum()
            total = -(log_evidence(trial(x, x), variance, y) + log_prior) / y.numel() ** 0.5
            gradient = torch.autograd.grad(total, shift)[0]
        advance(1)
        return total.item(), gradient.numpy(force=True)

    if not (count := moving + len(h)):
        return kernel, h
    options = {"maxfun": iterations, "maxiter": iterations, "ftol": 1e-5, "maxcor": 30}
    bounds = [(-_BOUND, _BOUND)] * count
    found = optimize.minimize(
        loss, np.zeros(count), method="L-BFGS-B", jac=True, bounds=bounds, options=options
    )
    return at(x.new_tensor(found.x))


def log_evidence(covariance: Tensor, noise: Tensor, y: Tensor) -> Tensor:
    """``log p(y)``. Its gradient is attached in closed form, at a third of autograd's cost."""
    with torch.no_grad():
        factor = regression.cholesky(covariance, noise)
        weights = torch.cholesky_solve(y, factor)
        value = regression.log_density(factor, y, weights)
        slope = torch.cholesky_inverse(factor).baddbmm_(
            weights, weights.mT, beta=-y.shape[2] / 2, alpha=0.5
        )
    linear = (slope.sum(0) * covariance).sum() + slope.diagonal(dim1=1, dim2=2).sum(1) @ noise
    return value + (linear - linear.detach())
