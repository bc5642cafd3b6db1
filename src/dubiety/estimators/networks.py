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
from dubiety.model.likelihoods import Heteroscedastic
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
    """Each row's rough location and log noise ``(N, 2)``, by a network that has not seen it."""
    generator, found = randomness.seeded(seed), y.new_empty(len(y), 2)
    network = dense_network([x.shape[1], 24, 24, 2], "silu", seed)
    with torch.inference_mode(False), torch.no_grad():
        model = build_model(network, Data(x, y), Heteroscedastic(), Hierarchical())
        rows, plan = model.data.sample, training.Plan(min(500, 80 + len(y) // 3), 128)
        for fold in holdout.folds(len(y), 3, seed):
            held, kept = torch.from_numpy(fold), torch.from_numpy(holdout.others(len(y), fold))
            seen = replace(model, data=rows[kept])
            start = starts.initial(seen, 1, generator)
            state = training.warm_start(
                seen, start, plan, generator, lambda _: None, varying_noise=True
            )
            family = model.likelihood.given(
                model.network.forward_all(state, rows[held].x), state[:, -1:]
            )
            found[held] = torch.cat([family.loc[0], family.scale[0].log()], 1).to(y)  # type: ignore[attr-defined]
    return found
