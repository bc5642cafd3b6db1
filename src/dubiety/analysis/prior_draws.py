"""What a prior means, as functions."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from dubiety import data
from dubiety.errors import NumericalError, require_count
from dubiety.model import priors
from dubiety.model.priors import Prior, draws
from dubiety.network import Network
from dubiety.runtime import budget, randomness


def sample_prior(
    net: nn.Module, x: Any, prior: str | Prior = "auto", n: int = 20, *, seed: int = 0
) -> Tensor:
    """The outputs ``(n, N, ...)`` of `net` at the rows of `x`, for `n` draws of its weights.

    A seed gives the same functions for any `x`. The automatic prior is meant for standardised
    inputs and targets, so with it give `x`, and read the outputs, in standard deviations.

    >>> net = torch.nn.Sequential(torch.nn.Linear(1, 500), torch.nn.Tanh(), torch.nn.Linear(500, 1))
    >>> x = torch.linspace(-3, 3, 100)[:, None]
    >>> dubiety.sample_prior(net, x, dubiety.priors.Cauchy(), 5).shape
    torch.Size([5, 100, 1])
    """
    require_count("n", n)
    with torch.inference_mode(False), torch.no_grad():
        inputs = data.as_inputs(x)
        network = Network(net, inputs)
        inputs, like, shape = network.cast(inputs), network.weights, network.output_shape
        size = n * data.count(inputs) * math.prod(shape) * like.itemsize
        budget.require(size, f"{n:,} functions", "Ask for fewer, or give fewer rows.")
        density = priors.resolve(prior).bind(network.layout, like)
        generator = randomness.seeded(seed, network.device)
        outputs = like.new_empty(n, data.count(inputs), math.prod(shape))
        for span in budget.spans(n, budget.BLOCK_BYTES // like.nbytes):
            weights = draws.draw(density, span.stop - span.start, like, generator)
            outputs[span] = network.forward_all(weights, inputs)
    if not outputs.isfinite().all():
        raise NumericalError(
            f"Some draws give outputs that are not finite: they are too large for {like.dtype}, "
            "or outside the network's domain. Use a narrower prior."
        )
    return outputs.reshape(n, -1, *shape)
