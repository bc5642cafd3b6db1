"""The default prior, whose scales are learned."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubiety.errors import InputError, require_positive
from dubiety.model.priors.base import Density, NormalDensity, Prior
from dubiety.network import Layout
from dubiety.runtime.jit import SUMMING, cached, compilable


@dataclass(frozen=True)
class Hierarchical(Prior):
    """The default: normal weights whose precisions are learned (MacKay 1992; Neal 1995).

    Weights in a group share a precision with a ``Gamma(shape, shape * variance)`` prior, where
    the variance is ``1 / fan_in`` (twice that for a hidden matrix, 1 for a vector). Each tensor
    is a group, except that the output matrix has one for each output and, with `ard`, the input
    matrix has one for each input, which switches irrelevant inputs off.

    Args:
        shape: The Gamma's. A larger one holds the precisions nearer to their start.
        ard: Whether each input has a precision of its own (automatic relevance determination).
        groups: A number from 0 for each input. Those with the same number share a precision, as
            the labels of one column should. The inputs are then taken in the scale that they have.
    """

    standardises = True
    shape: float = 1.0
    ard: bool = True
    groups: tuple[int, ...] | None = field(default=None, repr=False)

    @property
    def standardises_inputs(self) -> bool:
        return self.groups is None

    def __post_init__(self) -> None:
        require_positive("shape", self.shape)

    def bind(self, layout: Layout, like: Tensor) -> "GroupDensity":
        groups: list[Tensor] = []
        variances: list[float] = []
        for slot in layout:
            group = torch.zeros(slot.shape, dtype=torch.long)
            if slot.reads_input and self.ard:
                group += self._input_groups(slot.shape[1])
            elif slot.writes_output:
                group += torch.arange(slot.shape[0])[:, None]
            hidden = len(slot.shape) > 1 and not (slot.reads_input or slot.writes_output)
            groups.append(group.reshape(-1) + len(variances))
            variances += [(1 + hidden) / slot.fan_in] * (int(group.max()) + 1)
        return GroupDensity(
            torch.cat(groups).to(like.device), like.new_tensor(variances), self.shape
        )

    def _input_groups(self, inputs: int) -> Tensor:
        if self.groups is None:
            return torch.arange(inputs)
        if len(self.groups) != inputs:
            raise InputError(f"groups has {len(self.groups):,} entries, for {inputs:,} inputs.")
        return torch.tensor(self.groups).unique(return_inverse=True)[1]


class GroupDensity:
    """The hierarchical prior with its precisions integrated out: a Student's t for each group.

    `group` ``(D,)`` numbers each weight's group, and `variance` ``(G,)`` is each group's scale.
    """

    def __init__(self, group: Tensor, variance: Tensor, shape: float) -> None:
        self.group, self.variance, self.shape = group, variance, shape
        self.sizes = group.bincount().to(variance)
        # Twice the shape and rate of each precision's Gamma, the former given the weights.
        self._shapes, self._rates = 2 * shape + self.sizes, 2 * shape * variance
        a, posterior_a = shape, self._shapes.double() / 2
        terms = posterior_a.lgamma() - math.lgamma(a) + a * self._rates.double().log()
        self._constant = float(terms.sum()) - 0.5 * len(group) * math.log(math.pi)

    @cached_property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """What `spreads` takes, and the numerators that turn those into precisions."""
        return _runs(self.group.numpy()), self._rates.numpy(), self._shapes.numpy()

    @cached_property
    def _sorted(self) -> tuple[Tensor, list[int], list[int]]:
        """The weights in order of group; and each run of equal groups: their size, its length."""
        sizes, counts = self.group.bincount().unique_consecutive(return_counts=True)
        return self.group.argsort(stable=True), sizes.tolist(), (sizes * counts).tolist()

    def precisions(self, weights: Tensor) -> Tensor:
        """Each group's expected precision ``(S, G)``, given the weights."""
        return self._shapes / self._spread(weights)

    def log_prob(self, weights: Tensor) -> Tensor:
        return self._constant - 0.5 * (self._spread(weights).double().log() @ self._shapes.double())

    def add_gradient(self, weights: Tensor, total: Tensor) -> None:
        if compilable(weights) and total.stride(1) == 1:
            _add_group_gradient(weights.numpy(), total.numpy(), *self.arrays)
            return
        each = self.precisions(weights).gather(1, self.group.expand_as(weights))
        total.addcmul_(weights, each, value=-1)

    def for_warm_start(self) -> Density:
        # The joint mode has whole groups at zero, far from where the mass is.
        return NormalDensity(1 / self.variance[self.group])

    def _spread(self, weights: Tensor) -> Tensor:
        """Twice the rate ``(S, G)`` of each precision's Gamma, given the weights."""
        if compilable(weights) and not weights.requires_grad:
            return torch.from_numpy(spreads(weights.numpy(), *self.arrays[:2])).to(weights)
        # A GPU's `scatter_add` would be slow on large groups, and would not repeat bit for bit.
        order, sizes, lengths = self._sorted
        parts = zip(weights.square()[:, order].split(lengths, 1), sizes, strict=True)
        sums = [part.unflatten(1, (-1, size)).sum(2) for part, size in parts]
        return torch.cat(sums, 1) + self._rates


def _runs(group: np.ndarray) -> np.ndarray:
    """Rows of (start, stop, group, rises): stretches in one group, or each in the next group."""
    starts = np.flatnonzero(np.diff(group, prepend=-1))
    alone = np.diff(starts, append=len(group)) == 1
    begins = np.append(True, ~(alone[1:] & alone[:-1] & (np.diff(group[starts]) == 1)))
    starts, rises = starts[begins], alone[begins]
    stops = np.append(starts[1:], len(group))
    return np.stack([starts, stops, group[starts], rises], 1).astype(np.uint64)


# The two loops below stand in for torch's scatter and gather, which take five times as long.
# Their `ascontiguousarray` makes no copy: it tells Numba that a row is contiguous.
@cached(**SUMMING)
def spreads(weights: Any, runs: Any, rates: Any) -> Any:
    found = np.empty((len(weights), len(rates)))
    for s in range(len(weights)):
        w, found[s] = np.ascontiguousarray(weights[s]), rates
        for start, stop, group, rises in runs:
            if rises:
                for i in range(stop - start):
                    found[s, group + i] += w[start + i] * w[start + i]
                continue
            squares = w.dtype.type(0)
            for i in range(start, stop):
                squares += w[i] * w[i]
            found[s, group] += squares
    return found


@cached(**SUMMING)
def _add_group_gradient(weights: Any, total: Any, runs: Any, rates: Any, shapes: Any) -> None:
    precisions = (shapes / spreads(weights, runs, rates)).astype(weights.dtype)
    for s in range(len(weights)):
        w, g = np.ascontiguousarray(weights[s]), np.ascontiguousarray(total[s])
        for start, stop, group, rises in runs:
            if rises:
                for i in range(stop - start):
                    g[start + i] -= precisions[s, group + i] * w[start + i]
                continue
            each = precisions[s, group]
            for i in range(start, stop):
                g[i] -= each * w[i]


def resolve(prior: str | Prior) -> Prior:
    """The prior that ``"auto"`` stands for."""
    if isinstance(prior, Prior):
        return prior
    if isinstance(prior, str) and prior == "auto":
        return Hierarchical()
    raise InputError(f"prior must be 'auto' or an object from dubiety.priors, not {prior!r}.")
