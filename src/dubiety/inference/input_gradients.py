"""A stack of draws' outputs, which autograd can differentiate with respect to the inputs."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dubiety import data
from dubiety.data import Inputs
from dubiety.network import Network
from dubiety.network.reference import along


def forward(network: Network, weights: Tensor, x: Inputs) -> Tensor:
    """As `Network.forward`, but with a gradient if some of `x` requires one."""
    if torch.is_grad_enabled() and any(part.requires_grad for part in data.parts(x)):
        return _Forward.apply(network, weights, x, *data.parts(x))
    return network.forward(weights, x)


class _Forward(torch.autograd.Function):
    """Goes forwards by the quickest path, and backwards by running each draw again.

    So memory does not grow with the draws.
    """

    @staticmethod
    def forward(ctx: Any, network: Network, weights: Tensor, x: Inputs, *_: Tensor) -> Tensor:
        ctx.call = network, weights, x
        return network.forward(weights, data.each(torch.detach, x)).clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        network, weights, x = ctx.call
        reference = network.reference
        leaves = data.each(lambda part: part.detach().requires_grad_(part.requires_grad), x)
        wanted = [part for part in data.parts(leaves) if part.requires_grad]
        for draw, direction in enumerate(gradient):
            with reference.holding(network.layout, weights[draw], draw), torch.enable_grad():
                outputs = reference.call(leaves).reshape(direction.shape)
                along(outputs, direction).backward(inputs=wanted)
        return None, None, None, *(part.grad for part in data.parts(leaves))
