"""Changes to the data term of the bound, each in the form of a likelihood that wraps another."""

import math
from dataclasses import dataclass

import torch
from scipy import special
from torch import Tensor

from dubiety.model.distributions.observation import Observation
from dubiety.model.joint import Model
from dubiety.model.likelihoods import Gaussian, Likelihood
from dubiety.model.likelihoods.base import Wrapper, differentiate, weighted
from dubiety.runtime.fast_normals import NormalPool

# The broad Gamma prior of a noise precision, in units of the targets' spread.
_SHAPE, _RATE = 1e-2, 1e-6
# The share of the way to its optimum that the noise's factor moves in a step.
_DAMPING = 0.05


def is_normal(likelihood: Likelihood) -> bool:
    """Whether it is the built-in constant normal noise, whose closed forms then hold."""
    return type(likelihood) is Gaussian


def has_conjugate_noise(likelihood: Likelihood) -> bool:
    """Whether it is normal, and its precision is free to have a Gamma prior."""
    return is_normal(likelihood) and getattr(likelihood, "noise_prior", None) is None


@dataclass(frozen=True)
class Tilted(Wrapper):
    """Replaces each row's ``E log p(y | w)`` by ``log E[p(y | w)**alpha] / alpha``.

    The expectation is over the stack, so each draw's gradient counts in proportion to its
    ``p**alpha`` for that row.
    """

    alpha: float

    def gradient(
        self, f: Tensor, y: Tensor, h: Tensor, weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        def tilted(f: Tensor, h: Tensor) -> Tensor:
            rows = self.log_prob(f, y, h)
            return weighted(rows * (self.alpha * rows.detach()).softmax(0).mul_(len(rows)), weight)

        by_f, by_h = differentiate(tilted, f, h)
        return by_f, by_h


@dataclass(frozen=True)
class Tempered(Wrapper):
    """Makes the data count ``1 / temperature`` times for the weights, and once for the noise."""

    temperature: float

    def gradient(
        self, f: Tensor, y: Tensor, h: Tensor, weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        by_f, by_h = self.inner.gradient(f, y, h, weight)
        return by_f if self.temperature == 1 else by_f / self.temperature, by_h


@dataclass(frozen=True)
class Signed(Wrapper):
    """Gives each row's gradient a random sign, and the root of its weight, to be squared."""

    noise: NormalPool
    pure = False

    def gradient(
        self, f: Tensor, y: Tensor, h: Tensor, weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        by_f, by_h = self.inner.gradient(f, y, h, None if weight is None else weight.sqrt())
        return by_f * self.noise(len(f), len(y), 1).sign(), by_h


class GammaNoise(Likelihood):
    """Normal noise whose precision has a Gamma prior and a free-form factor, also a Gamma.

    As in Barber and Bishop (1998), the weights see the expected precision, and the factor's rate
    follows half the expected sum of squared errors. It leaves the state no hyperparameters.
    """

    pure = False
    resumable = ("rate",)

    def __init__(self, model: Model, level: Tensor) -> None:
        self._inner, self._batch_factor = model.likelihood, model.batch_factor
        self._count = model.total_weight * model.data.sample.y.shape[1] / len(level)
        self.shape = _SHAPE + self._count / 2
        self.rate = self.shape * (2 * level).exp()

    @staticmethod
    def suits(likelihood: Likelihood) -> bool:
        return has_conjugate_noise(likelihood) and getattr(likelihood, "std", None) is None

    def given(self, f: Tensor, h: Tensor) -> Observation:
        return self._inner.given(f, self.level.expand(len(f), -1))

    def gradient(
        self, f: Tensor, y: Tensor, h: Tensor, weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        by_f, by_level = self._inner.gradient(f, y, self.level.expand(len(f), -1), weight)
        # The gradient by the log noise level is precision * squared errors - count.
        columns = y.shape[1] / by_level.shape[1]
        count = columns * (len(y) if weight is None else weight.sum())
        scaled = (by_level.mean(0) + count).mul_(self._batch_factor(len(y))).clamp_(min=0)
        self.rate = self.rate.lerp(_RATE + scaled * self.rate / (2 * self.shape), _DAMPING)
        return by_f, h

    def log_prior(self, h: Tensor) -> Tensor:
        """What the factor adds to the bound, beyond the likelihood at its expected precision."""
        a, b = self.shape, self.rate.double()
        divergence = (a - _SHAPE) * special.digamma(a) - math.lgamma(a) + math.lgamma(_SHAPE)
        divergence = _SHAPE * (b / _RATE).log() + a * (_RATE - b) / b + divergence
        jensen = self._count / 2 * (special.digamma(a) - math.log(a))
        return (jensen - divergence).sum().expand(len(h))

    def levels(self, n: int) -> Tensor:
        """`n` evenly spaced quantiles ``(n, H)`` of the log noise levels."""
        middles = (torch.arange(n, dtype=torch.float64, device="cpu") + 0.5) / n
        unit = torch.as_tensor(special.gammaincinv(self.shape, middles.numpy()))
        return 0.5 * (self.rate / unit.to(self.rate)[:, None]).log()

    @property
    def level(self) -> Tensor:
        """The log noise levels ``(H,)`` at the expected precision."""
        return (self.rate / self.shape).log_().mul_(0.5)
