"""The default prior, whose scales are learned."""

import math
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from dubiety.errors import InputError, require_positive
from dubiety.network import Layout
from dubiety.priors.base import Density, NormalDensity, Prior


@dataclass(frozen=True)
class Hierarchical(Prior):
    """The default: normal weights whose precisions are learned (MacKay 1992; Neal 1995).

    Weights in a group share a precision with a ``Gamma(shape, shape * variance)`` prior, where
    the variance is ``1 / fan_in`` (twice that for a hidden matrix, 1 for a vector). Each tensor
    is a group, except that the output matrix has one for each output and, with `ard`, the input
    matrix has one for each input, which switches irrelevant inputs off.
    """

    shape: float = 1.0
    ard: bool = True

    def __post_init__(self) -> None:
        require_positive("shape", self.shape)

    def bind(self, layout: Layout, like: Tensor) -> "GroupDensity":
        groups: list[Tensor] = []
        variances: list[float] = []
        for slot in layout:
            group = torch.zeros(slot.shape, dtype=torch.long)
            if slot.reads_input and self.ard:
                group += torch.arange(slot.shape[1])
            elif slot.writes_output:
                group += torch.arange(slot.shape[0])[:, None]
            hidden = len(slot.shape) > 1 and not (slot.reads_input or slot.writes_output)
            groups.append(group.reshape(-1) + len(variances))
            variances += [(1 + hidden) / slot.fan_in] * (int(group.max()) + 1)
        return GroupDensity(
            torch.cat(groups).to(like.device), like.new_tensor(variances), self.shape
        )


class GroupDensity:
    """The hierarchical prior with its precisions integrated out: a Student's t for each group.

    `group` ``(D,)`` numbers each weight's group, and `variance` ``(G,)`` is each group's scale.
    """

    def __init__(self, group: Tensor, variance: Tensor, shape: float) -> None:
        self.group, self.variance, self.shape = group, variance, shape
        self.sizes = group.bincount().to(variance)
        # Twice the shape and rate of each precision's Gamma, the former given the weights.
        self._shapes, self._rates = 2 * shape + self.sizes, 2 * shape * variance
        if variance.is_cpu and variance.dtype.itemsize >= 4:
            self._compiled = (_runs(group.numpy()), self._shapes.numpy(), self._rates.numpy())
        a, posterior_a = shape, self._shapes.double() / 2
        terms = posterior_a.lgamma() - math.lgamma(a) + a * self._rates.double().log()
        self._constant = float(terms.sum()) - 0.5 * len(group) * math.log(math.pi)

    def precisions(self, weights: Tensor) -> Tensor:
        """Each group's expected precision ``(S, G)``, given the weights."""
        return self._shapes / self._spread(weights)

    def log_prob(self, weights: Tensor) -> Tensor:
        return self._constant - 0.5 * (self._shapes * self._spread(weights.double()).log()).sum(1)

    def add_gradient(self, weights: Tensor, total: Tensor) -> None:
        if weights.is_cpu and weights.dtype.itemsize >= 4 and total.stride(1) == 1:
            _add_group_gradient(weights.numpy(), total.numpy(), *self._compiled)
            return
        each = self.precisions(weights).gather(1, self.group.expand_as(weights))
        total.addcmul_(weights, each, value=-1)

    def steady(self) -> Density:
        # The joint mode has whole groups at zero, far from where the mass is.
        return NormalDensity(1 / self.variance[self.group])

    def _spread(self, weights: Tensor) -> Tensor:
        rates = self._rates.to(weights).expand(len(weights), -1)
        return rates.scatter_add(1, self.group.expand_as(weights), weights.square())


def _runs(group: np.ndarray) -> np.ndarray:
    """Rows of (start, stop, group) for each stretch of weights in one group."""
    starts = np.flatnonzero(np.diff(group, prepend=-1))
    return np.stack([starts, [*starts[1:], len(group)], group[starts]], 1).astype(np.uint64)


@numba.njit(cache=True, nogil=True, fastmath={"contract", "reassoc", "nsz"}, error_model="numpy")
def _add_group_gradient(weights: Any, total: Any, runs: Any, shapes: Any, rates: Any) -> None:
    """The same gradient without torch's scatter and gather, which take five times as long."""
    for s in range(len(weights)):
        # Views, not copies: the calls only tell Numba that the rows are contiguous.
        w, g, spread = (
            np.ascontiguousarray(weights[s]),
            np.ascontiguousarray(total[s]),
            rates.copy(),
        )
        for start, stop, group in runs:
            squares = w.dtype.type(0)
            for i in range(start, stop):
                squares += w[i] * w[i]
            spread[group] += squares
        precision = shapes / spread
        for start, stop, group in runs:
            each = precision[group]
            for i in range(start, stop):
                g[i] -= each * w[i]


def resolve(prior: str | Prior) -> Prior:
    """The prior that ``"auto"`` stands for."""
    if isinstance(prior, Prior):
        return prior
    if isinstance(prior, str) and prior == "auto":
        return Hierarchical()
    raise InputError(f"prior must be 'auto' or an object from dubiety.priors, not {prior!r}.")
