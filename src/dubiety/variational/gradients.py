"""Estimates of how the expected log-likelihood changes with a factorised normal's parameters.

Each takes a model without a weight prior, and gives the gradients with respect to the states'
means and log scales.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.errors import InputError
from dubiety.model.joint import Model
from dubiety.network.compiled.moments import Moments
from dubiety.network.local_reparameterisation import Local
from dubiety.runtime.fast_normals import NormalPool
from dubiety.variational.objectives import Signed, Tempered, is_normal


class Estimator(Protocol):
    def __call__(
        self, model: Model, mean: Tensor, scale: Tensor, batch: Data
    ) -> tuple[Tensor, Tensor]: ...


def pathwise(gradient: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Both gradients, from `gradient` ``(S, P)`` at ``mean + offsets``. Overwrites `offsets`."""
    if len(gradient) == 1:
        return gradient[0], offsets[0].mul_(gradient[0])
    return gradient.mean(0), offsets.mul_(gradient).mean(0)


@dataclass(frozen=True)
class Sampled:
    """Reparameterised draws of all the weights (Blundell et al. 2015)."""

    draws: int
    noise: NormalPool

    def __call__(
        self, model: Model, mean: Tensor, scale: Tensor, batch: Data
    ) -> tuple[Tensor, Tensor]:
        offsets = scale * self.noise.mirrored(self.draws, len(mean))
        return pathwise(model.gradient(mean + offsets, batch), offsets)

    def __str__(self) -> str:
        return f"{self.draws} {'draw' if self.draws == 1 else 'draws'} of the weights a step"


class Graves(Sampled):
    """Graves (2011): the curvature that sets each variance is the sum of squared row gradients.

    That is right where the model explains the data, and biased elsewhere.
    """

    def __call__(
        self, model: Model, mean: Tensor, scale: Tensor, batch: Data
    ) -> tuple[Tensor, Tensor]:
        size, offsets = model.network.size, scale * self.noise.mirrored(self.draws, len(mean))
        states = mean + offsets
        by_mean, by_scale = pathwise(model.gradient(states, batch), offsets)
        # With a random sign on each row, the cross terms of the square average to zero.
        signed = model.using(likelihood=Signed(model.likelihood, self.noise)).gradient(
            states, batch
        )
        squares = (signed * scale).square_().mean(0) / model.batch_factor(len(batch))
        assert isinstance(model.likelihood, Tempered)
        by_scale[:size] = -model.likelihood.temperature * squares[:size]
        return by_mean, by_scale

    def __str__(self) -> str:
        return f"Graves's estimator, with {super().__str__()}"


class LocallySampled:
    """Separate weights for each row in linear layers, and one draw of all the others."""

    def __init__(self, model: Model, noise: NormalPool) -> None:
        self._local, self._noise = Local(model.network), noise
        if not self._local.slots:
            raise InputError(
                "estimator='local' needs a Linear layer whose weights meet each row just once, "
                "and this network has none. Use estimator='weights'."
            )

    def __call__(
        self, model: Model, mean: Tensor, scale: Tensor, batch: Data
    ) -> tuple[Tensor, Tensor]:
        model = model.using(network=self._local.network)
        offsets, variance = scale * self._noise(1, len(mean)), scale.square()
        for slot in self._local.slots:
            offsets[:, slot.span] = 0
        with self._local.perturbing(variance, self._noise) as by_variance:
            by_mean, by_scale = pathwise(model.gradient(mean + offsets, batch), offsets)
        factor = 2 * model.batch_factor(len(batch))
        return by_mean, by_scale.addcmul_(by_variance, variance, value=factor)

    def __str__(self) -> str:
        return f"local reparameterisation in {len(self._local.slots)} layers"


class Analytic:
    """No draws at all (Hinton and van Camp 1993), for one hidden layer and normal noise.

    The log-likelihood is then quadratic in outputs whose mean and variance are known exactly.
    """

    def __init__(self, model: Model) -> None:
        self._moments = Moments(model.network, "estimator='analytic'")
        if len(self._moments.table) > 2 or not is_normal(model.likelihood):
            raise InputError(
                "estimator='analytic' needs the gaussian likelihood and at most one hidden layer; "
                f"got {model.likelihood.name} and {len(self._moments.table) - 1}."
            )

    def __call__(
        self, model: Model, mean: Tensor, scale: Tensor, batch: Data
    ) -> tuple[Tensor, Tensor]:
        size = model.network.size
        variance = scale[:size].square()
        weights = self._moments.weights(mean[:size], variance)
        centre, doubt = self._moments.forward(weights, batch.x).to(mean)
        # Points one standard deviation to each side integrate a quadratic exactly.
        signs, spread = mean.new_tensor([[1, 1, -1, -1], [1, -1, 1, -1]]), doubt.add_(1e-24).sqrt_()
        f, offsets = centre + signs[0, :, None, None] * spread, signs[1, :, None] * scale[size:]
        h = mean[size:] + offsets
        by_f, by_h = model.likelihood_gradient(f, h, batch)
        by_h = by_h + model.likelihood.prior_gradient(h)
        by_doubt = (signs[0, :, None, None] * by_f).mean(0) / (2 * spread)
        pulled = self._moments.pull(weights, batch.x, torch.stack([by_f.mean(0), by_doubt]))
        by_mean, by_variance = pulled.to(mean)
        by_level, by_width = pathwise(by_h, offsets)
        return torch.cat([by_mean, by_level]), torch.cat([2 * variance * by_variance, by_width])

    def __str__(self) -> str:
        return "analytic moments"
