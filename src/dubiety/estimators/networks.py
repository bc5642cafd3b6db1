"""The estimators' networks."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from dubiety.data import Data
from dubiety.errors import InputError
from dubiety.inference import holdout, starts, training
from dubiety.model.build import build_model
from dubiety.model.likelihoods import Gaussian
from dubiety.model.priors import Hierarchical
from dubiety.runtime import budget, randomness

HIDDEN = (30, 30, 30)
_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU, "silu": nn.SiLU}


def dense_network(widths: Sequence[int], activation: str, seed: int = 0) -> nn.Sequential:
    """Linear layers between the given widths, initialised as torch would."""
    if activation not in _ACTIVATIONS:
        raise InputError(
            f"activation must be one of auto, {', '.join(_ACTIVATIONS)}, not {activation!r}."
        )
    weights = sum(a * b for a, b in pairwise(widths))
    budget.require(4 * weights, "The network", "Use narrower hidden layers.")
    layers: list[nn.Module] = []
    with randomness.global_seed(seed):
        for inputs, units in pairwise(widths):
            linear = nn.Linear(inputs, units, device="cpu", dtype=torch.float32)
            layers += [linear, _ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1])


def cross_fitted(x: Tensor, y: Tensor, seed: int) -> Tensor:
    """A rough prediction ``(N,)`` of each row's `y`, by a small network that has not seen it."""
    generator, found = randomness.seeded(seed), torch.empty_like(y)
    network = dense_network([x.shape[1], 24, 24, 1], "silu", seed)
    with torch.inference_mode(False), torch.no_grad():
        model = build_model(network, Data(x, y), Gaussian(), Hierarchical())
        rows, plan = model.data.sample, training.Plan(min(400, 60 + len(y) // 3), 128)
        for fold in holdout.folds(len(y), 3, seed):
            seen = replace(model, data=rows[torch.from_numpy(holdout.others(len(y), fold))])
            state = training.warm_start(
                seen, starts.initial(seen, 1, generator), plan, generator, lambda _: None
            )
            held = torch.from_numpy(fold)
            found[held] = model.network.forward_all(state, rows[held].x)[0, :, 0].to(y)
    return found
