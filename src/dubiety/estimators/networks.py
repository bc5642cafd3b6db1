"""The estimators' networks."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from dubiety.data import Data
from dubiety.errors import InputError
from dubiety.inference import holdout
from dubiety.model.build import build_model
from dubiety.model.likelihoods import Heteroscedastic
from dubiety.model.priors import Hierarchical
from dubiety.runtime import budget, randomness
from dubiety.sampling.rounds import Sampler

_FOLDS, _MOST_ROWS = 3, 10_000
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


def usual_hidden(rows: int) -> tuple[int, ...]:
    """Three layers, which beyond some thousands of rows must grow if they are not to underfit."""
    return (6 * round(min(11, max(4, 4 * (rows / 4000) ** 0.3))),) * 3  # 6 is the kernel's block


def cross_fitted(rows: Data, seed: int, groups: tuple[int, ...]) -> Tensor:
    """Each row's rough locations, then log noises ``(N, 2 T)``, by a network that has not seen it.

    The inputs have the scales and `groups` of a design.
    """
    x, targets = cast(Tensor, rows.x), rows.y[0].numel()
    some = np.random.default_rng(seed).permutation(len(rows))[:_MOST_ROWS]
    network = dense_network([x.shape[1], 24, 12, 2 * targets], "relu", seed)
    prior, found = Hierarchical(groups=groups), x.new_empty(len(rows), 2 * targets)
    with torch.inference_mode(False), torch.no_grad():
        model = build_model(network, rows[torch.from_numpy(some)], Heteroscedastic(), prior)
        size, steps = model.network.size, min(1000, 300 + len(some) // 8)
        for fold in holdout.folds(len(rows), _FOLDS, seed):
            seen = model.data.sample[torch.from_numpy(~np.isin(some, fold))]
            sampler = Sampler(replace(model, data=seen), 1, seed, batch_size=128)
            states = sampler.round(steps, 4)[1:, 0]
            f = model.network.forward_all(states, x[fold]).mean(0, keepdim=True)
            family: Any = model.predictor.given(f, states[:, size:].mean(0, keepdim=True))
            found[fold] = torch.cat([family.loc[0], family.scale[0].log()], 1).to(found)
    return found
