"""What every prior provides, and the two fixed ones."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from dubiety.errors import require_positive
from dubiety.model.distributions.observation import LOG_ROOT_TWO_PI
from dubiety.network import Layout


class Density(Protocol):
    """A prior bound to a network, as a function of weights ``(S, D)``."""

    def log_prob(self, weights: Tensor) -> Tensor:
        """The log density ``(S,)``, in float64."""

    def add_gradient(self, weights: Tensor, total: Tensor) -> None:
        """Add the gradient of the log density to `total`."""

    def for_warm_start(self) -> "Density":
        """A version that is safe to maximise."""


class Prior(ABC):
    """A prior, before it has met a network."""

    # Whether it is meant for standardised inputs and targets, and not for the user's own units.
    standardises: ClassVar[bool] = False

    @property
    def standardises_inputs(self) -> bool:
        return self.standardises

    @abstractmethod
    def bind(self, layout: Layout, like: Tensor) -> Density:
        """The density over `layout`'s weights, with the dtype and device of `like`."""


@dataclass(frozen=True)
class Normal(Prior):
    """``N(0, std**2)`` on every random parameter, biases too.

    Args:
        std: The standard deviation.
    """

    std: float = 1.0

    def __post_init__(self) -> None:
        require_positive("std", self.std)

    def bind(self, layout: Layout, like: Tensor) -> Density:
        return NormalDensity(like.new_full((layout.size,), self.std**-2))


@dataclass(frozen=True)
class Flat(Prior):
    """No prior."""

    def bind(self, layout: Layout, like: Tensor) -> Density:
        return NormalDensity(like.new_zeros(layout.size))


@dataclass(frozen=True, eq=False)
class NormalDensity:
    """Independent zero-mean normals. A `precision` ``(D,)`` of zero is flat."""

    precision: Tensor

    def log_prob(self, weights: Tensor) -> Tensor:
        constant = (
            (0.5 * self.precision.double().log() - LOG_ROOT_TWO_PI).nan_to_num(neginf=0).sum()
        )
        return constant - 0.5 * (self.precision * weights.square()).sum(1, dtype=torch.float64)

    def add_gradient(self, weights: Tensor, total: Tensor) -> None:
        total.addcmul_(weights, self.precision, value=-1)

    def for_warm_start(self) -> Density:
        return self
