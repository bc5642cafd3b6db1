"""Where chains and members begin."""

import torch
from torch import Tensor

from dubiety.inference.hyperparameters import fitted_hyperparameters
from dubiety.model.joint import Model
from dubiety.runtime import randomness

# A tensor with fewer entries says too little about the spread that its author intended.
_FEW = 8


def initial(model: Model, stack: int, generator: torch.Generator) -> Tensor:
    """States ``(stack, D + H)``: the trained weights and their best noise, or else random ones."""
    states, network = model.start(stack, generator), model.network
    if model.pretrained and states.shape[1] > network.size:
        sample = model.data.spread(16_384)
        f, factor = network.forward_all(states[:1], sample.x), model.batch_factor(len(sample))
        states[:, network.size :] = fitted_hyperparameters(
            model.likelihood, f, sample.y, sample.weight, factor=factor
        )
    return states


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
