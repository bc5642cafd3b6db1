"""Heavy-tailed priors, with Neal's (1995) scaling by width."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dubiety.errors import require_positive
from dubiety.model.distributions.observation import LocationScale
from dubiety.model.priors.base import Density, NormalDensity, Prior
from dubiety.network import Layout


@dataclass(frozen=True)
class StudentT(Prior):
    """Independent Student's t weights, scaled so that a wide network has a limit.

    A weight's scale is ``scale * fan_in ** (-1 / min(df, 2))``, and a bias's is `scale`. Above
    2 degrees of freedom the limit is a Gaussian process. Below, it is a stable process, in which
    a few hidden units stay visible however many there are. At exactly 2, the fan-in ``n`` counts
    as ``n (1 + log n)``.

    Args:
        df: The degrees of freedom.
        scale: That of a bias.
    """

    df: float = 3.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        require_positive("df", self.df)
        require_positive("scale", self.scale)

    def bind(self, layout: Layout, like: Tensor) -> "StudentDensity":
        scales = like.new_empty(layout.size)
        for slot in layout:
            width = slot.fan_in * (1 + math.log(slot.fan_in) * (self.df == 2))
            scales[slot.span] = self.scale * width ** (-1 / min(self.df, 2))
        return StudentDensity(scales, self.df)


@dataclass(frozen=True)
class Cauchy(StudentT):
    """`StudentT` with one degree of freedom: a weight's scale is ``scale / fan_in``.

    Args:
        scale: That of a bias.
    """

    df: float = field(default=1.0, init=False, repr=False)


class StudentDensity:
    """Independent Student's t weights, with a `scale` ``(D,)`` and `df` degrees of freedom."""

    def __init__(self, scale: Tensor, df: float) -> None:
        self.scale, self.df = scale, df
        self._knee = df * scale.square()

    def log_prob(self, weights: Tensor) -> Tensor:
        scale = self.scale.double()
        family = LocationScale(torch.zeros_like(scale), scale, scale.new_tensor(self.df))
        return family.log_prob(weights.double()).sum(1)

    def add_gradient(self, weights: Tensor, total: Tensor) -> None:
        total.addcdiv_(weights, torch.addcmul(self._knee, weights, weights), value=-(self.df + 1))

    def for_warm_start(self) -> Density:
        # Below 2 degrees the narrow peak is a trap for small weights, so it is widened to what
        # the tails add up to.
        return NormalDensity(self.scale ** -min(self.df, 2))
