"""Where chains and members begin."""

import math

import torch
from torch import Tensor

from dubiety.inference.hyperparameters import fitted_hyperparameters
from dubiety.model.joint import Model
from dubiety.runtime import randomness

# A tensor with fewer entries says too little about the spread that its author intended.
_FEW = 8
_MOST_VALUES = 1 << 22  # of the outputs from which the noise is found


def initial(model: Model, stack: int, generator: torch.Generator) -> Tensor:
    """States ``(stack, D + H)``: the trained weights and their best noise, or else random ones."""
    network, likelihood = model.network, model.likelihood
    if model.pretrained:
        weights = network.weights[None]
        return torch.cat([weights, best_noise(model, weights)], 1).repeat(stack, 1)
    weights, count = network.initialise(stack, generator), math.prod(network.output_shape)
    if (outputs := likelihood.initial_outputs(model.data.sample.y, count)) is not None:
        for head, columns in network.routes().items():
            if head.bias and head.bias in network.layout.slots:
                weights[:, network.layout.slots[head.bias].span] += outputs[columns]
    sample = model.data.spread(4096)
    f = network.forward_all(weights, sample.x)
    model.predictor.require_finite(f)
    return torch.cat([weights, likelihood.start(f, sample.y)], 1)


def best_noise(model: Model, weights: Tensor) -> Tensor:
    """The hyperparameters ``(1, H)`` that best suit the training residuals of all the `weights`."""
    network, few = model.network, model.data.spread(2)
    f = network.forward_all(weights[:1], few.x)
    model.predictor.require_finite(f)
    if not (h := model.likelihood.start(f, few.y)).numel():
        return h
    sample = model.data.spread(max(16, min(16_384, _MOST_VALUES // len(weights) // f.shape[2])))
    f, factor = network.forward_all(weights, sample.x), model.batch_factor(len(sample))
    model.predictor.require_finite(f)
    return fitted_hyperparameters(model.likelihood, f, sample.y, sample.weight, factor=factor)


def dispersed(model: Model, stack: int, generator: torch.Generator) -> Tensor:
    """States ``(stack, D + H)`` that differ in every random tensor, unless it is pretrained.

    A tensor that starts constant, such as a zero bias, is jittered. A tiny one, other than an
    output's bias, is drawn about zero in mirrored pairs, since its sign may decide the mode. A
    state that this takes outside the network's domain stays as it was.
    """
    states, network = initial(model, stack, generator), model.network
    if model.pretrained:
        return states
    moved, levels = states.clone(), {head.bias for head in network.routes()}
    for slot in network.layout:
        values, usual = moved[:, slot.span], slot.fan_in**-0.5
        if slot.size < _FEW and slot.name not in levels:
            noise = randomness.normal(values[::2], generator)
            scale = max(usual, float(values.square().mean().sqrt()))
            values.copy_(scale * torch.stack([noise, -noise], 1).flatten(0, 1)[:stack])
        elif (values == values[0]).all():
            values += 0.1 * usual * randomness.normal(values, generator)
    sample = model.data.spread(1024)
    f = network.forward_all(moved, sample.x)
    moved[:, network.size :] = model.likelihood.start(f, sample.y)
    return moved.where(f.isfinite().all((1, 2))[:, None], states)
