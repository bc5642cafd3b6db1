"""The log joint's gradient on one batch, for loops that are themselves compiled."""

from typing import Any, NamedTuple, cast

import numba
import numpy as np
import torch

from dubiety.data import Data
from dubiety.model.joint import Model
from dubiety.model.priors.hierarchical import GroupDensity, spreads
from dubiety.network.compiled import kernel
from dubiety.network.compiled.simd import TILE
from dubiety.runtime.jit import pointer


def suits(model: Model) -> bool:
    """Whether the network, the likelihood and the prior all have compiled forms."""
    return isinstance(model.prior, GroupDensity) and has_compiled_likelihood(model)


def has_compiled_likelihood(model: Model) -> bool:
    """Whether all but the weights' prior has a compiled form."""
    path, likelihood = model.network.cost.compiled, model.likelihood
    return (
        path is not None
        and path.fixed is None
        and isinstance(model.data, Data)
        and likelihood.is_built_in
        and likelihood.kernel(model.data.y.shape[1]) is not None
        and likelihood.normal_prior() is not None
    )


class Batches(NamedTuple):
    """A random partition of the rows. Each part is filled up with rows of no weight."""

    tiles: np.ndarray
    y: np.ndarray  # (batches, columns, rows)
    weight: np.ndarray  # (batches, rows)

    @classmethod
    def of(cls, model: Model, size: int, rng: np.random.Generator) -> "Batches":
        data, dense = model.data.sample, cast(Any, model.network.cost.compiled).kernel
        count = -(-len(data) // size)
        places = np.arange(count * TILE * -(-len(data) // (count * TILE))).reshape(-1, count).T
        rows = rng.permutation(len(data)).take(places, mode="wrap")
        x, y = cast(torch.Tensor, data.x).flatten(1).numpy(), data.y.numpy()
        weight = (places < len(data)) * (1 if data.weight is None else data.weight.numpy()[rows])
        return cls(
            dense.packed(x[rows.ravel()]).reshape(count, places.shape[1] // TILE, -1),
            np.ascontiguousarray(y[rows].transpose(0, 2, 1)),
            np.ascontiguousarray(weight, x.dtype),
        )


class Joint(NamedTuple):
    """What the two functions below need. It has buffers, so it serves one thread."""

    buffers: tuple[Any, ...]  # the network's
    work: tuple[Any, ...]  # the likelihood's: f, h, its value, and its gradients by f and by h
    passes: Any
    density: Any
    settings: tuple[Any, ...]  # the likelihood's
    hyperprior: np.ndarray
    group: np.ndarray
    groups: tuple[np.ndarray, ...]


def joints(model: Model, batches: Batches, count: int) -> list[Joint]:
    """One for each of so many chains."""
    network, likelihood = model.network, model.likelihood
    form, dtype = cast(Any, likelihood.kernel(batches.y.shape[1])), batches.tiles.dtype
    hyperprior = np.array(cast(Any, likelihood.normal_prior()).numpy(), dtype, order="C")
    state, own = np.zeros((1, network.size + hyperprior.shape[1]), dtype), []
    for _ in range(count):
        buffers = cast(Any, network.cost.compiled).kernel.arrays(state.size, batches.tiles.shape[1])
        f, by_f = np.zeros((2, 1, np.prod(network.output_shape), batches.y.shape[2]), dtype)
        h, by_h = np.zeros((2, 1, hyperprior.shape[1]), dtype)
        own.append((buffers, (f, h, value := np.zeros(1), by_f, by_h)))
    arrays = kernel.with_buffers(buffers, batches.tiles[0], state, f, state)
    given = (f, batches.y[0], h, batches.weight[0], value, by_f, by_h, *form.settings)
    functions = (pointer(kernel.run, 1, True, arrays), pointer(form.function, *given))
    shared: Any = (*functions, form.settings, hyperprior, *_groups(model, dtype))
    return [Joint(*each, *shared) for each in own]


def _groups(model: Model, dtype: Any) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """Each weight's group, and `GroupDensity.arrays`. Under any other prior, all are empty."""
    if isinstance(model.prior, GroupDensity):
        return model.prior.group.numpy(), model.prior.arrays
    return np.zeros(0, np.int64), (np.zeros((0, 4), np.uint64), *np.zeros((2, 0), dtype))


@numba.njit
def likelihood_gradient(
    joint: Any, batches: Any, batch: int, state: Any, out: Any, precision: Any, mode: Any
) -> None:
    """Fill `out` ``(1, D + H)`` with the gradient of one batch's log likelihood at `state`.

    The hyperparameters' entries of `mode` and `precision` are set to their prior's, at `state`.
    """
    own, (f, h, value, by_f, by_h), passes, density, settings, hyperprior = joint[:6]
    tiles, size = batches.tiles[batch], state.size - h.size
    for i in range(h.size):
        h[0, i], mode[size + i] = state[0, size + i], hyperprior[0, i]
        precision[size + i] = hyperprior[1 + (h[0, i] > hyperprior[0, i]), i]
    passes(1, False, kernel.with_buffers(own, tiles, state, f, out))
    density(f, batches.y[batch], h, batches.weight[batch], value, by_f, by_h, *settings)
    passes(1, True, kernel.with_buffers(own, tiles, state, by_f, out))
    for i in range(h.size):
        out[0, size + i] = by_h[0, i]


@numba.njit(error_model="numpy")
def prior_precision(joint: Any, state: Any, precision: Any) -> None:
    """Set the weights' `precision`: the prior's gradient is ``precision * (mode - state)``."""
    group, (runs, rates, shapes) = joint.group, joint.groups
    each = spreads(state, runs, rates)[0]
    for g in range(len(each)):
        each[g] = shapes[g] / each[g]
    for i in range(len(group)):
        precision[i] = each[group[i]]
